"""The functions that are not elementwise arithmetic: casts, filled tensors, dtype and shape queries."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..errors import Mistake, unknown
from ..ir import dtypes, host_functions as functions
from ..ir.dtypes import DType, Kind
from ..ir.graph import BOOLEAN, INTEGER, Code, Mark, Node, arms
from ..spec.formula import Formula
from ..spec.in_place import STORE
from .builder import Builder
from .values import Value

_NUMBER_TYPES = {each.__name__: each for each in (bool, int, float, complex)}
_DEVICE = "the op's device"  # the value of `x.device`; an op has one device, so passing it changes nothing
_DTYPE_CALLS = (
    functions.DTYPE_OF,
    functions.FLOATING,
    functions.KEPT_IN,
    functions.PROMOTE_TYPES,
    functions.RESULT_TYPE,
    functions.TRUTH_DTYPE,
)
_ATTRIBUTES = "data, device, dtype, imag, is_cuda, ndim, real, shape, T and mT"
_LIMITS = ("bits", "eps", "max", "min", "resolution", "smallest_normal", "tiny")


@dataclass(frozen=True)
class Intrinsic:
    """A function or a method that the compiler implements itself, and not by a spec or a primitive."""

    parameters: tuple[str, ...]
    # A function that takes the builder and then the arguments, or a formula over the parameters.
    apply: Callable[..., Value | tuple[Value, ...]] | Formula
    variadic: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)
    takes_tensors: bool = False  # an argument can be a tuple of tensors, as for `cat`
    sizes_from: int | None = None  # the position of a shape that can also be given as several sizes


def attribute(builder: Builder, value: Value, name: str) -> Value:
    if name == "dtype":
        return builder.scalar(builder.types.dtype_of(value.type))
    if name == "device":
        return builder.scalar(builder.host.constant(_DEVICE))
    if (name == "type" and is_device(value)) or name in ("is_cpu", "is_cuda"):
        tensors = builder.tensor_parameters if name == "type" else [value.type]
        kind = builder.host.call(functions.DEVICE_TYPE, *tensors)
        return builder.scalar(kind if name == "type" else builder.host.equals(kind, name.removeprefix("is_")))
    if name == "ndim":
        return _dim(builder, value)
    if name == "shape":
        return shape(builder, value)
    if name in ("is_floating_point", "is_complex") and is_dtype(builder, value.type):
        return ask(name, builder, value)
    if name in _LIMITS and value.type.value in (functions.FINFO, functions.IINFO):
        bounds = INTEGER if name == "bits" else value.type.bounds
        return builder.scalar(builder.host.attribute(value.type, name, bounds))
    otherwise = f"a formula can read {_ATTRIBUTES}; for a method, add parentheses"
    raise Mistake(unknown("attribute", name, ["dtype", "ndim", "shape"], otherwise))


def shape(builder: Builder, value: Value) -> Value:
    builder.check_shapes_are_own()
    return builder.scalar(builder.host.call(functions.SHAPE, value.type, bounds=INTEGER))


def is_instance(builder: Builder, value: Value, names: Sequence[str]) -> Value:
    host = builder.host

    def test(name: str) -> Node:
        if name == "Tensor":
            return host.and_(host.not_(value.is_none), host.not_(value.is_scalar))
        if name not in _NUMBER_TYPES:
            raise Mistake(unknown("type", name, ["Tensor", *_NUMBER_TYPES]))
        if value.host is None or value.is_scalar is host.false:
            return host.false
        if value.host.is_constant:
            return host.constant(isinstance(value.host.value, _NUMBER_TYPES[name]))
        exact = host.call(
            functions.ISINSTANCE, value.host, host.constant(_NUMBER_TYPES[name]), bounds=BOOLEAN
        )
        return exact if value.host.code is Code.PARAMETER else host.and_(value.is_scalar, exact)

    return builder.scalar(host.any_of(map(test, names)))


def is_dtype(builder: Builder, node: Node) -> bool:
    if node.code is Code.SELECT:
        return all(is_dtype(builder, arm) for arm in arms(node) if arm is not builder.host.none)
    is_attribute = node.code is Code.ATTRIBUTE and node.value == "dtype"
    is_given = isinstance(node.value, DType) or node in builder.types.dtype_parameters
    return is_attribute or is_given or node.value in _DTYPE_CALLS


def as_dtype(builder: Builder, value: Value) -> Node:
    """Returns a tensor's dtype, or the value itself if that is a dtype."""
    if value.device is not None:
        return builder.types.dtype_of(value.type)
    if not is_dtype(builder, value.type):
        raise Mistake("expected a dtype, such as torch.float32 or y.dtype")
    return value.type


