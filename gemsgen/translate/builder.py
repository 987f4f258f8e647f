"""Builds the nodes for a formula's steps, with the type that eager PyTorch gives each."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce

from ..errors import Mistake, Unsupported
from ..ir import dtypes, host_functions as functions
from ..ir.conditions import ALWAYS, narrowed
from ..ir.dtypes import DType, Kind
from ..ir.graph import ANY, BOOLEAN, FLOAT, INTEGER, Bounds, Code, Conversion, Graph, Mark, Node, argument_of
from ..ir.host import Host
from ..ir.primitives import COEFFICIENT, CONDITION, PRIMITIVES, Primitive, Typing
from ..ir.program import AUTOCAST, KEY, Check, Names, Reduction
from ..ir.scalars import EQUAL, OPERATORS, Operator, ScalarFunction
from ..ir.shapes import Shapes
from ..ir.types import Types
from ..limits import MAX_CONDITIONS
from ..spec.signature import Parameter
from .halves import Halves
from .values import Overwritten, Reduced, Value

COMPUTE_FIRST = "compute it first and pass the result to the op"  # the advice for a step that is refused
_SCALAR_BOUNDS: dict[str, Bounds] = {
    "bool": BOOLEAN,
    "int": INTEGER,
    "float": FLOAT,
    "Sequence[int]": INTEGER,
}


class Builder:
    def __init__(self, facts: Mapping[Hashable, bool] | None = None) -> None:
        self.facts = dict(facts or {})  # what earlier tries at the formula have found: see `Retranslate`
        self.graph = Graph()
        self.host = Host(self.graph)
        self.types = Types(self.host)
        self.shapes = Shapes(self.types)
        self.names = Names()
        self.halves = Halves(self)
        self.checks: dict[Check, None] = {}
        # The values that each of the op's Literal parameters can have.
        self.choices: dict[Node, tuple[object, ...]] = {}
        self.path: tuple[Node, ...] = ()  # the conditions that hold at the expression being translated
        self.draws: list[tuple[Node, ...]] = []  # the `path` at each place that draws random numbers
        self.statistics: dict[Hashable, int] = {}  # the number of each, by what it reduces and how
        self.projections: dict[tuple[Node, ...], int] = {}  # the number of each, by its operands
        self.indices: dict[tuple[Node, ...], int] = {}  # the number of each that picks elements, by its nodes
        self.replaces_by_index = False
        self.may_gather_nan = False  # a gather gives NaN for an index that is out of range
        self.nan_tests: set[Node] = set()  # the formula's own calls of `isnan`, after such a gather
        self.reduced: list[Reduced] = []
        self.joins: dict[Node, Value] = {}  # each cat, by its device node
        self.overwritten: dict[Node | None, Overwritten] = {}  # by their device nodes
        self.undecided: set[str] = set()  # the parameters that are neither pairs nor known to be real
        self.autocast: Node | None = None  # the hidden parameter, once a step depends on it
        self.tensor_parameters: list[Node] = []
        self.required_tensors: dict[str, Value] = {}  # the parameters that are a tensor in every call
        self.is_recording = True  # False inside `torch.no_grad()`
        self.views = 0  # how many views and cats have been made
        self.unpacked = 0  # how many names the current call is unpacked into: 2 for `a, b = x.chunk(2)`
        # The tensor and the arguments of each `chunk` that is not unpacked, by the pieces that it asks for.
        self.chunked: dict[tuple[Value, ...], tuple[Value, ...]] = {}
        self.broadcasting = ""  # the op being inlined, if its `promotion` broadcasts its arguments together
        self._all_scalars: Node | None = None  # "no argument is a tensor", which is false in every call

    # Leaves

    def parameters(self, parameters: Sequence[Parameter], accepted: Sequence[str]) -> dict[str, Value]:
        """Makes a value for each of the op's parameters. `accepted` are the spec's `dtypes`."""
        tensors = [parameter for parameter in parameters if parameter.can_be_tensor]
        kinds = [dtypes.kind_of(name) for name in accepted]
        values, can_be_number = {}, {}
        for parameter in parameters:
            is_sole = tensors == [parameter]  # every call has a tensor, so the only candidate must be one
            is_either = not is_sole and bool(set(parameter.types) - {"Tensor", "None"})
            bounds = _scalar_bounds(parameter)
            if parameter.can_be_tensor and kinds and not is_either:
                bounds = (min(kinds) if is_sole else Kind.BOOL, max(kinds))
            node = self.graph.node(Code.PARAMETER, value=parameter.name, bounds=bounds)
            is_none = self.host.is_none(node) if parameter.optional else self.host.false
            if parameter.can_be_tensor:
                can_be_number[node] = is_either
                is_scalar = self.host.is_scalar(node) if is_either else self.host.false
                values[parameter.name] = replace(self.load(node), is_scalar=is_scalar, is_none=is_none)
                if not (is_either or parameter.optional):
                    self.required_tensors[parameter.name] = values[parameter.name]
            else:
                values[parameter.name] = replace(self.scalar(node), is_none=is_none)
                if options := parameter.options:
                    self.choices[node] = options
                if "dtype" in parameter.types:
                    self.types.declare_dtype(node)
        self.types.declare(can_be_number)
        self.tensor_parameters = list(can_be_number)
        self._all_scalars = self.host.is_scalar(*can_be_number)
        return values

    def scalar(self, node: Node) -> Value:
        is_none = self.host.constant(node.is_constant and node.value is None)
        return Value(self.host.true, node, None, node, is_none)

    def constant(self, value: object) -> Value:
        return self.scalar(self.host.constant(value))

    def load(self, node: Node) -> Value:
        device = self.graph.node(Code.LOAD, node)
        return Value(self.host.false, node, device, node, self.host.false, loaded=True)

    def tensor(self, device: Node, type: Node) -> Value:
        return Value(self.host.false, None, device, type, self.host.false)

    def several(self, items: Sequence[Value]) -> Value:
        if all(item.device is None and item.host for item in items):
            return replace(self.scalar(self.host.tuple_of([item.type for item in items])), items=tuple(items))
        return Value(self.host.false, None, None, self.host.false, self.host.false, items=tuple(items))

    def noise(self, like: Value) -> Value:
        """Uniform random numbers, which are loaded as a tensor's elements are."""
        self.draws.append(self.path)
        source = self.types.noise(self.graph.node(Code.PARAMETER, value=KEY), like.type, len(self.draws))
        type = self.materialize(like).type
        self.accept(("floating",), "rand_like", [type])
        return self.converted(self.load(source), type)

    def autocast_state(self) -> Node:
        """The hidden parameter that says how autocast is set. Asking for it adds it to the op."""
        self.autocast = self.graph.node(Code.PARAMETER, value=AUTOCAST)
        return self.autocast

    # Checks

    def refusal(self, message: str) -> Mistake:
        """The mistake for a function that no formula can call."""
        return Mistake(message) if self.path else Unsupported(message)

    def check_shapes_are_own(self) -> None:
        """Raises inside an op whose `promotion` broadcasts its arguments, as they lose their own shapes."""
        if self.broadcasting:
            raise Mistake(
                f"the `promotion` of {self.broadcasting} broadcasts its arguments together, so its formula"
                " cannot use their shapes or views; leave that key out"
            )

    @contextmanager
    def assuming(self, condition: Node) -> Iterator[None]:
        """Translates the block as code that runs, and makes its checks, only where `condition` holds."""
        outer = self.path
        if len(outer) > MAX_CONDITIONS:
            raise Mistake(
                f"the formula has over {MAX_CONDITIONS} conditions inside one another; split the op"
            )
        self.path = outer if condition is self.host.true else (*outer, condition)
        try:
            yield
        finally:
            self.path = outer

    def require(self, condition: Node, exception: str, message: str) -> None:
        with self.assuming(self.host.not_(condition)):
            self._check(exception=exception, message=message)
        if (
            condition.value is EQUAL
            and all(arg.value is functions.SHAPE for arg in condition.args)
            and self._is_unconditional()
        ):
            a, b = (shape.args[0] for shape in condition.args)
            self.types.note_broadcasts(a, to=b)
            self.types.note_broadcasts(b, to=a)

    def accept(
        self, accepted: Sequence[str], what: str, operands: Sequence[Node], always: bool = False
    ) -> None:
        """Adds a run-time check that the common dtype of the operands' types is among `accepted`.

        The check is left out if it is sure to pass, unless `always` is set.
        """
        if always or not self._is_accepted(accepted, operands):
            self._check_dtypes(functions.ACCEPT, accepted, what, [operands])

    def _accept_each(self, accepted: Sequence[str], what: str, operands: Sequence[Node]) -> None:
        if doubtful := [[type] for type in operands if not self._is_accepted(accepted, [type])]:
            self._check_dtypes(
                functions.ACCEPT_EACH if doubtful[1:] else functions.ACCEPT, accepted, what, doubtful
            )

    def _is_accepted(self, accepted: Sequence[str], operands: Sequence[Node]) -> bool:
        """Whether the dtype check is sure to pass. It ignores numbers if there are tensors to go by."""
        tensors = [type for type in operands if self.types.can_be_tensor(type)] or operands
        if (
            not tensors[1:]
            and (known := self.types.dtype_class(tensors[0]).constant)
            and known.name in accepted
        ):
            return True
        low, high = min(map(self.types.lowest, tensors)), max(type.bounds[1] for type in operands)
        kinds = {dtypes.CLASSES.get(name) for name in accepted}
        return all(kind in kinds for kind in Kind if low <= kind <= high)

    def _check_dtypes(
        self,
        function: functions.Function,
        accepted: Sequence[str],
        what: str,
        groups: Sequence[Sequence[Node]],
    ) -> None:
        operands = dict.fromkeys(type for group in groups for type in group)
        self.check(
            self.host.call(function, self.host.constant(tuple(accepted)), self.host.constant(what), *operands)
        )
        for group in groups if self._is_unconditional() else ():
            self.types.note_check(group, min(map(dtypes.kind_of, accepted)))

    def _is_unconditional(self) -> bool:
        """Whether a check that is added now runs in every call. One added during autodiff never runs."""
        return not self.path and self.types.gradient is None

    def check(self, call: Node) -> None:
        """Adds a check that consists of a host call, which raises if the check fails."""
        self._check(call=call)

    def _check(self, call: Node | None = None, exception: str = "", message: str = "") -> None:
        guard = ALWAYS
        for condition in self.path:
            guard = narrowed(guard, condition, True)
        for path in guard:
            self.checks.setdefault(Check(path, call, exception, message, len(self.graph)))

    def on_host(self, value: Value, what: str) -> Node:
        """Returns the value's host node, and requires it to be no tensor. `what` names its use in errors."""
        if value.host is None or value.is_scalar is self.host.false:
            raise Mistake(f"{what} needs a Python scalar or an option, and this is a tensor")
        if value.is_scalar is not self.host.true and value.is_scalar not in self.path:
            names = [f"'{arg.value}'" for arg in value.is_scalar.args if arg.code is Code.PARAMETER]
            message = f"{' and '.join(names) or 'an argument'} must be a Python scalar, for {what}"
            self.require(value.is_scalar, "TypeError", message)
        return value.host

    # Steps

    def convert(self, value: Value, type: Node) -> Node:
        """The value on the device, in the dtype in which a step of `type` is computed."""
        types, device, compute = self.types, value.device, self.types.compute(type)
        if device is not None and not (device.compute and types.have_one_dtype(device.compute, type)):
            conversion = Conversion(self.as_tensor(value).type, type)
            device = self.graph.node(Code.CONVERT, device, compute, value=conversion, compute=compute)
        if device is not None and (value.loaded or value.is_scalar is self.host.false):
            return device
        assert value.host is not None
        if value.host.is_constant:
            _check_literal(value.host.value)
        scalar = self.graph.node(Code.SCALAR, value.host, compute, compute=compute)
        return scalar if device is None else self.host.select(value.is_scalar, scalar, device, compute)

    def converted(self, value: Value, type: Node) -> Value:
        """The value as a tensor of `type`."""
        return self.tensor(self.convert(value, type), type)

    def materialize(self, value: Value) -> Value:
        """The value as the result of a step, in its own dtype."""
        return self.converted(value, self.types.promote([value.type]))

    def primitive(self, primitive: Primitive, args: Sequence[Value]) -> Value:
        host, types = self.host, self.types
        roles = list(zip(primitive.parameters, args, strict=True))
        if primitive.name == "add_scaled" and args[2].host and args[2].host.is_constant:
            if plain := {"1": "add", "-1": "sub"}.get(repr(args[2].host.value)):
                return self.primitive(PRIMITIVES[plain], args[:2])
        promoted = [arg.type for role, arg in roles if role not in (CONDITION, COEFFICIENT)]
        type = types.promote(promoted, with_tensor=CONDITION in primitive.parameters)
        if primitive.each_operand:
            self._accept_each(primitive.accepts, primitive.name, promoted)
        elif primitive.accepts:
            self.accept(primitive.accepts, primitive.name, [type])
        if primitive.typing is Typing.FLOAT:
            type = types.raised(type, Kind.FLOATING)
        boolean = host.constant(dtypes.BOOL)
        operands = []
        for role, arg in roles:
            if role == CONDITION:
                self.accept(("bool", "uint8"), "the condition of where", [arg.type])
            operands.append(self.convert(arg, boolean if role == CONDITION else type))
        if primitive.typing is Typing.COMPARE:
            type = types.with_dtype(boolean, [type])
        elif primitive.typing is Typing.REAL:
            type = types.complex_to_float(type)
        primitive, operands = _fused(primitive, operands)
        node = self.graph.node(Code.PRIMITIVE, *operands, value=primitive, compute=types.compute(type))
        if type is not types.gradient and any(
            arg.device and role in (CONDITION, COEFFICIENT) for role, arg in roles
        ):
            type = types.broadcast(type, [arg.type for arg in args])
        result = self.tensor(node, type)
        return self.marked(result, Mark.NO_DERIVATIVE) if primitive.detached else result

    def step(self, name: str, *args: Value | float) -> Value:
        """Applies the primitive of that name. An operand can be a plain number."""
        return self.primitive(
            PRIMITIVES[name], [a if isinstance(a, Value) else self.constant(a) for a in args]
        )

    def operator_on_host(self, name: str, value: Value, number: float) -> Value:
        (operator,) = (each for each in OPERATORS.values() if each.name == name)
        return self.scalar(self.host.apply(operator, [self.on_host(value, name), self.host.constant(number)]))

    def operator(
        self,
        function: Operator | ScalarFunction,
        args: Sequence[Value],
        on_tensors: Callable[[Sequence[Value]], Value],
    ) -> Value:
        """Applies an operator: on the host if every operand is a scalar, and otherwise by `on_tensors`.

        With `Tensor | Scalar` operands only the call can tell, so both are built.
        """
        host = self.host
        is_scalar = host.all_of(arg.is_scalar for arg in args)
        if self._cannot_hold(is_scalar):
            return on_tensors(args)
        scalar = self.scalar(host.apply(function, [arg.host for arg in args if arg.host]))
        if is_scalar is host.true or is_scalar in self.path:
            return scalar
        with self.assuming(host.not_(is_scalar)):
            tensor = on_tensors([self.as_tensor(a) if a.is_scalar is is_scalar else a for a in args])
        return Value(
            is_scalar,
            scalar.host,
            tensor.device,
            host.select(is_scalar, scalar.type, tensor.type),
            host.false,
        )

    def _cannot_hold(self, is_scalar: Node) -> bool:
        """Whether `is_scalar`, the condition that all operands are scalars, is sure to be false here."""
        if is_scalar.code is not Code.IS_SCALAR:
            return is_scalar is self.host.false
        known = (test for test in self.path if test.code is Code.IS_SCALAR)
        together = reduce(self.host.and_, known, is_scalar)
        return together is self._all_scalars or self.host.not_(together) in self.path

    def as_tensor(self, value: Value) -> Value:
        """Narrows a `Tensor | Scalar` value to a tensor, for a place where it is known to be one."""
        type = value.type
        if type.code is Code.SELECT and type.args[0] is value.is_scalar:
            type = type.args[2]
        return replace(value, is_scalar=self.host.false, type=type)

    def choose(self, condition: Node, a: Callable[[], Value], b: Callable[[], Value]) -> Value:
        """A conditional, whose arms are each built only if they can be taken."""
        if condition.is_constant:
            return a() if condition.value else b()
        with self.assuming(condition):
            first = a()
        with self.assuming(self.host.not_(condition)):
            second = b()
        return self.select(condition, first, second)

    def _or_absent(self, condition: Node, tensor: Value) -> Node:
        """Builds `tensor if condition else None`. A call that takes the None and then uses it raises."""
        present = self.materialize(tensor).device
        assert present is not None and present.compute is not None
        absent = self.convert(self.scalar(self.host.call(functions.ABSENT)), present.compute)
        return self.host.select(condition, present, absent, present.compute)

    def select(self, condition: Node, a: Value, b: Value) -> Value:
        host, types = self.host, self.types
        if a.parts or b.parts:
            if not (a.parts and b.parts):
                raise Mistake("one arm is complex and the other real; use torch.complex for the real one")
            real, imag = map(partial(self.select, condition), a.parts, b.parts)
            return replace(
                a,
                type=real.type,
                is_none=real.is_none,
                parts=(real, imag),
                maybe_real=a.maybe_real and b.maybe_real,
            )

        def pick(x: Node | None, y: Node | None) -> Node | None:
            return host.select(condition, x, y) if x and y else x or y

        if self._are_views_of_one_tensor(a, b):  # then the host can choose, and the kernel has one load
            return self.load(types.select(condition, a.type, b.type))
        type = types.select(condition, a.type, b.type)
        for test, tensor, absent in ((condition, a, b), (host.not_(condition), b, a)):
            if tensor.is_scalar is host.false and absent.is_none is host.true:
                is_none = host.select(condition, a.is_none, b.is_none)
                return Value(host.false, None, self._or_absent(test, tensor), type, is_none)
        device = None
        if a.device or b.device:
            device, taken = self._select_tensors(
                condition, [self.as_tensor(arm) for arm in (a, b) if arm.device]
            )
            if a.is_scalar is b.is_scalar is host.false:
                type = taken
        return Value(
            host.select(condition, a.is_scalar, b.is_scalar),
            pick(*(arm.host if arm.is_scalar is not host.false else None for arm in (a, b))),
            device,
            type,
            host.select(condition, a.is_none, b.is_none),
            loaded=all(arm.is_scalar is host.false or _is_converted(arm) for arm in (a, b)),
        )

    def _are_views_of_one_tensor(self, *arms: Value) -> bool:
        host = self.host
        is_plain = (
            arm.is_scalar is arm.is_none is host.false and arm.device and arm.device.code is Code.LOAD
            for arm in arms
        )
        return all(is_plain) and len({argument_of(arm.type) for arm in arms}) == 1

    def _select_tensors(self, condition: Node, arms: Sequence[Value]) -> tuple[Node, Node]:
        """Returns a conditional's device node and type. `arms` holds only the arms that can be tensors."""
        steps = [self.types.promote([arm.type]) for arm in arms]
        # Promotion ignores a None, so in `x if bias is None else x + bias` the second type serves both arms.
        for test, first in ((condition, 0), (self.host.not_(condition), 1)) if arms[1:] else ():
            plain, with_option = arms[first].type, steps[1 - first]
            if test.code is Code.IS_NONE and with_option.value is functions.PROMOTE:
                if set(with_option.args) == {plain, test.args[0]} and with_option is self.types.promote(
                    with_option.args
                ):
                    steps = [with_option] * 2
        devices = [self.convert(arm, step) for arm, step in zip(arms, steps, strict=True)]
        taken = self.types.select(condition, steps[0], steps[-1])
        return self.host.select(condition, devices[0], devices[-1], self.types.compute(taken)), taken

    def cast(self, value: Value, dtype: Node, like: Node | None = None) -> Value:
        """Rounds the value to `dtype`. `like` is an existing type of that dtype for the result to reuse."""
        type = like or self.types.with_dtype(dtype, [value.type])
        source = value.device if value.is_scalar is self.host.false else None
        if source is None:
            source = self.convert(value, like) if like else self.materialize(value).device
        assert source is not None
        node = self.graph.node(Code.CAST, source, dtype, compute=self.types.compute(type))
        return self.tensor(node, type)

    def bitcast(self, value: Value, dtype: Node) -> Value:
        host, types = self.host, self.types
        self.check(host.call(functions.CHECK_SAME_SIZE, dtype, value.type))
        type = types.with_dtype(dtype, [value.type])
        source = value.device if value.is_scalar is host.false else None
        source = source or self.materialize(value).device
        assert source is not None
        node = self.graph.node(
            Code.BITCAST, source, dtype, types.dtype_of(value.type), compute=types.compute(type)
        )
        return self.marked(self.tensor(node, type), Mark.NO_DERIVATIVE)

    def reduce(self, reduction: Reduction, terms: Sequence[Node], type: Node) -> Node:
        """The node that reads a reduction's statistic, in the dtype of `type`."""
        node = self.graph.node(
            Code.REDUCE, reduction.statistic, *terms, value=reduction, compute=self.types.compute(type)
        )
        self.names.statistics.setdefault(reduction.statistic, node)
        return node

    def applied(self, primitive: Primitive, value: Value, *others: Node | None) -> Value:
        """A primitive on operands that need no conversion. Its result has the type of `value`."""
        assert value.device is not None
        operands = value.device, *filter(None, others)
        node = self.graph.node(Code.PRIMITIVE, *operands, value=primitive, compute=value.device.compute)
        return self.tensor(node, value.type)

    def marked(self, value: Value, mark: object) -> Value:
        """Wraps the value in a MARK node. `mark` is a Mark that stops its gradient, or an Override."""
        if value.device is None:
            return value
        inner = value if _is_converted(value) else self.materialize(self.as_tensor(value))
        assert inner.device is not None
        device = self.graph.node(Code.MARK, inner.device, value=mark, compute=inner.device.compute)
        type = inner.type if value.is_scalar is self.host.false else value.type
        return replace(value, device=device, type=type, loaded=_is_converted(value))


