"""Loads and stores by index on the IR, with which `indexing.py` and `neighbours.py` write torch's functions.

To pick from a computed value is to compute on what is picked from its loads, as it is for a view. A store by
index makes a statistic, which has the shape of the tensor that is written to.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..ir import dtypes, projections
from ..ir.graph import Code, Node, unreduced
from ..ir.host_functions import SHAPED_LIKE, Function
from ..ir.primitives import WITH_GRADIENT_OF
from ..ir.program import Part
from . import view_pushdown
from .builder import Builder
from .values import Value

Table = Callable[[Node], Node]  # makes the host call that gives a table's view, from the table's number
_READS = (Code.LOAD, Code.REDUCE)


def table(builder: Builder, function: Function, *args: Node) -> Table:
    return lambda number: builder.host.call(function, *args, number)


def picked(
    builder: Builder, value: Value, table: Table, index: Sequence[Value], type: Node, is_checked: bool
) -> Value:
    """The elements of `value` at the index, as a value of `type`.

    `is_checked` says that an index outside the table stops the kernel. Otherwise its boundary decides.
    """
    builder.check_shapes_are_own()
    builder.views += 1
    if not _can_pick_from(view_pushdown.device_of(value), is_checked):
        value = view_pushdown.stored(builder, value)
    nodes = _nodes(builder, index)

    def taken(source: Value) -> Value:
        root, view = view_pushdown.device_of(source), _view(builder, table, nodes)
        device = view_pushdown.through(builder, root, view, index=nodes, is_checked=is_checked)
        return builder.converted(builder.tensor(device, value.type), type)

    if not _is_normalized(view_pushdown.device_of(value)):
        return taken(value)
    # The gradient is then scattered once, and not once for each of the value's loads and statistics.
    return with_gradient_of(builder, taken(view_pushdown.stored(builder, value)), taken(value))


def with_gradient_of(builder: Builder, slow: Value, quick: Value) -> Value:
    """`quick`, with the gradient of `slow`, which is the same value in a form that is slower to compute."""
    quick = builder.materialize(quick)
    return builder.applied(WITH_GRADIENT_OF, builder.converted(slow, quick.type), quick.device)


def summed(builder: Builder, like: Value, table: Table, index: Sequence[Value], terms: Value) -> Value:
    """Zeros in the shape of `like`, to which each of the terms is added where its index says."""
    return _scattered(builder, "sum", like, None, table, index, terms)


def replaced(builder: Builder, whole: Value, table: Table, index: Sequence[Value], terms: Value) -> Value:
    """`whole`, with each of the terms written where its index says."""
    boolean = builder.host.constant(dtypes.BOOL)
    ones, marks = (builder.types.with_dtype(boolean, [each.type]) for each in (terms, whole))
    true = builder.converted(builder.constant(True), ones)
    is_replaced = _scattered(
        builder, "stored", builder.tensor(view_pushdown.device_of(true), marks), None, table, index, true
    )
    return _scattered(builder, "stored", whole, is_replaced.device, table, index, terms)


def _scattered(
    builder: Builder,
    combine: str,
    whole: Value,
    is_replaced: Node | None,
    table: Table,
    index: Sequence[Value],
    terms: Value,
) -> Value:
    """The statistic starts as `whole` if there is `is_replaced`, which the gradient needs, or as zeros."""
    builder.check_shapes_are_own()
    builder.replaces_by_index |= combine == "stored"
    whole, terms = (builder.materialize(view_pushdown.without_cats(builder, each)) for each in (whole, terms))
    nodes, source = _nodes(builder, index), view_pushdown.device_of(terms)
    placed, view = (
        builder.graph.node(Code.PLACE, source, *nodes, compute=source.compute),
        _view(builder, table, nodes),
    )
    kept = [(view_pushdown.device_of(whole), Part(whole.type, slope=is_replaced))] if is_replaced else []
    return view_pushdown.assembled(
        builder, combine, whole.type, [*kept, (placed, Part(terms.type, cuts=(view,)))]
    )


def _nodes(builder: Builder, index: Sequence[Value]) -> tuple[Node, ...]:
    """A load stays as it is, so that the runtime can tell an index that is only a position."""
    return tuple(view_pushdown.device_of(view_pushdown.without_cats(builder, each)) for each in index)


def _view(builder: Builder, table: Table, index: tuple[Node, ...]) -> Node:
    """Each index gets tables of its own, so a gradient can tell from a table where its terms go."""
    return table(builder.host.constant(builder.indices.setdefault(index, len(builder.indices) + 1)))


def _reads(root: Node) -> list[Node]:
    steps = unreduced([root])
    return [each for each in (root, *(arg for node in steps for arg in node.args)) if each.code in _READS]


def _always_reads(root: Node) -> bool:
    """Whether the forward pass reads a tensor or a statistic for this value, under any options."""
    found = set(_reads(root))
    for node in unreduced([root]):
        args = node.args[1:] if node.code is Code.SELECT or node.value is WITH_GRADIENT_OF else node.args
        if found.issuperset(args) if node.code is Code.SELECT else not found.isdisjoint(args):
            found.add(node)
    return root in found


def _is_normalized(root: Node) -> bool:
    """Whether a value is computed from a tensor and from a reduction, as the result of a norm is."""
    are_reduced = (
        node.code is Code.REDUCE and node.value.statistic.value is not SHAPED_LIKE for node in _reads(root)
    )
    return set(are_reduced) == {True, False}


def _can_pick_from(root: Node, is_checked: bool) -> bool:
    """An element outside a pad has no index to be checked, and a projection is never in memory whole."""
    steps = unreduced([root])
    has_checks = not is_checked and any(node.code is Code.TAKE and node.value for node in steps)
    if is_checked and not _always_reads(root):
        return False  # only a read can check the index
    return not (has_checks or projections.loaded_by(steps) or any(node.code is Code.JOIN for node in steps))
