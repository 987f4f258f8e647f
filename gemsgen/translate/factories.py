"""New tensors of a given shape: `torch.zeros`, `x.new_zeros` and their kin. They take no memory."""

from __future__ import annotations

from functools import partial

from ..ir import host_functions as functions
from . import intrinsics
from .builder import Builder
from .intrinsics import Intrinsic, row
from .values import Value


def _full(builder: Builder, size: Value, fill: Value, dtype: Value, device: Value) -> Value:
    intrinsics.check_device(builder, device)
    builder.check_shapes_are_own()
    own = builder.scalar(builder.types.dtype_of(fill.type))
    chosen = builder.choose(dtype.is_none, lambda: own, lambda: dtype)
    shape = builder.types.blank(builder.host.call(functions.BLANK, builder.on_host(size, "a size")))
    type = builder.types.with_dtype(intrinsics.as_dtype(builder, chosen), [shape])
    builder.views += 1
    return builder.cast(builder.scalar(builder.on_host(fill, "a fill value")), type.args[0], like=type)


def _new_full(builder: Builder, like: Value, size: Value, fill: Value, dtype: Value, device: Value) -> Value:
    own = intrinsics.attribute(builder, like, "dtype")
    return _full(builder, size, fill, builder.choose(dtype.is_none, lambda: own, lambda: dtype), device)


def _filled(number: float, builder: Builder, size: Value, dtype: Value, device: Value) -> Value:
    return _full(builder, size, builder.constant(number), dtype, device)


def _new_filled(number: float, builder: Builder, like: Value, size: Value, *options: Value) -> Value:
    return _new_full(builder, like, size, builder.constant(number), *options)


def _new_tensor(builder: Builder, like: Value, data: Value, *options: Value) -> Value:
    return _new_full(builder, like, builder.several([]), data, *options)


def _of_sizes(apply: partial[Value], *first: str) -> Intrinsic:
    options = {"dtype": None, "device": None}
    return Intrinsic((*first, "size", *options), apply, defaults=options, sizes_from=len(first))


_FILLS = {"empty": 0.0, "ones": 1.0, "zeros": 0.0}
FUNCTIONS = {
    "full": row(_full, "size", "fill_value", dtype=None, device=None),
    **{name: _of_sizes(partial(_filled, number)) for name, number in _FILLS.items()},
}
METHODS = {
    "new_full": row(_new_full, "self", "size", "fill_value", dtype=None, device=None),
    "new_tensor": row(_new_tensor, "self", "data", dtype=None, device=None),
    **{f"new_{name}": _of_sizes(partial(_new_filled, number), "self") for name, number in _FILLS.items()},
}
