"""Runs a formula in eager PyTorch by walking its syntax tree, as the reference for an op without one."""

from __future__ import annotations

import ast
import builtins
import math
import operator
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial, reduce
from typing import Any

import torch
import torch.nn.functional as F

from ..errors import Origin
from ..package.manifest import FILE, Entry
from ..spec import library
from ..spec.aliases import is_in_place
from ..spec.contexts import NO_GRAD, context_of
from ..spec.formula import Formula, parse_formula
from ..spec.in_place import STORE
from ..spec.signature import REQUIRED
from ..translate.callees import has_function
from . import compare, eager_indexing, eager_products, eager_reductions, samples
from .eager_functions import (
    CLAMPS,
    EXTRAS,
    FILLS,
    PRIMITIVES,
    common_dtype,
    default_dtype,
    new_tensor,
    taking_scalars,
    with_held_bounds,
    with_part,
)
from .eager_reductions import CASTING, Reduction, compares, reduction_of
from .eager_rounding import HALVES, Rounding, Step
from .twins import Twin, as_tensor, as_twin, real_of, rounded_like, wide_of, widen

# fmt: off
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift, ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_, ast.BitXor: operator.xor, ast.USub: operator.neg,
    ast.UAdd: lambda x: x, ast.Invert: operator.invert, ast.Not: operator.not_,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Is: operator.is_, ast.IsNot: operator.is_not,
    ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b, ast.MatMult: torch.matmul,
}
# fmt: on
_PRIMS = object()
_GLOBALS: dict[str, Any] = {
    "torch": torch,
    "F": F,
    "math": math,
    "prims": _PRIMS,
    "Tensor": torch.Tensor,
}
_GLOBALS |= {"nn": torch.nn, "np": math, "inf": math.inf, "nan": math.nan, "pi": math.pi}
_GLOBALS |= {kind.__name__: kind for kind in (bool, int, float, complex)}
REMAINDERS = (operator.mod, torch.fmod, torch.remainder)
# These names are called as methods, as torch has no function for them, or one with other parameters. `view`
# runs as `reshape`, so a view that needs a copy makes one.
_METHODS = "clone contiguous expand expand_as flip permute repeat reshape reshape_as size split tile"
_ONLY_METHODS = {name: name for name in _METHODS.split()}
_ONLY_METHODS |= {"view": "reshape", "view_as": "reshape_as"}
_CASTS = "to type type_as bool byte char short int long half bfloat16 float double".split()
_NOT_POINTWISE = (*_CASTS, *_ONLY_METHODS, "expand_as", "one_hot", "result_type")
_NOT_POINTWISE += (*eager_indexing.INDEXING, "diff", "pad")


class _Spelled(torch.autograd.Function):
    """Passes a value on, and gives its inputs the gradients that the op's `grad` formulas spell out."""

    @staticmethod
    def forward(
        ctx: Any, backward: Callable[..., Any], value: torch.Tensor, *_: torch.Tensor
    ) -> torch.Tensor:
        ctx.formulas = backward
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, grads[0], *ctx.formulas(grads[0])


class Broken(Exception):
    """The call breaks one of the op's `requires` or `dtypes`, so it has to raise `exception`."""

    def __init__(self, exception: type[Exception], reason: str) -> None:
        super().__init__(reason)
        self.exception = exception


def unvectorized(value: Any) -> Any:
    """Copies a CPU tensor to one with gaps, so that torch calls the C library and not its vector routines.

    The vector routines are wrong in places: their remainder of a huge quotient is NaN.
    """
    if isinstance(value, torch.Tensor) and value.is_cpu and value.is_floating_point():
        return torch.stack([value, value], dim=-1)[..., 0]
    return value


def accepts(op: Entry, dtype: torch.dtype) -> bool:
    inexact = "complex" if dtype.is_complex else "floating" if dtype.is_floating_point else ""
    kind = inexact or ("bool" if dtype is torch.bool else "integral")
    return not op.dtypes or kind in op.dtypes or str(dtype).removeprefix("torch.") in op.dtypes


