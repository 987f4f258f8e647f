"""Finds what a call in a formula names, binds its arguments, and inlines it if it is an op."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ..errors import Mistake, unknown
from ..ir import dtypes, host_functions as functions, scalars
from ..ir.dtypes import Kind
from ..ir.graph import Code, Mark, Node, argument_of, passed_on, reachable
from ..ir.primitives import COEFFICIENT, CONDITION, PRIMITIVES, Primitive, Typing
from ..ir.program import KEY
from ..limits import MAX_CALL_DEPTH
from ..spec import library
from ..spec.aliases import is_in_place
from ..spec.formula import Formula
from ..spec.op_spec import Promotion, Spec
from ..spec.signature import REQUIRED, Parameter
from . import (
    autocast,
    complex_numbers,
    factories,
    gathering,
    indexing,
    intrinsics,
    neighbours,
    ordering,
    projections,
    random_functions,
    reducing_functions,
    updates,
    views,
)
from .builder import COMPUTE_FIRST, Builder
from .intrinsics import Intrinsic
from .values import Override, Reduced, Reducing, Value
from .variables import Values

_Target = Spec | Primitive | Intrinsic

_SYNONYMS = {"max": "maximum", "min": "minimum", "absolute": "abs", "negative": "neg", "fix": "trunc"}
_SYNONYMS |= {f"arc{name}": f"a{name}" for name in "sin cos tan tan2 sinh cosh tanh".split()}
_SYNONYMS |= {"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne"}
_SYNONYMS |= {"expit": "sigmoid", "gammaln": "lgamma", "multigammaln": "mvlgamma", "psi": "digamma"}
_SYNONYMS |= {"moveaxis": "movedim", "swapaxes": "transpose", "swapdims": "transpose"}
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}  # torch accepts these spellings too
_PREFIXES = {"bare": "", "math": "math.", "numpy": "np."}
_AROUND = "end the op before it, and pass its result to a second op"
# Torch's functions that a formula cannot have, each with the reason and what to do instead.
_REFUSED = {
    name: reason
    for names, reason in {
        "bmm conv2d dot einsum mm outer tril triu": f"is neither pointwise nor a reduction; {COMPUTE_FIRST}",
        "argsort kthvalue median mode msort nanmedian quantile sort": (
            f"needs a whole row in order; take a few elements with topk, or {COMPUTE_FIRST}, or {_AROUND}"
        ),
    }.items()
    for name in names.split()
}
_FUNCTIONS = intrinsics.FUNCTIONS | views.FUNCTIONS | reducing_functions.FUNCTIONS | gathering.FUNCTIONS
_FUNCTIONS |= factories.FUNCTIONS | random_functions.FUNCTIONS | projections.FUNCTIONS
_FUNCTIONS |= indexing.FUNCTIONS | neighbours.FUNCTIONS | ordering.FUNCTIONS
_METHODS = intrinsics.METHODS | views.METHODS | factories.METHODS | random_functions.METHODS


@dataclass(frozen=True)
class Callee:
    space: str  # how it is spelled: "bare", "method", "torch", "math", "numpy" or "prims"
    name: str
    caller: Spec | None  # None for one of the compiler's own formulas, whose names are never ops
    step: ast.expr | None = None  # the call, if it is a step of a user's formula: see `halves.py`
    is_torchs: bool = False  # it is a method that was named through torch


class Ops:
    """Translates the calls in a formula. `own` holds this build's ops, and `built_in` gemsgen's."""

    def __init__(
        self,
        builder: Builder,
        own: Mapping[str, Spec],
        built_in: Mapping[str, Spec],
        evaluate: Callable[[Spec | None, Formula, Mapping[str, Value]], Values],
    ) -> None:
        self.builder, self.host, self.types = builder, builder.host, builder.types
        self._own, self._built_in, self._evaluate = own, built_in, evaluate
        self._stack: list[Spec] = []
        self._is_hidden = False  # see `hidden_from_autocast`
        self._inlined: dict[tuple[Any, ...], Values] = {}
        self.inlined: dict[Spec, None] = {}  # each op whose formula has been translated
        self.updates: dict[Spec | None, dict[str, Value]] = {}  # by the calls in each op's current statement

    def is_torchs(self, spec: Spec) -> bool:
        """Whether the op is one of torch's functions: a built-in op, or a user's copy of one."""
        return spec.is_copy_of(self._built_in.get(spec.name))

    def call(self, callee: Callee, args: list[Value], keywords: dict[str, Value]) -> Values:
        if self._is_complex(callee, [*args, *keywords.values()]):
            name = _SYNONYMS.get(callee.name, callee.name)
            return complex_numbers.called(self.builder, self._on_reals, name, args, keywords)
        function = self._scalar_function(callee)
        if function and callee.space == "bare" and callee.name not in ("bool", "float", "int"):
            if keywords or not args:
                return self._call(callee, args, keywords)
            # Python's own function for scalars, which keeps their precision, and torch's for tensors.
            return self.builder.operator(
                function, args, lambda values: self._one(self._call(callee, [*values], {}))
            )
        if function:
            if keywords or not args:
                raise Mistake(f"{callee.name}() takes its arguments by position, and at least one")
            spelled = _PREFIXES[callee.space] + callee.name
            if any(arg.is_scalar is self.host.false for arg in args) and callee.space != "bare":
                raise Mistake(
                    f"{spelled}() needs a Python scalar, and this is a tensor; use torch.{callee.name}"
                )
            nodes = [self.builder.on_host(arg, f"{spelled}()") for arg in args]
            return self.builder.scalar(self.host.apply(function, nodes))
        return self._call(callee, args, keywords)

    def function(self, name: str, args: Sequence[Value]) -> Value:
        """Calls torch's function of that name, for an operator or an attribute that stands for it."""
        return self._one(
            self.call(Callee("torch", name, self._stack[-1] if self._stack else None), [*args], {})
        )

    def _is_complex(self, callee: Callee, operands: Sequence[Value]) -> bool:
        if callee.space in ("math", "numpy") or (callee.space != "torch" and self._is_users(callee)):
            return False
        is_named = callee.name in complex_numbers.NAMES and callee.space != "prims" and bool(callee.caller)
        return is_named or complex_numbers.has_pair(operands)

    def _on_reals(self, name: str, args: list[Value], keywords: dict[str, Value]) -> Values:
        return self._call(Callee("method", name, next(iter(self._built_in.values()))), args, keywords)

    @staticmethod
    def _one(result: Values) -> Value:
        assert isinstance(result, Value)
        return result

    def _call(self, callee: Callee, args: list[Value], keywords: dict[str, Value]) -> Values:
        if callee.space == "method" and is_in_place(callee.name) and callee.name not in _METHODS:
            plain = callee.name[:-1]
            if _SYNONYMS.get(plain, plain) in views.FUNCTIONS | views.METHODS:
                raise Mistake(f"a shape cannot be changed in place; use {plain}, and assign its result")
            result = self._call(replace(callee, name=plain), args, keywords)
            if isinstance(result, tuple):
                raise Mistake(f"{plain}() gives several values, so it has no form in place")
            return intrinsics.stored(self.builder, args[0], result)
        operands = [*args, *keywords.values()]
        target = self._resolve(callee, operands)
        if any(arg.items and not arg.host for arg in operands) and not getattr(
            target, "takes_tensors", False
        ):
            raise Mistake(f"{callee.name}() takes no tuple of tensors")
        if callee.space != "bare" and callee.name in ("max", "min"):
            target = reducing_functions.extreme(callee.name, args, keywords) or target
        if callee.space == "method" and callee.name == "where" and len(args) > 1:
            args = [args[1], args[0], *args[2:]]  # x.where(condition, y)
        if isinstance(target, Spec):
            if all(each.name != "inplace" for each in target.parameters) and "inplace" in keywords:
                self._require_out_of_place(callee.name, keywords.pop("inplace"))
            if target.answer:
                raise Mistake(f"{target.name} waits for the GPU, so a formula cannot call it")
            updates.check_can_be_called(target)
            given = self._bind(callee.name, target.parameters, args, keywords)
            if target.promotion and self.is_torchs(target):
                given |= self._operands(callee.step, target.name, given, target.promotion[0].arguments)
            return self._updating(callee, target, given) if target.mutates else self.inline(target, given)
        if isinstance(target, Intrinsic) and (first := target.sizes_from) is not None and args[first + 1 :]:
            args = [*args[:first], self.builder.several(args[first:])]
        if not (isinstance(target, Intrinsic) and target.variadic and len(args) > 1 and not keywords):
            defaults = target.defaults if isinstance(target, Intrinsic) else {}
            parameters = [Parameter(name, default=defaults.get(name, REQUIRED)) for name in target.parameters]
            args = list(self._bind(callee.name, parameters, args, keywords).values())
        named = dict(zip(target.parameters, args, strict=False))
        if isinstance(target, Intrinsic) and not self._is_hidden and self.types.gradient is None:
            named = dict(autocast.arguments_of(self.builder, callee.name, named))
        with self.hidden_from_autocast():
            if isinstance(target, Primitive):
                promoted = [name for name in named if name not in (CONDITION, COEFFICIENT)]
                named |= self._operands(callee.step, target.name, named, promoted)
                result = self.builder.primitive(target, [*named.values()])
            elif isinstance(target.apply, Formula):
                result = self._evaluate(None, target.apply, named)
            else:
                result = target.apply(self.builder, *named.values(), *args[len(named) :])
        return self._autocast(_SYNONYMS.get(callee.name, callee.name), result, named)

    def _updating(self, callee: Callee, op: Spec, given: Mapping[str, Value]) -> Values:
        """Inlines an op that has `mutates`, and notes its updates for the caller's statement."""
        assert isinstance(results := self.inline(op, given), tuple)
        pairs = zip(op.mutates, results, strict=True)
        if made := {name: new for name, new in pairs if name and new.is_none is not self.host.true}:
            if not (callee.caller and isinstance(callee.step, ast.Call)):
                raise Mistake(f"{op.name}() updates an argument, which the op's `reference` does not")
            own = updates.passed(callee.caller, callee.step, op, made)
            self.updates.setdefault(callee.caller, {}).update(own)
        return results[: op.returned] if op.returned > 1 else results[0]

    def _operands(
        self, step: ast.expr | None, function: str, given: Mapping[str, Value], promoted: Sequence[str]
    ) -> dict[str, Value]:
        """The arguments that take part in promotion, after any rounding to their common dtype."""
        values = self.builder.halves.operands(step, function, [given[name] for name in promoted])
        return dict(zip(promoted, values, strict=True))

    def _require_out_of_place(self, name: str, inplace: Value) -> None:
        message = f"{name}() cannot work in place here; leave `inplace` out, or call the method {name}_"
        if (is_off := self.host.not_(self.builder.on_host(inplace, "inplace"))) is self.host.false:
            raise Mistake(message)
        self.builder.require(is_off, "NotImplementedError", message)

    def operator(self, name: str, step: ast.expr | None, args: Sequence[Value]) -> Value:
        """Applies an operator to tensors. `**` inlines the op `pow`, which multiplies for small exponents."""
        builder, operands = self.builder, self.builder.halves.operands(step, name, args)
        if name == "pow":
            spec = self._built_in[name]
            return self._one(self.inline(spec, self._bind(name, spec.parameters, operands, {})))
        result = builder.primitive(PRIMITIVES[name], operands)
        if name != "div" or args[0].is_scalar is self.host.false:
            return result

        def by_reciprocal() -> Value:
            """Torch takes `2 / x` as `x.reciprocal() * 2`."""
            inverse = self._one(self._autocast("reciprocal", builder.step("reciprocal", args[1]), {}))
            return builder.step("mul", builder.halves.rounded(inverse), args[0])

        if builder.halves.is_rounded(step) and self.types.can_be_half(result.type):
            return builder.choose(args[0].is_scalar, by_reciprocal, lambda: result)
        widened = self._one(self._autocast("reciprocal", result, {}))
        return replace(result, type=self.types.select(args[0].is_scalar, widened.type, result.type))

    def inline(self, spec: Spec, arguments: Mapping[str, Value]) -> Values:
        if (spec.promotion or spec.grad) and (paired := [v for v in arguments.values() if v.parts]):
            raise complex_numbers.refuse(paired[0], f"{spec.name} cannot take a complex value")
        if not self.is_torchs(spec) or spec.name in autocast.SEEN_THROUGH:
            with self.hidden_from_autocast(bool(spec.promotion)):
                return self._inline(spec, arguments)
        if not self._is_hidden and self.types.gradient is None:
            arguments = autocast.arguments_of(self.builder, spec.name, arguments)
        with self.hidden_from_autocast():
            result = self._inline(spec, arguments)
        if spec.name == "pow":
            result = self._as_torchs_power(self._one(result), arguments["input"], arguments["exponent"])
        return self._autocast(spec.name, result, arguments)

    def _as_torchs_power(self, power: Value, base: Value, exponent: Value) -> Value:
        """Applies the two rules of torch's `pow` that no `promotion` has.

        The power of a number is contiguous, and a bool tensor to the power of a Python bool stays a bool.
        """
        builder, host, types = self.builder, self.host, self.types
        if base.is_scalar is not host.false:
            in_order = types.formatted(power.type, host.constant("torch.contiguous_format"))
            power = replace(power, type=types.select(base.is_scalar, in_order, power.type))
        if max(types.lowest(base.type), exponent.type.bounds[0]) > Kind.BOOL:
            return power
        is_bool = host.equals(types.dtype_of(base.type), dtypes.BOOL)
        stays = host.and_(intrinsics.is_instance(builder, exponent, ["bool"]).type, is_bool)
        return builder.choose(stays, lambda: builder.cast(power, host.constant(dtypes.BOOL)), lambda: power)

    @contextmanager
    def hidden_from_autocast(self, is_one: bool = True) -> Iterator[None]:
        """Hides the calls in the block from autocast, which sees one of torch's functions as a whole.

        An op with a `promotion` has said what its dtype is, so it counts as one step too.
        """
        outer, self._is_hidden = self._is_hidden, self._is_hidden or is_one
        try:
            yield
        finally:
            self._is_hidden = outer

    def _autocast(self, name: str, result: Values, arguments: Mapping[str, Value]) -> Values:
        if self._is_hidden or self.types.gradient is not None or isinstance(result, tuple):
            return result
        return autocast.result_of(self.builder, name, result, arguments)

    def _inline(self, spec: Spec, arguments: Mapping[str, Value]) -> Values:
        if spec in self._stack:
            cycle = " -> ".join(op.name for op in (*self._stack[self._stack.index(spec) :], spec))
            raise Mistake(f"an op cannot call itself: {cycle}")
        if len(self._stack) >= MAX_CALL_DEPTH:
            raise Mistake(f"ops call each other over {MAX_CALL_DEPTH} deep, from {self._stack[0].name} on")
        key = (spec, self._is_hidden, self.builder.is_recording, self.builder.path, *arguments.values())
        if key in self._inlined:
            return self._inlined[key]
        builder = self.builder
        outer, before = builder.broadcasting, (len(builder.draws), builder.views, len(builder.reduced))
        self._stack.append(spec)
        self.inlined[spec] = None
        self._check(spec, arguments)
        if spec.promotion and sum(parameter.can_be_tensor for parameter in spec.parameters) > 1:
            builder.broadcasting = spec.name
        result = self._apply(spec, arguments)
        self._stack.pop()
        if isinstance(result, Value) and result.device and passed_on(result.device).code is Code.SELECT:
            # A conditional has no single step to be named after, so it takes the name of the op.
            builder.names.hints.setdefault(passed_on(result.device), spec.name if self._stack else "out")
        builder.broadcasting = outer
        # Reuse the result only if it made no random numbers, views or reductions, which each call needs for
        # itself.
        if (len(builder.draws), builder.views, len(builder.reduced)) == before:
            self._inlined[key] = result
        return result

    def _scalar_function(self, callee: Callee) -> scalars.Operator | scalars.ScalarFunction | None:
        name = callee.name
        if callee.space in ("math", "numpy"):
            if name not in scalars.MATH:
                otherwise = "a formula cannot run NumPy; use torch's function" * (callee.space == "numpy")
                prefix = _PREFIXES[callee.space]
                raise Mistake(
                    unknown("function", prefix + name, (prefix + e for e in scalars.MATH), otherwise)
                )
            return scalars.MATH[name]
        if callee.space != "bare" or self._is_users(callee):
            return None
        return scalars.BUILTINS.get(name) or scalars.MATH.get(name)

    def _is_users(self, callee: Callee) -> bool:
        """Whether the name means one of the user's own ops, other than a copy of a built-in one."""
        own = self._visible_own(callee).get(callee.name)
        return own is not None and not own.is_copy_of(self._built_in.get(callee.name))

    def _visible_own(self, callee: Callee) -> Mapping[str, Spec]:
        """Returns the ops of this build that the caller can see.

        A built-in op sees none. Inside an op's formula, the op's own name means the built-in, if there is
        one.
        """
        if callee.is_torchs or not callee.caller or self._built_in.get(callee.caller.name) is callee.caller:
            return {}
        return {} if self._own.get(callee.name) is callee.caller and has_function(callee.name) else self._own

    def _check_is_clear(self, callee: Callee, count: int) -> None:
        """Raises for `x.name(...)` if it could mean both torch's method and the user's op of that name."""
        name = callee.name
        if self._is_users(callee) and could_be_both(name, self._visible_own(callee)[name], count):
            raise Mistake(
                f"{name} is both a method of torch's and an op of this build; write {name}(x, ...) for the"
                f" op, or torch.Tensor.{name}(x, ...) for the method. In specs that an earlier gemsgen has"
                " built, `gemsgen migrate` writes the one that was meant"
            )

    def _resolve(self, callee: Callee, operands: Sequence[Value]) -> _Target:
        if callee.space == "method":
            self._check_is_clear(callee, len(operands))
        built_in: list[Mapping[str, _Target]] = [self._built_in, PRIMITIVES, _FUNCTIONS]
        tables: list[Mapping[str, _Target]] = {
            "private": [*built_in[1:], reducing_functions.PRIVATE, gathering.PRIVATE, ordering.PRIVATE],
            "prims": built_in[1:],
            "torch": built_in,
            "bare": [self._visible_own(callee), *built_in, intrinsics.PYTHONS],
            "method": [_METHODS, *built_in, self._visible_own(callee)],
        }[callee.space if callee.caller else "private"]
        for name in (callee.name, _SYNONYMS.get(callee.name, "")):
            for table in tables:
                if name in table:
                    found = table[name]
                    is_ours = isinstance(found, Spec) and found.is_copy_of(self._built_in.get(name))
                    return _plainest(found, name) if is_ours else found
        if callee.name in _REFUSED:
            raise self.builder.refusal(f"{callee.name} {_REFUSED[callee.name]}")
        if callee.name in ("item", "tolist"):
            raise Mistake(f"{callee.name}() would wait for the GPU; use the tensor itself")
        if callee.name.endswith("_") and any(callee.name[:-1] in table for table in tables):
            raise Mistake(f"only a method can change a tensor in place; use {callee.name[:-1]}")
        known = {name for table in tables for name in table}
        has_tensor = any(each.device for each in operands)  # any other call may be one that a decorator asks
        otherwise = "spell it out, or give it a spec of its own and call it by its bare name"
        message = unknown("function", callee.name, known, otherwise)
        raise self.builder.refusal(message) if callee.space == "torch" and has_tensor else Mistake(message)

    def _bind(
        self,
        name: str,
        parameters: Sequence[Parameter],
        args: Sequence[Value],
        keywords: Mapping[str, Value],
    ) -> dict[str, Value]:
        positional = [parameter.name for parameter in parameters if not parameter.keyword_only]
        if len(args) > len(positional):
            raise Mistake(f"{name}() takes ({', '.join(positional)}) by position, not {len(args)} arguments")
        given = dict(zip(positional, args, strict=False))
        for keyword, value in keywords.items():
            if all(keyword != parameter.name for parameter in parameters):
                keyword = _NUMPY_KEYWORDS.get(keyword, keyword)
            if keyword in given:
                raise Mistake(f"{name}() is given {keyword} twice")
            if all(keyword != parameter.name for parameter in parameters):
                raise Mistake(unknown(f"argument of {name}()", keyword, (p.name for p in parameters)))
            given[keyword] = value
        for parameter in parameters:
            if parameter.name in given:
                given[parameter.name] = self._admit(name, parameter, given[parameter.name])
            elif parameter.default is REQUIRED:
                raise Mistake(f"{name}() is missing its argument {parameter.name}")
            else:
                given[parameter.name] = self.builder.constant(_default_of(parameter))
        return {parameter.name: given[parameter.name] for parameter in parameters}

    def _admit(self, name: str, parameter: Parameter, value: Value) -> Value:
        """Checks and converts an inlined op's argument, as the runtime would in a direct call of that op."""
        host = self.host
        if parameter.can_be_tensor:
            return value
        what = f"argument {parameter.name} of {name}()"
        node = self.builder.on_host(value, what)
        if choices := parameter.options:
            is_checked = node in self.builder.choices and set(self.builder.choices[node]) <= set(choices)
            allowed = host.true if is_checked else host.any_of(host.equals(node, each) for each in choices)
            message = f"{what} must be one of {', '.join(map(repr, choices))}"
            if allowed is host.false:
                raise Mistake(message)
            self.builder.require(allowed, "RuntimeError", message)
        elif parameter.types == ("float",) and node.bounds[0] < Kind.FLOATING:
            node = host.apply(scalars.BUILTINS["float"], [node])
        return replace(self.builder.scalar(node), is_none=value.is_none)

    def _check(self, spec: Spec, arguments: Mapping[str, Value]) -> None:
        if spec.dtypes:
            operands = [arguments[p.name].type for p in spec.parameters if p.can_be_tensor]
            # The outermost op always checks, since the bounds of its parameters assume that its `dtypes`
            # hold.
            self.builder.accept(spec.dtypes, spec.name, operands, always=len(self._stack) == 1)
        for requirement in spec.requires:
            condition = requirement.condition
            value = self._evaluate(spec, condition, arguments)
            if isinstance(value, tuple) or value.is_scalar is self.host.false:
                raise condition.error(
                    condition.result,
                    "a condition can test scalars, dtypes and ranks, but not a tensor's values:"
                    " that would wait for the GPU",
                )
            holds = self.builder.on_host(value, "a condition")
            self.builder.require(holds, requirement.exception, requirement.message)

    def _apply(self, spec: Spec, arguments: Mapping[str, Value]) -> Values:
        if not spec.promotion:
            return self._formula(spec, arguments)
        results = {each: self._promoted(spec, each, arguments) for each in spec.promotion}
        count = len(results[spec.promotion[0]])
        if len(spec.promotion) not in (1, count):
            message = f"there are {len(spec.promotion)} promotions for {count} outputs"
            raise spec.origin.at("promotion").error(message)
        outputs = tuple(results[spec.promotion[i % len(spec.promotion)]][i] for i in range(count))
        return outputs if count > 1 else outputs[0]

    def _formula(self, spec: Spec, scope: Mapping[str, Value]) -> Values:
        if not spec.grad:
            return self._evaluate(spec, spec.formula, scope)
        inner = dict(scope)
        if any(value.device and name not in spec.grad for name, value in scope.items()):
            inner |= {name: self.builder.marked(scope[name], Mark.OVERRIDDEN) for name in spec.grad}
        views_before, reduced_before = self.builder.views, len(self.builder.reduced)
        result = self._evaluate(spec, spec.formula, inner)
        if isinstance(result, tuple):
            raise spec.origin.at("grad").error("`grad` needs an op with one output; give each its own op")
        if self.builder.views != views_before:
            given = set(reachable(value.device for value in inner.values() if value.device))
            steps = (node for node in reachable(filter(None, [result.device])) if node not in given)
            loads = (node for node in steps if node.code in (Code.LOAD, Code.JOIN))
            if any(node.code is Code.JOIN or argument_of(node.args[0]) not in (KEY, "") for node in loads):
                raise spec.origin.at("grad").error(
                    "`grad` cannot be used with a view; pass the view to the op"
                )
        reduced = self.builder.reduced[reduced_before:]
        return self.builder.marked(
            result, Override(spec, scope, self._reducing(result, reduced) if reduced else None)
        )

    def _reducing(self, result: Value, reduced: Sequence[Reduced]) -> Reducing:
        """Finds the first reduction that an op makes, under each of its options."""
        host, terms, view = self.host, result.type, self.host.none
        for path, own, statistic, dims in reversed(reduced):
            restored = host.call(functions.UNSQUEEZED, result.type, statistic, dims) if dims else host.none
            for condition in reversed(path[len(self.builder.path) :]):
                own, restored = (
                    self.types.select(condition, own, terms),
                    host.select(condition, restored, view),
                )
            terms, view = own, restored
        return Reducing(result.type, terms, None if view is host.none else view)

    def _promoted(self, spec: Spec, promotion: Promotion, arguments: Mapping[str, Value]) -> list[Value]:
        """The formula's outputs, with the arguments converted to their common dtype first."""
        builder, host, types = self.builder, self.host, self.types
        tensors = [p.name for p in spec.parameters if p.can_be_tensor and arguments[p.name].device]
        present = [name for name in promotion.arguments if arguments[name].is_none is not host.true]
        bystanders = [name for name in tensors if name not in present]
        lowest = min(map(dtypes.kind_of, spec.dtypes)) if spec.dtypes and not bystanders else Kind.BOOL
        type = types.promote(
            [arguments[name].type for name in present] or [host.false], lowest, bool(bystanders)
        )
        if promotion.kind == "int_to_float":
            type = types.raised(type, Kind.FLOATING)
        elif promotion.kind == "bool_to_long":
            type = types.raised(type, Kind.INTEGRAL)
        scope = dict(arguments)
        for name in present:
            value = arguments[name]
            if promotion.kind == "no_opmath":
                device = builder.cast(value, types.dtype_of(type), like=type).device
            elif value.device:
                device = builder.convert(value, type)
            else:
                continue
            scope[name] = replace(value, device=device, type=type, loaded=True)
        views_before, reduced_before = builder.views, len(builder.reduced)
        result = self._formula(spec, scope)
        if bystanders:
            type = types.broadcast(type, [arguments[name].type for name in tensors])
        type = self._result_type(promotion, type)

        def finished(value: Value) -> Value:
            if builder.reduced[reduced_before:]:  # a reduction decides its own dtype and shape
                return value
            reshaped = builder.views > views_before  # a view or a cat has a shape of its own
            own = types.with_dtype(types.dtype_of(type), [value.type]) if reshaped and value.device else type
            return builder.converted(value, own)

        return list(map(finished, result if isinstance(result, tuple) else (result,)))

    def _result_type(self, promotion: Promotion, type: Node) -> Node:
        if promotion.kind == "always_bool":
            return self.types.with_dtype(self.host.constant(dtypes.BOOL), [type])
        return self.types.complex_to_float(type) if promotion.kind == "complex_to_float" else type


