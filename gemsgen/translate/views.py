"""Torch's view functions, indexing, cat and stack, as a formula can call them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..errors import Mistake
from ..ir.graph import Node
from ..ir.host_functions import view_function
from ..limits import MAX_PIECES
from . import intrinsics, view_pushdown
from .builder import Builder
from .intrinsics import Intrinsic
from .values import Value


def indexed(builder: Builder, value: Value, key: Sequence[Node], keeps_all: bool) -> Value:
    builder.check_shapes_are_own()
    view = builder.host.call(view_function("indexed"), value.type, *key)
    has_dims = any(item is builder.host.none or item.value == view_function("Span") for item in key)
    return view_pushdown.viewed(builder, value, view, keeps_all, has_dims)


# The views that cannot be 0-dim. Knowing that spares a kernel some conversions.
_WITH_DIMS = "chunk chunk_in_cat diagonal flatten fliplr flipud narrow repeat_interleave split".split()
_WITH_DIMS += ["tensor_split", "unflatten", "unsqueeze"]


def _view(function: str, keeps_all: bool, builder: Builder, value: Value, *args: Value) -> Value:
    builder.check_shapes_are_own()
    nodes = [builder.on_host(arg, f"{function}()") for arg in args]
    view = builder.host.call(view_function(function), value.type, *nodes)
    has_sizes = function in ("expand", "reshape") and (len(args) > 1 or any(arg.items for arg in args))
    return view_pushdown.viewed(builder, value, view, keeps_all, has_sizes or function in _WITH_DIMS)


def called(builder: Builder, function: str, value: Value, *args: Value, keeps_all: bool = True) -> Value:
    """The view that the function of that name in `runtime/shapes/views.py` makes."""
    return _view(function, keeps_all, builder, value, *args)


def _view_or_bits(builder: Builder, value: Value, *args: Value) -> Value:
    if len(args) == 1 and intrinsics.is_dtype(builder, args[0].type):
        return builder.bitcast(value, args[0].type)
    return _view("reshape", True, builder, value, *args)


def _like(function: str, keeps_all: bool, builder: Builder, value: Value, other: Value) -> Value:
    return _view(function, keeps_all, builder, value, intrinsics.shape(builder, other))


def _swap_last(builder: Builder, value: Value) -> Value:
    return _view("transpose", True, builder, value, builder.constant(-2), builder.constant(-1))


def _several(function: str, builder: Builder, value: Value, *args: Value) -> tuple[Value, ...]:
    """Implements chunk, split, tensor_split and unbind. The number of views has to be known at build time.

    It is the number of names that they are unpacked into, or else what constant arguments show.
    """
    count = builder.unpacked or _shown_count(function, args[0])
    if type(count) is not int or not 0 < count <= MAX_PIECES:
        raise Mistake(
            f"unpack the pieces into names, so that their number is known: a, b = x.{function}(...)"
        )
    known = builder.constant(count)
    pieces = tuple(
        _view(function, False, builder, value, *args, builder.constant(i), known) for i in range(count)
    )
    if function == "chunk" and not builder.unpacked:
        builder.chunked[pieces] = (value, *args)
    return pieces


def picked(builder: Builder, items: tuple[Value, ...], index: int) -> Value:
    """Implements `items[index]`. A call can give fewer chunks than were asked for, so `bind` picks those."""
    if items not in builder.chunked:
        return items[index]
    value, *args = builder.chunked[items]
    return _view("chunk", False, builder, value, *args, builder.constant(index), builder.constant(None))


def _shown_count(function: str, sections: Value) -> object:
    """The number of views that the argument after the tensor asks for, if the formula spells that out."""
    if sections.items:  # split takes the size of each piece, and tensor_split the places between them
        return len(sections.items) + (function == "tensor_split")
    takes_count = function in ("chunk", "tensor_split")
    return sections.type.value if takes_count and sections.type.is_constant else None


def _joined(function: str, builder: Builder, tensors: Value, dim: Value) -> Value:
    builder.check_shapes_are_own()
    if not tensors.items:
        raise Mistake(
            f"{function}() takes its tensors in a tuple or a list, as in {function}((a, b), dim=-1)"
        )
    parts = tensors.items
    if function == "cat" and parts in builder.chunked:
        value, *args = builder.chunked[parts]
        indices = (builder.constant(index) for index in range(len(parts)))
        parts = tuple(_view("chunk_in_cat", False, builder, value, *args, index, dim) for index in indices)
    return view_pushdown.joined(builder, function, parts, builder.on_host(dim, f"{function}()"))


def unbound(builder: Builder, value: Value, dim: int, count: int) -> tuple[Value, ...]:
    builder.unpacked = count
    return _several("unbind", builder, value, builder.constant(dim))


def stacked(builder: Builder, values: Sequence[Value], dim: int) -> Value:
    return _joined("stack", builder, builder.several(values), builder.constant(dim))


def _row(
    function: str, keeps_all: bool, *parameters: str, variadic: bool = False, **defaults: Any
) -> Intrinsic:
    apply = partial(_view, function, keeps_all)
    return Intrinsic(("input", *parameters, *defaults), apply, variadic, defaults)


_CAT = Intrinsic(("tensors", "dim"), partial(_joined, "cat"), defaults={"dim": 0}, takes_tensors=True)
FUNCTIONS = {
    "broadcast_to": _row("expand", False, "size"),
    "cat": _CAT,
    "chunk": Intrinsic(("input", "chunks", "dim"), partial(_several, "chunk"), defaults={"dim": 0}),
    "concat": _CAT,
    "concatenate": _CAT,
    "diagonal": _row("diagonal", False, offset=0, dim1=0, dim2=1),
    "flatten": _row("flatten", True, start_dim=0, end_dim=-1),
    "flip": _row("flip", True, "dims", variadic=True),
    "fliplr": _row("fliplr", True),
    "flipud": _row("flipud", True),
    "movedim": _row("movedim", True, "source", "destination"),
    "narrow": _row("narrow", False, "dim", "start", "length"),
    "permute": _row("permute", True, "dims", variadic=True),
    "repeat_interleave": _row("repeat_interleave", False, "repeats", dim=None),
    "reshape": _row("reshape", True, "shape", variadic=True),
    "select": _row("select", False, "dim", "index"),
    "split": Intrinsic(
        ("tensor", "split_size_or_sections", "dim"), partial(_several, "split"), defaults={"dim": 0}
    ),
    "squeeze": _row("squeeze", True, dim=None),
    "stack": Intrinsic(
        ("tensors", "dim"), partial(_joined, "stack"), defaults={"dim": 0}, takes_tensors=True
    ),
    "t": _row("reversed_dims", True),
    "tensor_split": Intrinsic(
        ("input", "indices_or_sections", "dim"), partial(_several, "tensor_split"), defaults={"dim": 0}
    ),
    "tile": _row("tile", False, "dims", variadic=True),
    "transpose": _row("transpose", True, "dim0", "dim1"),
    "unbind": Intrinsic(("input", "dim"), partial(_several, "unbind"), defaults={"dim": 0}),
    "unflatten": _row("unflatten", True, "dim", "sizes"),
    "unsqueeze": _row("unsqueeze", True, "dim"),
}
METHODS = {
    "expand": _row("expand", False, "size", variadic=True),
    "expand_as": Intrinsic(("self", "other"), partial(_like, "expand", False)),
    "repeat": _row("repeat", False, "repeats", variadic=True),
    "reshape_as": Intrinsic(("self", "other"), partial(_like, "reshape", True)),
    "view": Intrinsic(("self", "dtype"), _view_or_bits, variadic=True),
    "view_as": Intrinsic(("self", "other"), partial(_like, "reshape", True)),
}
VARIADIC = {name for name, row in (FUNCTIONS | METHODS).items() if row.variadic}  # these take `*sizes`
ATTRIBUTES: dict[str, Callable[[Builder, Value], Value]] = {
    "T": partial(_view, "reversed_dims", True),
    "mT": _swap_last,
}