class EagerFormulas:
    def __init__(self, ops: Mapping[str, Entry], least: torch.dtype, rounded: Container[int] = ()) -> None:
        """`rounded` has the positions in `steps` of the steps to round, although no cast says so."""
        self._ops = {name: op for op in ops.values() for name in (op.name, *op.aliases)}
        self._least = least
        self._needs_values = False  # whether the values of `real` are used, and not only its dtype and layout
        self.rounded_to: set[torch.dtype] = set()  # the dtypes of the casts that have been run
        self.reductions: list[Reduction] = []  # the reductions that have been run
        self.steps: list[Twin] = []  # the tensors that have been computed
        self.wrote_twice = False  # whether an index has had an element replaced twice
        self._rounded = rounded
        self._device: torch.device | None = None
        self._rounding = Rounding(())

    def twins(
        self, arguments: Mapping[str, Any], dtypes: Mapping[str, torch.dtype] | None = None
    ) -> dict[str, Any]:
        """Makes each tensor a Twin. `dtypes` gives the real dtypes of tensors that are already widened."""
        devices = (value.device for value in arguments.values() if isinstance(value, torch.Tensor))
        self._device = max(devices, key=lambda device: device.type != "cpu", default=None)
        return {
            name: Twin(value.to((dtypes or {}).get(name, value.dtype)), widen(value, self._least))
            if isinstance(value, torch.Tensor)
            else value
            for name, value in arguments.items()
        }

    def check(self, op: Entry, arguments: Mapping[str, Any]) -> None:
        tensors = [value.real for value in arguments.values() if isinstance(value, Twin)]
        if tensors and not accepts(op, common_dtype(*tensors)):
            raise Broken(NotImplementedError, "the dtype is not among the op's")
        for condition, exception in op.requires:
            if not self._run(op, condition, arguments):
                raise Broken(getattr(builtins, exception), f"the op requires {condition}")

    def apply(self, op: Entry, arguments: Mapping[str, Any]) -> tuple[Twin, ...]:
        """Runs the op, and runs it again if the run shows further steps that have to be rounded."""
        self._rounding = Rounding(op.rounded or ())
        while True:
            self.reductions, self.steps = [], []
            results, rounding = self._apply(op, arguments), self._rounding
            if not rounding.overlooked:
                return results
            self._rounding = Rounding(rounding.rounded | rounding.overlooked)

    def _apply(self, op: Entry, arguments: Mapping[str, Any]) -> tuple[Twin, ...]:
        self.check(op, arguments)
        results = [self._promoted(op, *promotion, arguments) for promotion in op.promotion]
        if len(results) > 1:
            outputs = tuple(each[index] for index, each in enumerate(results))
        else:
            outputs = results[0] if results else self._formula(op, arguments)
        if op.answers:
            return (as_twin(outputs[0]),)
        pairs = zip(result_names(op), outputs, strict=True)
        return tuple(
            _written(op, n, arguments[n], v) if n else v
            for n, v in pairs
            if not n or arguments[n] is not None
        )

    def plain(self, op: Entry, arguments: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
        """Runs the formula as a model's own code would, without the op's checks or its `promotion`."""
        self._needs_values = True
        results = real_of(self._results(op, self.twins(arguments)))
        for name, value in zip(op.mutates, results[op.outputs :], strict=True):
            if arguments[name] is not None:
                arguments[name].copy_(value)
        return tuple(
            arguments[n] if n else v for n, v in zip(result_names(op), results[: op.outputs], strict=False)
        )

    def function(self, op: Entry, space: str, name: str) -> Callable[..., Any]:
        """A function of the language, for plain tensors. `space` is "prims", or "" for a bare name."""

        def twin(value: Any) -> Any:
            if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
                return tuple(map(twin, value))
            return Twin(value, widen(value, self._least)) if torch.is_tensor(value) else value

        def call(*args: Any, **keywords: Any) -> Any:
            self._needs_values = True
            named = {key: twin(value) for key, value in keywords.items()}
            return real_of(self._call(op, _GLOBALS.get(space), name, list(map(twin, args)), named))

        return call

    def _results(self, op: Entry, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        """What the formula returns, and then the new value of each argument that it updates."""
        scope = dict(arguments)
        return (*_as_tuple(self._run_in(op, op.formula, scope)), *(scope[name] for name in op.mutates))

    def _formula(self, op: Entry, scope: Mapping[str, Any]) -> tuple[Any, ...]:
        """Runs the formula. Where the op has `grad` formulas, they replace autograd's gradients."""
        names = [name for name in op.grad if isinstance(scope[name], Twin)]
        if not names:
            return self._results(op, scope)
        detached = {name: Twin(scope[name].real, scope[name].wide.detach()) for name in names}
        before = len(self.reductions)
        result = self._run(op, op.formula, {**scope, **detached})
        # A `grad` is written for one term of the op's first reduction.
        first = next(iter(self.reductions[before:]), Reduction((), ()))

        def backward(grad: torch.Tensor) -> Iterator[torch.Tensor]:
            grad, restored = (
                first.restored(grad),
                Twin(first.restored(result.real), first.restored(result.wide)),
            )
            known = {**scope, "grad": Twin(grad, grad), "result": restored}
            ones = torch.ones_like(grad) * grad.new_ones(first.shape)
            for name in names:
                yield wide_of(self._run(op, op.grad[name], known)) * ones

        return (
            Twin(result.real, _Spelled.apply(backward, result.wide, *(scope[name].wide for name in names))),
        )

    def _promoted(
        self, op: Entry, kind: str, names: tuple[str, ...], arguments: Mapping[str, Any]
    ) -> tuple[Twin, ...]:
        taking_part = [real_of(arguments[name]) for name in names]
        dtype = common_dtype(*taking_part, kind=kind)
        inner = common_dtype(*taking_part) if kind == "always_bool" else dtype
        tensors = [value.real for value in arguments.values() if isinstance(value, Twin)]
        scope = dict(arguments)
        for name in names:
            if kind == "no_opmath" and isinstance(scope[name], int | float):
                scope[name] = torch.tensor(scope[name], dtype=inner).item()
            elif isinstance(scope[name], Twin):
                scope[name] = self._to(scope[name], inner, rounded=kind == "no_opmath")
        results = self._formula(op, scope)
        like = _elementwise_like(tensors or [as_tensor(0)], dtype)

        def finish(value: Any) -> Twin:
            if (
                isinstance(value, Twin)
                and len(tensors) == 1
                and value.real.shape != like.shape
                and not op.summed
            ):
                return self._to(value, dtype, rounded=False)  # a view or a cat
            wide = value.wide if isinstance(value, Twin) else torch.tensor(value, dtype=torch.float64)
            wide = wide.to(like.device, widen(like.new_empty(0), self._least).dtype)
            real = (
                value.real.to(dtype).expand(like.shape)
                if self._needs_values and isinstance(value, Twin)
                else like
            )
            is_read = self._needs_values or not dtype.is_floating_point  # an integer may go on to be an index
            if real is like and is_read and not op.summed:
                real = torch.empty_like(like).copy_(wide)
            return value if op.summed else Twin(real, wide.expand(like.shape))

        return tuple(map(finish, results))

    def _to(self, value: Twin, dtype: torch.dtype, rounded: bool) -> Twin:
        real = value.real.to(dtype)
        wide = value.wide
        if rounded:
            wide = (
                rounded_like(wide, dtype)
                if wide.requires_grad and dtype.is_floating_point
                else wide.to(dtype)
            )
        return Twin(real, wide.to(widen(real.new_empty(0), self._least).dtype))

    def _run(self, op: Entry, text: str, arguments: Mapping[str, Any]) -> Any:
        return self._run_in(op, text, dict(arguments))

    def _run_in(self, op: Entry, text: str, scope: dict[str, Any]) -> Any:
        formula = parsed(text)
        self._execute(op, formula.body, scope)
        return self._evaluate(op, formula.result, scope)

    def _execute(self, op: Entry, statements: Sequence[ast.stmt], scope: dict[str, Any]) -> None:
        for statement in statements:
            match statement:
                case ast.If(test=test, body=body, orelse=orelse):
                    self._execute(op, body if self._evaluate(op, test, scope) else orelse, scope)
                case ast.With(body=body):
                    with torch.set_grad_enabled(torch.is_grad_enabled() and context_of(statement) != NO_GRAD):
                        self._execute(op, body, scope)
                case ast.Raise(exc=ast.Call(func=ast.Name(id=name), args=[ast.Constant(value=message)])):
                    raise Broken(getattr(builtins, name), str(message))
                case ast.Assign(targets=[ast.Subscript(value=ast.Name(id=name), slice=key)], value=value):
                    new, index = self._evaluate(op, value, scope), self._evaluate(op, key, scope)
                    # Eager casts a tensor that is assigned to a slice, but refuses that under an index.
                    if isinstance(new, Twin) and eager_indexing.is_tensor_key(real_of(index)):
                        eager_indexing.in_range(with_part, *real_of((scope[name], index, new)))
                    new = self._stored(self._both(operator.getitem, [scope[name], index], {}), new, True)
                    scope[name] = _unrecorded(
                        scope[name], self._both(with_part, [scope[name], index, new], {})
                    )
                case ast.Assign(targets=[ast.Tuple(elts=names)], value=value):
                    if isinstance(items := self._evaluate(op, value, scope), Twin):
                        items = [self._viewed(operator.getitem, items, i) for i in range(len(items.real))]
                    scope.update(zip(map(ast.unparse, names), items, strict=True))
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    scope[name] = self._evaluate(op, value, scope)

    def _viewed(self, function: Callable[..., Any], whole: Any, *key: Any) -> Any:
        return self._rounding.viewed(whole, self._both(function, [whole, *key], {}))

    def _evaluate(self, op: Entry, node: ast.expr, scope: dict[str, Any]) -> Any:
        def inner(child: ast.expr) -> Any:
            return self._evaluate(op, child, scope)

        def several(items: Sequence[ast.expr]) -> tuple[Any, ...]:
            runs = (inner(item.value) if isinstance(item, ast.Starred) else [inner(item)] for item in items)
            return tuple(value for run in runs for value in run)

        def operated(symbol: ast.AST, *operands: Any) -> Any:
            function = _OPERATORS[type(symbol)]
            return self._as_step(op, node, function.__name__, operands, partial(self._operator, function))

        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name):
                return scope[name] if name in scope else _GLOBALS[name]
            case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
                return several(items)
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(end and inner(end) for end in (lower, upper, step)))
            case ast.Subscript(value=operand, slice=key):
                if isinstance(value := inner(operand), Twin):
                    return self._viewed(operator.getitem, value, inner(key))
                return value[inner(key)]
            case ast.Attribute(value=operand, attr="real" | "imag" | "data" as name):
                return self._viewed(EXTRAS[name], inner(operand))
            case ast.Attribute(value=operand, attr="T" | "mT" as name):
                return self._viewed(operator.attrgetter(name), inner(operand))
            case ast.Attribute(value=operand, attr="values" | "indices" as name):
                return inner(operand)[name == "indices"]
            case ast.Attribute(value=operand, attr=name):
                return _attribute(real_of(inner(operand)), name)
            case ast.UnaryOp(op=symbol, operand=operand):
                return operated(symbol, inner(operand))
            case ast.BinOp(left=left, op=symbol, right=right):
                return operated(symbol, inner(left), inner(right))
            case ast.Compare(left=left, ops=symbols, comparators=rights):
                links = zip([left, *rights], symbols, rights, strict=False)
                answers = (operated(symbol, inner(a), inner(b)) for a, symbol, b in links)
                return all(answers) if len(symbols) > 1 else next(answers)
            case ast.BoolOp(op=symbol, values=[*firsts, last]):
                decisive = (v for v in map(inner, firsts) if bool(v) == isinstance(symbol, ast.Or))
                for answer in decisive:
                    return answer
                return inner(last)
            case ast.IfExp(test=test, body=body, orelse=orelse):
                return inner(body if inner(test) else orelse)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name) as function):
                with self._updating(op, node, name, scope):
                    owner = inner(function.value) if isinstance(function, ast.Attribute) else None
                    keywords = {keyword.arg or "": inner(keyword.value) for keyword in node.keywords}
                    return self._called(op, node, owner, name, several(node.args), keywords)
        raise AssertionError(f"the compiler accepted {ast.unparse(node)}, which is not handled here")

    @contextmanager
    def _updating(self, op: Entry, call: ast.Call, name: str, scope: dict[str, Any]) -> Iterator[None]:
        """Gives a call copies of the arguments that it may update. One that changes takes over the name."""
        own, torchs = (each and each.mutates for each in (self._ops.get(name), library.built_in().get(name)))
        given = {getattr(each, "id", "") for each in (*call.args, *(word.value for word in call.keywords))}
        given.add(getattr(getattr(call.func, "value", None), "id", ""))  # the object of a method
        before = {
            key: scope[key]
            for key in op.mutates
            if (own or torchs) and key in given and type(scope[key]) is Twin
        }
        with torch.set_grad_enabled(torch.is_grad_enabled() and not torchs):
            scope |= {key: Twin(old.real.clone(), old.wide.clone()) for key, old in before.items()}
        yield
        for key, old in before.items():
            with torch.set_grad_enabled(torch.is_grad_enabled() and not torchs):
                is_same = not scope[key].wide._version and compare.same(scope[key].wide, old.wide).all()
                scope[key] = old if is_same else _unrecorded(old, scope[key])

    def _as_step(
        self, op: Entry, node: ast.expr, name: str, operands: Sequence[Any], run: Callable[..., Any]
    ) -> Any:
        """Runs an operator or a call. `run` takes whether the step is rounded, and then the operands."""
        if op.rounded is None or self._needs_values:
            return run(False, *operands)
        step: Step = op.name, _positions(op.formula).get(node, -1)
        is_pointwise = name not in _NOT_POINTWISE and not reduction_of(name, real_of(tuple(operands)), {})
        given = self._rounding.operands(step, name, operands) if is_pointwise else operands
        result = run(step in self._rounding.rounded, *given)
        if step in self._rounding.rounded and isinstance(result, Twin):
            self.rounded_to.update({result.real.dtype} & {*HALVES})
        return self._rounding.result(step, "" if _casts_to_own(node) else name, operands, result)

    def _operator(self, function: Callable[..., Any], is_rounded: bool, *operands: Any) -> Any:
        if (
            is_rounded
            and function is operator.truediv
            and [type(each) is Twin for each in operands] == [False, True]
        ):
            inverse = self._both(torch.reciprocal, [operands[1]], {})  # as torch computes `2 / x`
            function, operands = operator.mul, (self._cast(inverse, inverse.real.dtype), operands[0])
        return self._both(function, list(operands), {})

    def _called(
        self, op: Entry, node: ast.expr, owner: Any, name: str, args: Sequence[Any], keywords: dict[str, Any]
    ) -> Any:
        is_method, callee = isinstance(owner, Twin | int | float), self._ops.get(name)

        def run(_: bool, *operands: Any) -> Any:
            own, *given = operands if is_method else (owner, *operands)
            named = dict(zip(keywords, given[len(args) :], strict=True))
            return self._call(op, own, name, given[: len(args)], named)

        operands = [*[owner] * is_method, *args, *keywords.values()]
        is_own = owner is None or (is_method and not has_function(name))
        if callee and callee is not op and callee.rounded is not None and is_own:
            return run(False, *operands)  # a user's op, which has steps of its own
        return self._as_step(op, node, name, operands, run)

    def _call(self, op: Entry, owner: Any, name: str, args: list[Any], keywords: dict[str, Any]) -> Any:
        if owner is math:
            return getattr(math, name)(*args)
        is_method = isinstance(owner, Twin | int | float)
        if is_method and name in (STORE, "copy_", "fill_"):
            return self._stored(owner, [*args, *keywords.values()][0], any_cast=name != STORE)
        if is_method and name == "bernoulli_" and not (args or keywords):
            args = [0.5]
        if is_method and is_in_place(name):
            return self._stored(owner, self._call(op, owner, name[:-1], args, keywords), any_cast=False)
        if name in ("tensor", "as_tensor") and (owner is not None or name not in self._ops):
            made = self._tensor(*args, **keywords)
            return self._both(torch.detach, [made], {}) if name == "tensor" else made
        is_new = name.removeprefix("new_") in FILLS or name == "new_tensor"
        if is_new and (owner is torch or name not in self._ops):
            like = [real_of(owner)] if name.startswith("new_") else []
            new = new_tensor(name, self._device, *like, *real_of(tuple(args)), **keywords)
            return Twin(new, widen(new, self._least))
        if is_method:
            args = [args[0], owner, *args[1:]] if name == "where" and args else [owner, *args]
            if name in _CASTS:
                owner = as_twin(owner)
                dtype = getattr(owner.real, name)(*map(real_of, args[1:]), **keywords).dtype
                return self._cast(owner, dtype)
            if name == "view" and isinstance(dtype := [*args, *keywords.values()][-1], torch.dtype):
                self.rounded_to.add(owner.real.dtype)
                bits = owner.wide.detach().to(owner.real.dtype).view(dtype)
                return Twin(owner.real.view(dtype), widen(bits, self._least))
            if name in _ONLY_METHODS and isinstance(owner, Twin):
                return self._both(getattr(torch.Tensor, _ONLY_METHODS[name]), args, keywords)
        if name == "typed_as" and owner is _PRIMS:
            return self._to(args[0], args[1].real.dtype, rounded=False)
        if name == "held_by" and owner is _PRIMS:
            return None if args[0] is None else self._tensor(args[0], args[1].real.dtype, self._device)
        function = _function(owner, name, real_of(tuple(args)), keywords)
        python = owner is None and not any(isinstance(arg, Twin) for arg in args)
        if python and name in ("list", "range", "tuple"):
            return tuple(getattr(builtins, name)(*args))
        if python and hasattr(builtins, name):
            return getattr(builtins, name)(*args, **keywords)
        callee = self._ops.get(name)
        if callee and callee is not op and (owner is None or (is_method and not has_function(name))):
            given = {p.name: p.default for p in callee.parameters if p.default is not REQUIRED}
            given |= dict(zip((p.name for p in callee.parameters), args, strict=False)) | keywords
            results = self._apply(callee, {p.name: given[p.name] for p in callee.parameters})
            updated = (given[key] for key in callee.mutates if given[key] is not None)
            for target, update in zip(updated, results[callee.outputs :], strict=True):
                if update.wide is not target.wide:
                    target.wide.copy_(self._cast(Twin(update.wide, update.wide), target.real.dtype).wide)
                    target.real.copy_(update.wide)
            return results[: callee.outputs] if callee.outputs > 1 else results[0]
        function = (python and getattr(math, name, None)) or function
        assert function is not None
        if name == "arange":
            made = self._both(torch.arange, args, {**keywords, "device": self._device, "dtype": None})
            return self._cast(made, keywords["dtype"]) if keywords.get("dtype") else made
        dtypes = [each.real.dtype for each in (*args, *keywords.values()) if isinstance(each, Twin)]
        unrounded = list(map(wide_of, args)), {key: wide_of(value) for key, value in keywords.items()}
        args, keywords = with_held_bounds(name, dtypes, args, keywords)
        if name in ("index_fill", "index_put"):  # what these write is rounded first
            args = [*args[:2], *(self._rounded_off(each, dtypes[0]) for each in args[2:])]
            keywords = {key: self._rounded_off(each, dtypes[0]) for key, each in keywords.items()}
        if name in CASTING:
            args, keywords = self._cast_first(args, keywords)
        result = self._both(partial(taking_scalars, function), args, keywords)
        if name in CLAMPS and dtypes[:1] in ([torch.float16], [torch.bfloat16]):
            values = taking_scalars(function, *unrounded[0], **unrounded[1])
            result.wide.data.copy_(values)  # unseen by autograd
        if function is not EXTRAS.get(name) or name not in ("max", "min"):
            found = reduction_of(name, real_of(tuple(args)), {key: real_of(v) for key, v in keywords.items()})
            self.reductions += [found] if found else []
            if (
                name == "topk"
                and found
                and not eager_indexing.is_short(found.length, found.dims, result[0].real)
            ):
                raise Broken(
                    NotImplementedError, "topk takes only a few elements, of a row that fits a program"
                )
        return result

    def _cast(self, value: Twin, dtype: torch.dtype) -> Twin:
        self.rounded_to.add(dtype)
        return self._to(value, dtype, rounded=True)

    def _rounded_off(self, value: Any, dtype: torch.dtype) -> Any:
        """Rounds a float tensor's values, and leaves eager to check its dtype."""
        is_float = isinstance(value, Twin) and value.real.is_floating_point()
        return Twin(value.real, self._cast(value, dtype).wide) if is_float else value

    def _cast_first(self, args: list[Any], keywords: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Turns the `dtype` of a reduction into a cast of its input. An integer one stays for the total."""
        dtype = next((each for each in (*args, *keywords.values()) if isinstance(each, torch.dtype)), None)

        def cast(value: Any) -> Any:
            return self._cast(value, dtype) if dtype and isinstance(value, Twin) else value

        if dtype is None or dtype.is_floating_point:
            args = [arg for arg in args if not isinstance(arg, torch.dtype)]
            keywords = {key: value for key, value in keywords.items() if key != "dtype"}
        return list(map(cast, args)), {key: cast(value) for key, value in keywords.items()}

    def _tensor(self, data: Any, dtype: Any = None, device: Any = None) -> Twin:
        dtype = dtype or common_dtype(real_of(data))
        return self._cast(as_twin(data, device), dtype)

    def _stored(self, target: Any, value: Any, any_cast: bool) -> Any:
        if not isinstance(target, Twin):
            return value
        value = as_twin(value)
        if not (any_cast or torch.can_cast(value.real.dtype, target.real.dtype)):
            raise Broken(RuntimeError, "the result of an operation in place cannot be cast to its dtype")
        self.rounded_to.add(target.real.dtype)
        wide = self._to(value, target.real.dtype, rounded=True).wide.to(target.real.device)
        new = Twin(torch.empty_like(target.real).copy_(value.real), wide.expand(target.real.shape))
        return _unrecorded(target, new)

    def _both(self, function: Callable[..., Any], args: list[Any], keywords: dict[str, Any]) -> Any:
        plain = getattr(function, "args", [function])[0]
        called, reals = getattr(plain, "__name__", ""), list(map(real_of, args))
        if is_indexed := eager_indexing.takes_index(called, reals):
            function = partial(eager_indexing.in_range, function)
        real = function(*reals, **{name: real_of(value) for name, value in keywords.items()})
        if not (_as_tuple(real) and torch.is_tensor(_as_tuple(real)[0])):
            return real
        wides = list(map(wide_of, args))
        wide_keywords = {name: wide_of(value) for name, value in keywords.items()}
        own = library.built_in().get(called)  # an update would be lost in a copy
        if (self._least is torch.float64 and not (own and own.mutates)) or plain in REMAINDERS:
            wides = list(map(unvectorized, wides))
        if called == "conv1d" and not real.is_floating_point():
            raise Broken(NotImplementedError, "a convolution takes only floats")
        if plain in eager_products.FUNCTIONS:
            if not real.is_floating_point():
                raise Broken(NotImplementedError, "a matrix product takes only floats")
            if not eager_products.has_projections_shapes(real, *wides, **wide_keywords):
                raise Broken(RuntimeError, "a projection's weight is a matrix, and its bias a vector")
            if self._least is torch.float32:
                function = partial(eager_products.in_dtype, real.dtype, function)
        with default_dtype(self._least):
            wide = function(*wides, **wide_keywords)
        self.wrote_twice |= is_indexed and eager_indexing.writes_twice(called, *wides, **wide_keywords)
        return tuple(map(self._step, real, wide)) if isinstance(real, tuple) else self._step(real, wide)

    def _step(self, real: torch.Tensor, wide: torch.Tensor) -> Twin:
        step = Twin(real, wide)
        self.steps.append(self._cast(step, real.dtype) if len(self.steps) in self._rounded else step)
        return self.steps[-1]


def _function(owner: Any, name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """The function of eager PyTorch that a call names, or None if there is none."""
    if owner is torch.linalg:
        return getattr(torch.linalg, name)
    if name in ("max", "min") and owner is not None and not compares(args, keywords):
        return getattr(torch, name)
    if name in ("sigmoid", "tanh") or (name.endswith("softmax") and len(args) > 2 and owner is not F):
        return getattr(torch, name)  # the versions in F have other parameters
    own = (PRIMITIVES | eager_reductions.PRIMITIVES).get(name) if owner is _PRIMS else None
    own = own or eager_reductions.FUNCTIONS.get(name)
    function = own or EXTRAS.get(name) or getattr(F, name, None) or getattr(torch, name, None)
    return function or getattr(torch.special, name.removeprefix("special_"), None)


@cache
def parsed(text: str) -> Formula:
    return parse_formula(text, Origin(FILE, "", ""))


def _casts_to_own(node: ast.expr) -> bool:
    """Whether the node casts to the dtype of a tensor, which an op may take for a float."""
    match node:
        case ast.Call(func=ast.Attribute(attr="to" | "type" | "type_as"), args=[dtype]):
            return not ast.unparse(dtype).startswith("torch.")
    return False


@cache
def _positions(text: str) -> dict[ast.expr, int]:
    return {node: position for position, node in enumerate(parsed(text).nodes())}


def result_names(op: Entry) -> list[str | None]:
    """For each value of `EagerFormulas._results`, returns the argument that it is written to, or None."""
    result = parsed(op.formula).result
    names = [getattr(each, "id", None) for each in getattr(result, "elts", [result] * op.outputs)]
    return [name if name in op.mutates else None for name in names] + list(op.mutates)


def _unrecorded(old: Twin, new: Twin) -> Twin:
    """After a write inside `torch.no_grad()`, a tensor's gradient still goes to what it was computed from."""
    if torch.is_grad_enabled() or not old.wide.requires_grad:
        return new
    with torch.enable_grad():
        real, wide = (
            _Spelled.apply(lambda grad: [grad], value.detach(), source)
            for value, source in ((new.real, old.real), (new.wide, old.wide))
        )
        return Twin(real, wide)


def _written(op: Entry, name: str, target: Any, value: Twin) -> Twin:
    if not isinstance(target, Twin):
        raise Broken(TypeError, "an argument that is updated is no tensor")
    is_optional = any(each.optional and each.name == name for each in op.parameters)
    is_skipped = value is target and (is_optional or name not in parsed(op.formula).assigned())
    if not is_skipped and (reason := why_not_in_place(target.real, value.real)):
        raise Broken(RuntimeError, reason)
    return Twin(target.real, value.wide.to(target.wide.dtype), updated=True)


def why_not_in_place(target: torch.Tensor, result: torch.Tensor) -> str | None:
    if target.shape != result.shape:
        return "the argument that is written to is broadcast"
    if not torch.can_cast(result.dtype, target.dtype):
        return "the result cannot be cast to the dtype of the argument that it is written to"
    return "the argument that is written to overlaps itself" if samples.overlaps_itself(target) else None


def _attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, int | float):
        return {"dtype": common_dtype(owner), "ndim": 0}[name]
    return getattr(owner, name)


def _elementwise_like(tensors: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor with the shape and strides that torch gives an elementwise op on `tensors`."""
    dummies = [torch.empty_strided(tensor.shape, tensor.stride()) for tensor in tensors]
    like = dummies[0].neg() if len(dummies) == 1 else reduce(torch.add, dummies)
    if len(dummies) == 3:
        like = torch.addcmul(*dummies)
    device = max(tensors, key=lambda tensor: not tensor.is_cpu).device
    return torch.empty_strided(like.shape, like.stride(), dtype=dtype, device=device)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