def _fused(primitive: Primitive, operands: list[Node]) -> tuple[Primitive, list[Node]]:
    """Makes `1 + tanh(x)` one primitive. As two steps it cancels, and so could not use a cheaper tanh."""
    for one, other in (operands, operands[::-1]) if primitive.name == "add" else ():
        is_one = one.code is Code.SCALAR and one.args[0].is_constant and one.args[0].value == 1
        if is_one and other.value is PRIMITIVES["tanh"]:
            return PRIMITIVES["one_plus_tanh"], list(other.args)
    return primitive, operands


def _is_converted(value: Value) -> bool:
    """Whether an op's `promotion` has converted the value, which fixes its dtype even if it is a scalar."""
    return value.loaded and value.device is not None and value.device.code is not Code.LOAD


def _scalar_bounds(parameter: Parameter) -> Bounds:
    each = [_SCALAR_BOUNDS.get(name, ANY) for name in parameter.types if name != "None"]
    if parameter.optional or parameter.choices:  # an absent value raises no step's kind
        each.append(ANY if parameter.choices else BOOLEAN)
    return min(low for low, _ in each), max(high for _, high in each)


def _check_literal(value: object) -> None:
    if not isinstance(value, int | float):
        shown = f"torch.{value.name}" if isinstance(value, DType) else repr(value)
        raise Mistake(f"{shown} is not a number, so it cannot be an operand")
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise Mistake(f"{value} is too big for a 64-bit integer; write it as a float")