def _dim(builder: Builder, value: Value) -> Value:
    return builder.scalar(builder.host.call(functions.NDIM, value.type, bounds=INTEGER))


def _size(builder: Builder, value: Value, dim: Value) -> Value:
    sizes = shape(builder, value)
    if dim.is_none is builder.host.true:
        return sizes
    return builder.scalar(builder.host.item(sizes.type, builder.on_host(dim, "size()")))


def _len(builder: Builder, value: Value) -> Value:
    if value.items:
        return builder.scalar(builder.host.constant(len(value.items)))
    if value.device is None:
        return builder.scalar(
            builder.host.call(functions.LEN, builder.on_host(value, "len()"), bounds=INTEGER)
        )
    return _size(builder, value, builder.scalar(builder.host.constant(0)))


def _numel(builder: Builder, value: Value) -> Value:
    return builder.scalar(builder.host.call(functions.PRODUCT, shape(builder, value).type, bounds=INTEGER))


def _info(function: functions.Function, kind: Kind, builder: Builder, dtype: Value) -> Value:
    return builder.scalar(builder.host.call(function, as_dtype(builder, dtype), bounds=(kind, kind)))


def ask(question: str, builder: Builder, value: Value) -> Value:
    dtype = value.type if is_dtype(builder, value.type) else builder.types.dtype_of(value.type)
    kind = Kind.COMPLEX if question == "is_complex" else Kind.FLOATING
    low, high = dtype.bounds
    if low == high or not low <= kind <= high:
        return builder.scalar(builder.host.constant(low == kind))
    return builder.scalar(builder.host.attribute(dtype, question, BOOLEAN))


def _result_type(builder: Builder, *values: Value) -> Value:
    types = [value.type for value in values]
    low, high = (max(type.bounds[end] for type in types) for end in (0, 1))
    return builder.scalar(builder.host.call(functions.RESULT_TYPE, *types, bounds=(low, high)))


def _promote_types(builder: Builder, *values: Value) -> Value:
    a, b = (as_dtype(builder, value) for value in values)
    bounds = max(a.bounds[0], b.bounds[0]), max(a.bounds[1], b.bounds[1])
    return builder.scalar(builder.host.call(functions.PROMOTE_TYPES, a, b, bounds=bounds))


def _range(builder: Builder, *bounds: Value) -> Value:
    """Gives a tuple, which a function can take for its dimensions."""
    numbers = [builder.on_host(each, "range()") for each in bounds]
    return builder.scalar(builder.host.call(functions.RANGE, *numbers, bounds=INTEGER))


def _sequence(builder: Builder, value: Value) -> Value | tuple[Value, ...]:
    """Implements `list` and `tuple`, which are the same thing in a formula."""
    if value.device is not None:
        raise Mistake("only a call can tell how many rows this has; use unbind, and unpack it into names")
    return value.items if value.items and value.host is None else value


def _fits(builder: Builder, value: Value, dtype: Value) -> Value:
    host, scalar = builder.host, value.host
    if scalar is None or value.is_scalar is host.false:
        return builder.scalar(host.true)
    if scalar.is_constant and (not isinstance(scalar.value, int | float) or abs(scalar.value) <= 127):
        return builder.scalar(host.true)
    fits = host.call(functions.FITS, scalar, as_dtype(builder, dtype), bounds=BOOLEAN)
    known = scalar.code is Code.PARAMETER  # `meta.fits` is true for a tensor, so a parameter needs no test
    return builder.scalar(fits if known else host.or_(host.not_(value.is_scalar), fits))


