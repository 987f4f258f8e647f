"""Assignment to a slice of a local, as in `out[..., ::2] = a`.

The local becomes a cat: of each slice that has been written, and of the boxes that those leave of its first
value. How many boxes there can be follows from the keys. A call that needs fewer gets empty ones. A call in
which two of the slices overlap writes the local to memory after each assignment.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..errors import Mistake
from ..ir.graph import BOOLEAN, INTEGER, Node
from ..ir.host_functions import box_function, view_function
from ..limits import MAX_PIECES
from . import indexing, intrinsics, view_pushdown, views
from .builder import Builder
from .values import Overwritten, Value

# After this many slices that may overlap, the local goes through memory in every call. Each such slice can
# double the code, as the value that is assigned next may read the local in either form.
MOST_UNCERTAIN = 4

Written = Mapping[tuple[Node, ...], Value]  # the slices that have been assigned, by their keys


def with_part(builder: Builder, whole: Value, items: indexing.Key, new: Value) -> Value:
    """Returns `whole` after `whole[items] = new`."""
    if whole.device is None:
        raise Mistake("only a part of a tensor can be assigned to")
    if len(key := [each for each in items if isinstance(each, Node)]) < len(items):
        return indexing.assigned(builder, whole, items, new)
    if all(item.value is ... or not _boxes_left(builder, item) for item in key):
        return intrinsics.stored(builder, whole, new, any_cast=True)
    earlier = builder.overwritten.get(whole.device)
    if earlier and earlier.are_apart is not builder.host.true and len(earlier.written) >= MOST_UNCERTAIN:
        whole, earlier = view_pushdown.stored(builder, earlier.in_turn), None
    if earlier:
        base, written = earlier.base, _with_slice(builder, earlier.base, earlier.written, key, new)
        before = view_pushdown.stored(builder, earlier.in_turn)
        in_turn = _joined(builder, before, _with_slice(builder, before, {}, key, new))
        are_apart = _are_apart(builder, earlier, key, _count(builder, written))
        result = builder.choose(are_apart, lambda: _joined(builder, base, written), lambda: in_turn)
    else:
        base, are_apart = builder.materialize(whole), builder.host.true
        written = _with_slice(builder, base, {}, key, new)
        result = in_turn = _joined(builder, base, written)
    builder.overwritten[result.device] = Overwritten(base, written, are_apart, in_turn)
    return result


def indexed(builder: Builder, whole: Value, items: indexing.Key, keeps_all: bool) -> Value:
    """`whole[items]`. A slice that has been assigned to, or that lies outside all those, needs no memory."""
    if len(key := [each for each in items if isinstance(each, Node)]) < len(items):
        return indexing.indexed(builder, whole, items)
    if keeps_all or not (earlier := builder.overwritten.get(whole.device)):
        return views.indexed(builder, whole, key, keeps_all)
    return builder.choose(
        builder.host.and_(earlier.are_apart, _are_apart(builder, earlier, key, MAX_PIECES)),
        lambda: earlier.written.get(tuple(key)) or views.indexed(builder, earlier.base, key, keeps_all),
        lambda: views.indexed(builder, earlier.in_turn, key, keeps_all),
    )


def _with_slice(builder: Builder, base: Value, written: Written, key: list[Node], new: Value) -> Written:
    target = views.indexed(builder, base, key, keeps_all=False)
    return {**written, tuple(key): intrinsics.stored(builder, target, new, any_cast=True)}


def _joined(builder: Builder, base: Value, written: Written) -> Value:
    host, count = builder.host, _count(builder, written)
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
    return view_pushdown.join(builder, layout, [*written.values(), *kept], are_even=False)


def _are_apart(builder: Builder, earlier: Overwritten, key: list[Node], count: int) -> Node:
    """The condition that no two slices overlap, with this one, and that they leave at most `count` boxes."""
    host, keys = builder.host, [*earlier.written, tuple(key)]
    if keys[-1] in earlier.written:
        return earlier.are_apart
    if earlier.are_apart is host.true and all(_never_overlap(builder, key, each) for each in keys[:-1]):
        return host.true
    arguments = earlier.base.type, host.constant(count), *map(host.tuple_of, keys)
    are_apart = host.call(box_function("are_apart"), *arguments, bounds=BOOLEAN)
    builder.names.hints.setdefault(are_apart, "are_apart")
    return are_apart


def _never_overlap(builder: Builder, first: Sequence[Node], second: Sequence[Node]) -> bool:
    """Knows the usual pairs: `0` and `1`, `:n` and `n:`, and `0::2` and `1::2`."""
    different = [pair for pair in zip(first, second, strict=False) if pair[0] is not pair[1]]
    if len(first) != len(second) or len(different) != 1:
        return False
    (a, b), none = different[0], builder.host.none
    if not a.value == b.value == view_function("Span"):
        return all(each.is_constant and type(each.value) is int for each in (a, b)) and (
            (a.value < 0) == (b.value < 0)
        )
    (a_start, a_stop, step), (b_start, b_stop, b_step) = a.args, b.args
    if step is not b_step:
        return False
    if step is none:
        ends = (a_stop, b_start), (b_stop, a_start)
        return any(stop is start is not none and stop.bounds == INTEGER for stop, start in ends)
    starts = {each.value or 0 for each in (a_start, b_start) if each.is_constant}
    is_regular = step.is_constant and a_stop is b_stop is none and len(starts) == 2
    return is_regular and all(start in range(step.value) for start in starts)


def _count(builder: Builder, keys: Iterable[Sequence[Node]]) -> int:
    return sum(_boxes_left(builder, item) for key in keys for item in key)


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
