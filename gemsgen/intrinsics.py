"""The parts of the language that are no elementwise arithmetic: casts, views, sums and questions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from . import dtypes
from .dtypes import DType, Kind
from .errors import Mistake, unknown
from .ir import BOOLEAN, Code, Mark, Node
from .values import Builder, Value

_INTEGER = (Kind.INTEGRAL, Kind.INTEGRAL)
_SCALAR_KINDS = {"bool": [Kind.BOOL], "int": [Kind.BOOL, Kind.INTEGRAL], "float": [Kind.FLOATING]}
_SCALAR_KINDS["complex"] = [Kind.COMPLEX]


@dataclass(frozen=True)
class Intrinsic:
    parameters: tuple[str, ...]
    apply: Callable[..., Value]  # takes the builder, then the arguments
    variadic: bool = False


def attribute(builder: Builder, value: Value, name: str) -> Value:
    if name == "dtype":
        return builder.scalar(builder.host.dtype_of(value.type))
    if name == "ndim":
        return _dim(builder, value)
    if name in ("is_floating_point", "is_complex") and _is_dtype(value.type):
        return _ask(name, builder, value)
    otherwise = "a formula can read dtype and ndim; for a method, add parentheses"
    raise Mistake(unknown("attribute", name, ["dtype", "ndim"], otherwise))


def is_instance(builder: Builder, value: Value, names: Sequence[str]) -> Value:
    host = builder.host

    def test(name: str) -> Node:
        if name == "Tensor":
            return host.and_(host.not_(value.is_none), host.not_(value.is_scalar))
        if name not in _SCALAR_KINDS:
            raise Mistake(unknown("type", name, ["Tensor", *_SCALAR_KINDS]))
        if value.host is None or value.is_scalar is host.false:
            return host.false
        if value.host.is_constant:
            is_number = isinstance(value.host.value, int | float)
            return host.constant(is_number and value.host.bounds[0] in _SCALAR_KINDS[name])
        exact = host.python(f"isinstance({{0}}, {name})", value.host, bounds=BOOLEAN)
        return exact if value.host.code is Code.PARAMETER else host.and_(value.is_scalar, exact)

    return builder.scalar(reduce(host.or_, map(test, names), host.false))


def _is_dtype(node: Node) -> bool:
    if node.code is Code.SELECT:
        return all(map(_is_dtype, node.args[1:]))
    if node.code is Code.PYTHON:
        return node.value == "{0}.dtype" or node.value.startswith(("meta.dtype_of", "meta.result_type"))
    return isinstance(node.value, DType)


def _dtype(builder: Builder, value: Value) -> Node:
    """The dtype that a value is, or that a tensor has."""
    if value.device is not None:
        return builder.host.dtype_of(value.type)
    if not _is_dtype(value.type):
        raise Mistake("expected a dtype, such as torch.float32 or y.dtype")
    return value.type


def _dim(builder: Builder, value: Value) -> Value:
    return builder.scalar(builder.host.call("meta.ndim", value.type, bounds=_INTEGER))


def _ask(question: str, builder: Builder, value: Value) -> Value:
    dtype = _dtype(builder, value)
    kind = Kind.COMPLEX if question == "is_complex" else Kind.FLOATING
    low, high = dtype.bounds
    if low == high or not low <= kind <= high:
        return builder.scalar(builder.host.constant(low == kind))
    return builder.scalar(builder.host.python(f"{{0}}.{question}", dtype, bounds=BOOLEAN))


def _result_type(builder: Builder, *values: Value) -> Value:
    types = [value.type for value in values]
    low, high = (max(type.bounds[end] for type in types) for end in (0, 1))
    return builder.scalar(builder.host.call("meta.result_type", *types, bounds=(low, high)))


def _fits(builder: Builder, value: Value, dtype: Value) -> Value:
    host, scalar = builder.host, value.host
    if scalar is None or value.is_scalar is host.false:
        return builder.scalar(host.true)
    if scalar.is_constant and (not isinstance(scalar.value, int | float) or abs(scalar.value) <= 127):
        return builder.scalar(host.true)
    fits = host.call("meta.fits", scalar, _dtype(builder, dtype), bounds=BOOLEAN)
    known = scalar.code is Code.PARAMETER  # the runtime lets a tensor through by itself
    return builder.scalar(fits if known else host.or_(host.not_(value.is_scalar), fits))


def _to(builder: Builder, value: Value, dtype: Value) -> Value:
    return builder.cast(value, _dtype(builder, dtype))


def _cast(dtype: DType, builder: Builder, value: Value) -> Value:
    return builder.cast(value, builder.host.constant(dtype))


def _full_like(builder: Builder, value: Value, fill: Value) -> Value:
    type = builder.materialize(value).type
    return builder.tensor(builder.convert(builder.scalar(builder.on_host(fill, "a fill value")), type), type)


def _filled(number: int, builder: Builder, value: Value) -> Value:
    return _full_like(builder, value, builder.scalar(builder.host.constant(number)))


FUNCTIONS = {
    "detach": Intrinsic(("input",), lambda builder, value: builder.marked(value, Mark.DETACH)),
    "diagonal": Intrinsic(("input",), Builder.diagonal),
    "fits": Intrinsic(("value", "dtype"), _fits),
    "full_like": Intrinsic(("input", "fill_value"), _full_like),
    "is_complex": Intrinsic(("input",), partial(_ask, "is_complex")),
    "is_floating_point": Intrinsic(("input",), partial(_ask, "is_floating_point")),
    "is_tensor": Intrinsic(("obj",), lambda builder, value: is_instance(builder, value, ["Tensor"])),
    "ones_like": Intrinsic(("input",), partial(_filled, 1)),
    "result_type": Intrinsic(("tensor", "other"), _result_type, variadic=True),
    "sum": Intrinsic(("input",), Builder.sum),
    "zeros_like": Intrinsic(("input",), partial(_filled, 0)),
}
METHODS = {
    "dim": Intrinsic(("self",), _dim),
    "to": Intrinsic(("self", "dtype"), _to),
    "type": Intrinsic(("self", "dtype"), _to),
    "type_as": Intrinsic(("self", "other"), _to),
    **{
        (*dtype.aliases, dtype.name)[0]: Intrinsic(("self",), partial(_cast, dtype))
        for dtype in dtypes.ALL
        if dtype.triton
    },
}