def _torch_is_from(builder: Builder, *version: Value) -> Value:
    numbers = [builder.on_host(each, "a version") for each in version]
    return builder.scalar(builder.host.call(functions.TORCH_IS_FROM, *numbers, bounds=BOOLEAN))


def _to(builder: Builder, value: Value, dtype: Value) -> Value:
    wanted = as_dtype(builder, dtype)
    if wanted.is_constant and not wanted.value.triton:
        raise Mistake(f"no kernel can compute in {wanted.value.name}")
    return builder.cast(value, wanted)


def _moved(builder: Builder, value: Value, device: Value, dtype: Value, *_: Value) -> Value:
    """Implements `Tensor.to`, whose first argument can be a device, a dtype or a tensor.

    The result is a new tensor on the same device in any case, so `non_blocking` and `copy` change nothing.
    """
    if dtype.type.bounds == BOOLEAN and not is_dtype(builder, dtype.type):  # `non_blocking`, by position
        dtype = builder.constant(None)
    if dtype.is_none is builder.host.true and not is_device(device):
        return typed(builder, value, device)
    check_device(builder, device)
    return _to(builder, value, value) if dtype.is_none is builder.host.true else typed(builder, value, dtype)


def is_device(value: Value) -> bool:
    return value.type.value == _DEVICE


def check_device(builder: Builder, device: Value) -> None:
    if device.is_none is not builder.host.true and not is_device(device):
        raise Mistake("an op runs on the device of its tensors; leave the device out, or write x.device")


def _cast(dtype: DType, builder: Builder, value: Value) -> Value:
    return _to(builder, value, builder.scalar(builder.host.constant(dtype)))


def stored(builder: Builder, target: Value, value: Value, any_cast: bool = False) -> Value:
    """Returns `target` after an in-place operation writes `value` to it. A number is simply replaced."""
    host, types = builder.host, builder.types

    def tensor() -> Value:
        own = builder.materialize(target).type
        builder.check(host.call(functions.CHECK_STORED, own, value.type, host.constant(any_cast)))
        type = types.stored(own, value.type)
        read = value.device
        if (
            read
            and read.code is Code.REDUCE
            and read.value.combine == "stored"
            and types.have_one_dtype(value.type, own)
        ):
            return unrecorded(builder, target, builder.tensor(read, type))  # so that only a part is written
        new = builder.cast(value, host.call(functions.KEPT_IN, type, bounds=type.bounds), like=type)
        return unrecorded(builder, target, new)

    return builder.choose(target.is_scalar, lambda: value, tensor)


def unrecorded(builder: Builder, old: Value, new: Value) -> Value:
    """A tensor after a write. Inside `torch.no_grad()` it keeps the place in the graph that it had before."""
    if builder.is_recording:
        return new
    return builder.step("overwritten", builder.as_tensor(old), builder.marked(new, Mark.DETACH))


def overwritten(make: Callable[..., Value], **defaults: Any) -> Intrinsic:
    """Makes an in-place method such as `zero_`, which uses only the shape and the dtype of its tensor."""

    def apply(builder: Builder, target: Value, *args: Value) -> Value:
        return stored(builder, target, make(builder, target, *args), any_cast=True)

    return row(apply, "self", **defaults)


def typed(builder: Builder, value: Value, dtype: Value) -> Value:
    """The value in `dtype`, or as it is if that is None."""
    return builder.choose(dtype.is_none, lambda: value, lambda: _to(builder, value, dtype))


def _as_tensor(builder: Builder, data: Value, dtype: Value, device: Value) -> Value:
    """Implements `torch.as_tensor`. A number is rounded to its dtype, and then promotes as a 0-dim tensor."""
    if data.items:
        raise Mistake("a formula makes a tensor only of one number; pass a table to the op as an argument")
    check_device(builder, device)
    own = builder.scalar(builder.types.dtype_of(data.type))
    return _to(builder, data, own if dtype.is_none is builder.host.true else dtype)