def has_function(name: str) -> bool:
    """Whether a formula can call a function or a method of this name."""
    tables = (library.built_in(), PRIMITIVES, _FUNCTIONS, _METHODS, _SYNONYMS)
    return any(name in table or f"linalg_{name}" in table for table in tables)


def could_be_both(name: str, own: Spec, count: int) -> bool:
    """Whether a method of that name, with `count` arguments, fits both the language and the user's op."""
    required = sum(each.default is REQUIRED for each in own.parameters)
    return has_function(name) and required <= count <= len(own.parameters)


def _default_of(parameter: Parameter) -> object:
    if parameter.has_default_dtype:
        return dtypes.BY_NAME[parameter.default.removeprefix("torch.")]
    return parameter.default


def _plainest(op: _Target, name: str) -> _Target:
    """Returns the primitive in place of a built-in op that only calls it, and otherwise the op.

    A comparison also becomes its primitive, so that `lt(a, b)` and `a < b` are the same.
    """
    assert isinstance(op, Spec)
    plain = PRIMITIVES.get(name) or PRIMITIVES.get(op.name.removeprefix("special_"))
    parameters = tuple(parameter.name for parameter in op.parameters)
    if plain is None or plain.parameters != parameters or op.grad or op.requires:
        return op
    just_calls = op.formula.text.removeprefix("prims.") == f"{plain.name}({', '.join(parameters)})"
    return plain if just_calls or plain.typing is Typing.COMPARE else op
