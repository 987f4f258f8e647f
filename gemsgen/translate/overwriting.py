"""Assignment to a slice of a local, as in `out[..., ::2] = a`.

The local becomes a cat: of each slice that has been written, and of the boxes that those leave of its first
value. How many boxes there can be follows from the keys. A call that needs fewer gets empty ones.
"""

from __future__ import annotations

from ..errors import Mistake
from ..ir.graph import Node
from ..ir.host_functions import box_function, view_function
from ..limits import MAX_PIECES
from . import indexing, intrinsics, view_pushdown, views
from .builder import Builder
from .values import Overwritten, Value


def with_part(builder: Builder, whole: Value, items: indexing.Key, new: Value) -> Value:
    """Returns `whole` after `whole[items] = new`."""
    host = builder.host
    if whole.device is None:
        raise Mistake("only a part of a tensor can be assigned to")
    if len(key := [each for each in items if isinstance(each, Node)]) < len(items):
        return indexing.assigned(builder, whole, items, new)
    if all(item.value is ... or not _boxes_left(builder, item) for item in key):
        return intrinsics.stored(builder, whole, new, any_cast=True)
    base, written = builder.overwritten.get(whole.device) or Overwritten(builder.materialize(whole), {})
    target = views.indexed(builder, base, key, keeps_all=False)
    written = {**written, tuple(key): intrinsics.stored(builder, target, new, any_cast=True)}
    count = sum(_boxes_left(builder, item) for each in written for item in each)
    if count + len(written) > MAX_PIECES:
        raise Mistake(f"these slices cut the tensor into over {MAX_PIECES} parts; use cat or where")
    layout = host.call(
        box_function("overwritten"), base.type, host.constant(count), *map(host.tuple_of, written)
    )
    builder.names.hints.setdefault(layout, "layout")
    cuts = (
        host.call(view_function("part"), layout, base.type, host.constant(len(written) + index))
        for index in range(count)
    )
    kept = [view_pushdown.viewed(builder, base, cut, keeps_all=False, has_dims=True) for cut in cuts]
    result = view_pushdown.join(builder, layout, [*written.values(), *kept], are_even=False)
    assert result.device is not None
    builder.overwritten[result.device] = Overwritten(base, written)
    return result


def indexed(builder: Builder, whole: Value, items: indexing.Key, keeps_all: bool) -> Value:
    """`whole[items]`. After assignments, that has to be one of their slices, or lie outside them all."""
    if len(key := [each for each in items if isinstance(each, Node)]) < len(items):
        return indexing.indexed(builder, whole, items)
    if whole.device not in builder.overwritten or keeps_all:
        return views.indexed(builder, whole, key, keeps_all)
    host, (base, written) = builder.host, builder.overwritten[whole.device]
    if tuple(key) in written:
        return written[tuple(key)]
    builder.check(host.call(box_function("check_apart"), base.type, *map(host.tuple_of, (key, *written))))
    return views.indexed(builder, base, key, keeps_all)


def _boxes_left(builder: Builder, item: Node) -> int:
    """How many boxes one item of a key can leave: one before it, one after, and one for each skipped step."""
    if item.value is ... or item is builder.host.none:
        return 0
    if item.value != view_function("Span"):
        return 1 if item.is_constant and item.value in (0, -1) else 2
    start, stop, step = item.args
    if not step.is_constant:
        raise Mistake("the step of a slice that is assigned to has to be a constant")
    skipped = max((step.value or 1) - 1, 0)
    has_start = not (start.is_constant and 0 <= (start.value or 0) <= skipped)
    return has_start + (stop is not builder.host.none) + skipped