def _tensor(builder: Builder, data: Value, dtype: Value, device: Value) -> Value:
    return builder.marked(_as_tensor(builder, data, dtype, device), Mark.DETACH)


def like_row(make: Callable[..., Value], *parameters: str) -> Intrinsic:
    """Makes a function such as `zeros_like`, which takes a tensor's shape, and by default its dtype."""

    def apply(builder: Builder, value: Value, *args: Value) -> Value:
        *rest, dtype, device = args
        check_device(builder, device)
        return make(builder, typed(builder, value, dtype), *rest)

    return row(apply, "input", *parameters, dtype=None, device=None)


def formatted(builder: Builder, value: Value, memory_format: Value) -> Value:
    step = builder.materialize(value)
    assert step.device is not None
    return builder.tensor(
        step.device, builder.types.formatted(step.type, builder.on_host(memory_format, "a format"))
    )


def contiguous(builder: Builder, value: Value) -> Value:
    return formatted(builder, value, builder.constant("torch.contiguous_format"))


def _full_like(builder: Builder, value: Value, fill: Value) -> Value:
    type = builder.materialize(value).type
    return builder.converted(builder.scalar(builder.on_host(fill, "a fill value")), type)


def filled(number: int, builder: Builder, value: Value) -> Value:
    return _full_like(builder, value, builder.scalar(builder.host.constant(number)))


def row(apply: Callable[..., Value], *parameters: str, **defaults: Any) -> Intrinsic:
    return Intrinsic((*parameters, *defaults), apply, defaults=defaults)


FUNCTIONS = {
    "as_tensor": row(_as_tensor, "data", dtype=None, device=None),
    "clone": row(formatted, "input", memory_format=None),
    "detach": Intrinsic(("input",), lambda builder, value: builder.marked(value, Mark.DETACH)),
    "empty_like": like_row(partial(filled, 0)),
    "finfo": row(partial(_info, functions.FINFO, Kind.FLOATING), "type"),
    "fits": Intrinsic(("value", "dtype"), _fits),
    "full_like": like_row(_full_like, "fill_value"),
    "iinfo": row(partial(_info, functions.IINFO, Kind.INTEGRAL), "type"),
    "is_complex": Intrinsic(("input",), partial(ask, "is_complex")),
    "is_floating_point": Intrinsic(("input",), partial(ask, "is_floating_point")),
    "is_tensor": Intrinsic(("obj",), lambda builder, value: is_instance(builder, value, ["Tensor"])),
    "len": Intrinsic(("obj",), _len, takes_tensors=True),
    "numel": row(_numel, "input"),
    "ones_like": like_row(partial(filled, 1)),
    "promote_types": row(_promote_types, "type1", "type2"),
    "result_type": Intrinsic(("tensor", "other"), _result_type, variadic=True),
    "tensor": row(_tensor, "data", dtype=None, device=None),
    "torch_is_from": row(_torch_is_from, "major", "minor"),
    "zeros_like": like_row(partial(filled, 0)),
}
PYTHONS = {
    **dict.fromkeys(("list", "tuple"), Intrinsic(("iterable",), _sequence, takes_tensors=True)),
    "range": Intrinsic(("stop",), _range, variadic=True),
}
METHODS = {
    "contiguous": row(formatted, "self", memory_format="torch.contiguous_format"),
    "copy_": row(
        lambda builder, target, src, _: stored(builder, target, src, True), "self", "src", non_blocking=False
    ),
    "dim": Intrinsic(("self",), _dim),
    "fill_": row(partial(stored, any_cast=True), "self", "value"),
    "size": row(_size, "self", dim=None),
    "to": row(_moved, "self", device=None, dtype=None, non_blocking=False, copy=False),
    "type": row(
        lambda builder, value, dtype, _: _to(builder, value, dtype), "self", "dtype", non_blocking=False
    ),
    "type_as": row(_to, "self", "other"),
    "zero_": overwritten(partial(filled, 0)),
    STORE: row(stored, "self", "value"),
    **{
        (*dtype.aliases, dtype.name)[0]: row(partial(_cast, dtype), "self")
        for dtype in dtypes.ALL
        if dtype.triton
    },
}
