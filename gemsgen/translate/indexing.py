"""Indexing by tensors, as a formula can spell it: `x[index]`, `F.embedding`, `index_add` and their kin."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ..errors import Mistake
from ..ir.dtypes import Kind
from ..ir.graph import Code, Mark, Node
from ..ir.host_functions import index_function
from . import intrinsics, picking, view_pushdown, views
from .builder import COMPUTE_FIRST, Builder
from .intrinsics import Intrinsic, row
from .values import Value

Key = Sequence[Node | Value]  # a tensor is a `Value`, and any other item a host node


class _Place(NamedTuple):
    """The elements of a tensor that some indices pick."""

    table: picking.Table
    indices: list[Value]  # which broadcast against the table
    type: Node


def indexed(builder: Builder, value: Value, key: Key) -> Value:
    """`value[key]`."""
    return _taken(builder, value, _by_key(builder, value, key))


def assigned(builder: Builder, whole: Value, key: Key, new: Value) -> Value:
    """`whole` after `whole[key] = new`."""
    return _put(builder, whole, _by_key(builder, whole, key), new, adds=False, broadcasts=True)


def _by_key(builder: Builder, value: Value, key: Key, boundary: str = "wrapped") -> _Place:
    items = builder.host.tuple_of([each.type if isinstance(each, Value) else each for each in key])
    return _place(builder, value, items, [each for each in key if isinstance(each, Value)], boundary)


def _along(builder: Builder, value: Value, dim: Value, index: Value, boundary: str = "checked") -> _Place:
    key = builder.host.call(index_function("along"), value.type, builder.on_host(dim, "dim"), index.type)
    return _place(builder, value, key, [_flat(builder, index)], boundary)


def _place(builder: Builder, value: Value, key: Node, indices: Sequence[Value], boundary: str) -> _Place:
    host = builder.host
    view_pushdown.device_of(value)
    builder.names.hints.setdefault(key, "key")
    viewed = []
    for position, each in enumerate(indices):
        _check_index(builder, each)
        view = host.call(index_function("index"), value.type, key, host.constant(position))
        viewed.append(
            view_pushdown.viewed(builder, view_pushdown.without_cats(builder, each), view, True, False)
        )
    type = builder.types.rearranged(
        host.call(index_function("indexed"), value.type, key, bounds=value.type.bounds)
    )
    builder.names.hints.setdefault(type, "picked")
    return _Place(
        picking.table(builder, index_function("table"), value.type, key, host.constant(boundary)),
        viewed,
        type,
    )


def by_rows(
    builder: Builder, value: Value, dim: Value, index: Value, boundary: str, function: str = "rows"
) -> _Place:
    """The elements that `gather` picks, or that `scatter` writes."""
    _check_index(builder, index)
    arguments = value.type, builder.on_host(dim, "dim"), index.type, builder.host.constant(boundary)
    table = picking.table(builder, index_function(function), *arguments)
    whole = builder.types.view(value.type, table(builder.host.constant(0)))
    type = builder.types.with_dtype(builder.types.dtype_of(value.type), [whole, index.type])
    return _Place(
        table, [index], builder.types.formatted(type, builder.host.constant("torch.contiguous_format"))
    )


def _check_index(builder: Builder, index: Value) -> None:
    if index.device is None:
        raise Mistake("this index has to be a tensor")
    if index.type.bounds[1] is Kind.BOOL:
        raise Mistake("only the GPU could tell how many elements a mask picks; use where or masked_fill")
    builder.check(builder.host.call(index_function("check_index"), index.type))


def _taken(builder: Builder, value: Value, place: _Place) -> Value:
    return picking.picked(builder, value, *place, is_checked=True)


def _put(builder: Builder, whole: Value, place: _Place, source: Value, adds: bool, broadcasts: bool) -> Value:
    """`whole`, with `source` added to those elements or else written over them."""
    host, types = builder.host, builder.types
    builder.check(
        host.call(index_function("check_source"), source.type, place.type, host.constant(broadcasts))
    )
    is_alike = source.device is not None and not broadcasts
    held = source if is_alike else builder.cast(source, types.dtype_of(place.type), like=place.type)
    terms = builder.converted(view_pushdown.without_cats(builder, held), place.type)
    own = builder.materialize(whole)
    if not adds:
        result = picking.replaced(builder, own, place.table, place.indices, terms)
    else:
        total = picking.summed(builder, own, place.table, place.indices, terms)
        result = total if _is_zero(view_pushdown.device_of(own)) else builder.step("add", own, total)
    return builder.converted(result, own.type)


def _is_zero(node: Node) -> bool:
    while node.code in (Code.CAST, Code.CONVERT):
        node = node.args[0]
    return node.is_literal and node.args[0].value == 0


def _index_select(builder: Builder, value: Value, dim: Value, index: Value) -> Value:
    return intrinsics.contiguous(builder, _taken(builder, value, _along(builder, value, dim, index)))


def _embedding(
    builder: Builder, ids: Value, weight: Value, padding: Value, norm: Value, _: Value, *flags: Value
) -> Value:
    host = builder.host
    is_plain = host.all_of(
        [norm.is_none, *(host.not_(builder.on_host(each, "embedding()")) for each in flags)]
    )
    message = f"an embedding in a formula cannot have max_norm, scale_grad_by_freq or sparse; {COMPUTE_FIRST}"
    if is_plain is host.false:
        raise builder.refusal(message)
    builder.require(is_plain, "NotImplementedError", message)
    is_matrix = host.equals(intrinsics.attribute(builder, weight, "ndim").type, 2)
    builder.require(is_matrix, "RuntimeError", "the weight of an embedding must have 2 dimensions")
    place = _by_key(builder, weight, [ids], "checked")
    rows = _taken(builder, weight, place)

    def with_padding() -> Value:
        row = host.call(
            index_function("padding_row"),
            weight.type,
            builder.on_host(padding, "padding_idx"),
            bounds=padding.type.bounds,
        )
        is_padding = builder.step("eq", place.indices[0], builder.scalar(row))
        return builder.step("where", is_padding, builder.marked(rows, Mark.DETACH), rows)

    return intrinsics.contiguous(builder, builder.choose(padding.is_none, lambda: rows, with_padding))


def _take(builder: Builder, value: Value, index: Value) -> Value:
    return intrinsics.contiguous(builder, indexed(builder, _flat(builder, value), [index]))


def _take_along_dim(builder: Builder, value: Value, index: Value, dim: Value) -> Value:
    return builder.choose(
        dim.is_none,
        lambda: _take(builder, value, _flat(builder, index)),
        lambda: _taken(builder, value, by_rows(builder, value, dim, index, "wrapped", "broadcast_rows")),
    )


def _flat(builder: Builder, value: Value) -> Value:
    return views.called(builder, "flatten", value, builder.constant(0), builder.constant(-1))


def _index_add(
    builder: Builder, whole: Value, dim: Value, index: Value, source: Value, alpha: Value
) -> Value:
    if alpha.type is not builder.host.constant(1):
        source = builder.step("mul", source, builder.cast(alpha, builder.types.dtype_of(source.type)))
    return _put_along(builder, whole, dim, index, source, adds=True)


def _put_along(
    builder: Builder, whole: Value, dim: Value, index: Value, source: Value, adds: bool = False
) -> Value:
    view_pushdown.device_of(source)
    return intrinsics.contiguous(
        builder, _put(builder, whole, _along(builder, whole, dim, index), source, adds, False)
    )


def _index_fill(builder: Builder, whole: Value, dim: Value, index: Value, value: Value) -> Value:
    place = _along(builder, whole, dim, index, "wrapped")
    if value.device is None:
        return _put(builder, whole, place, value, adds=False, broadcasts=True)
    # A tensor gets the gradient of an element once, however often the index names that element.
    is_scalar = builder.host.equals(intrinsics.attribute(builder, value, "ndim").type, 0)
    builder.require(is_scalar, "RuntimeError", "the value of index_fill must be a number or a 0-dim tensor")
    type = builder.materialize(whole).type
    zeros = builder.converted(builder.constant(0), type)
    marks = _put(builder, zeros, place, builder.constant(1), adds=False, broadcasts=True)
    held = builder.cast(value, builder.types.dtype_of(type), like=type)
    return builder.converted(builder.step("where", builder.step("ne", marks, 0), held, whole), type)


def _index_put(builder: Builder, whole: Value, indices: Value, values: Value, accumulate: Value) -> Value:
    if not indices.items:
        raise Mistake("index_put() takes its indices in a tuple, as in x.index_put((i, j), values)")
    put = partial(_put, builder, whole, _by_key(builder, whole, indices.items), values, broadcasts=True)
    return builder.choose(
        builder.on_host(accumulate, "accumulate"), partial(put, adds=True), partial(put, adds=False)
    )


def _scatter(
    adds: bool, builder: Builder, whole: Value, dim: Value, index: Value, source: Value, *number: Value
) -> Value:
    source = number[0] if number and source.is_none is builder.host.true else source
    place = by_rows(builder, whole, dim, index, "checked")

    def of_number() -> Value:
        value = builder.scalar(builder.on_host(source, "scatter()"))
        return _put(builder, whole, place, value, adds, broadcasts=False)

    def of_tensor() -> Value:
        tensor = builder.as_tensor(source)
        view = builder.host.call(index_function("scattered"), tensor.type, index.type)
        part = view_pushdown.viewed(builder, tensor, view, False, False)
        return _put(builder, whole, place, part, adds, broadcasts=False)

    return intrinsics.contiguous(builder, builder.choose(source.is_scalar, of_number, of_tensor))


FUNCTIONS = {
    "embedding": row(
        _embedding,
        "input",
        "weight",
        padding_idx=None,
        max_norm=None,
        norm_type=2.0,
        scale_grad_by_freq=False,
        sparse=False,
    ),
    "index_add": row(_index_add, "input", "dim", "index", "source", alpha=1),
    "index_copy": row(_put_along, "input", "dim", "index", "source"),
    "index_fill": row(_index_fill, "input", "dim", "index", "value"),
    "index_put": Intrinsic(
        ("input", "indices", "values", "accumulate"),
        _index_put,
        defaults={"accumulate": False},
        takes_tensors=True,
    ),
    "index_select": row(_index_select, "input", "dim", "index"),
    "scatter": row(partial(_scatter, False), "input", "dim", "index", src=None, value=None),
    "scatter_add": row(partial(_scatter, True), "input", "dim", "index", "src"),
    "take": row(_take, "input", "index"),
    "take_along_dim": row(_take_along_dim, "input", "indices", dim=None),
}
