"""Views, cat and stack on the IR. No kernel sees them: they end as views of its operands and results.

A view of a computed value is the same computation on views of what it loads, and of the statistics that it
reads. A cat stays one node until a view, a reduction or the output needs its parts; then the steps after it
are repeated for each part. A cat that does not have the parts that a step needs is written to memory first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from ..errors import Mistake
from ..ir.graph import BOOLEAN, Code, Node
from ..ir.host_functions import view_function
from ..ir.program import Part, Reduction
from .builder import Builder
from .values import Override, Value


def viewed(builder: Builder, value: Value, view: Node, keeps_all: bool, has_dims: bool) -> Value:
    """Returns a view of a value. `view` is a host call of a function in `runtime/shapes/views.py`.

    `keeps_all` says that it only rearranges the elements, and `has_dims` that its result cannot be 0-dim.
    """
    value = value if keeps_all else without_cats(builder, value)
    device = device_of(value)
    builder.views += 1
    if _joins(device):
        layout, found = _split(builder, device, value.type)
        values = [builder.tensor(part, value.type) for part in found]
        layout = builder.host.call(view_function("reshaped"), layout, value.type, view)
        return join(builder, layout, values, has_even_pieces(device))
    type = builder.types.view(value.type, view, has_dims)
    if device.code is Code.LOAD and device.args[0] is value.type:
        return builder.load(type)
    return builder.tensor(through(builder, device, view), type)


def joined(builder: Builder, function: str, values: Sequence[Value], dim: Node) -> Value:
    """Returns the cat or the stack of `values`, as `function` says."""
    builder.views += 1
    for value in values:
        device_of(value)
    layout = builder.host.call(view_function(function), dim, *(value.type for value in values))
    shapes = [builder.types.shape_sources(value.type) for value in values]
    return join(builder, layout, values, function == "stack" or all(each == shapes[0] for each in shapes))


def parts(builder: Builder, device: Node, type: Node) -> Iterator[tuple[Node, Node, tuple[Node, ...]]]:
    """Splits a value at its cats.

    Yields each part, with the view of `type` that it fills, and the views that cut it from the whole.
    """
    if not _joins(device):
        yield device, type, ()
        return
    layout, found = _split(builder, device, type)
    for index, part in enumerate(found):
        view = builder.host.call(view_function("piece"), type, layout, builder.host.constant(index))
        builder.types.tensors.add(view)
        for piece, own, cuts in parts(builder, part, view):
            yield piece, own, (_part(builder, layout, type, index), *cuts)


def without_cats(builder: Builder, value: Value) -> Value:
    """The value in one piece, which takes a launch of its own if the value holds a cat."""
    return stored(builder, value) if is_joined(value) else value


def stored(builder: Builder, value: Value) -> Value:
    """The same value as a statistic. An earlier launch writes it to memory, so any view of it can be read."""
    whole = builder.materialize(value)
    pieces = [
        (part, Part(terms, cuts=cuts)) for part, terms, cuts in parts(builder, device_of(whole), whole.type)
    ]
    return builder.tensor(device_of(assembled(builder, "stored", whole.type, pieces)), whole.type)


def assembled(
    builder: Builder, combine: str, like: Node, pieces: Sequence[tuple[Node, Part]], **order: Node
) -> Value:
    """A statistic of the type `like`. Each of the pieces goes to the view that its part's cuts make of that.

    `order` has the fields of `Reduction` that a scan or a top-k needs.
    """
    builder.views += 1
    number = builder.statistics.setdefault(
        (combine, like, *pieces, *order.values()), len(builder.statistics) + 1
    )
    type = builder.types.statistic(like, None, number, is_reduced=False)
    own = tuple(part._replace(view=cut(builder, type, part.cuts)) for _, part in pieces)
    return builder.tensor(
        builder.reduce(
            Reduction(combine, type, own, None, None, **order), [node for node, _ in pieces], type
        ),
        type,
    )


def cut(builder: Builder, type: Node, views: Sequence[Node]) -> Node | None:
    """The view that `Part.view` has for these cuts of a statistic."""
    return reduce(builder.types.view, views, type) if views else None


def has_even_pieces(device: Node) -> bool:
    """Whether a value has the same number of pieces under all options, and those have one shape."""
    joins = _joins(device)
    is_joined: dict[Node, bool] = {}
    for node in _above_joins(device):
        inputs = [] if node.code is Code.JOIN else [is_joined[each] for each in _inputs(node)]
        is_joined[node] = node.code is Code.JOIN or (all(inputs) if node.code is Code.SELECT else any(inputs))
    are_plain = all(join.value and not any(map(_joins, join.args[1:])) for join in joins)
    return is_joined[device] and are_plain and len({len(join.args) for join in joins}) == 1


def is_joined(value: Value) -> bool:
    return value.device is not None and bool(_joins(value.device))


def device_of(value: Value) -> Node:
    if value.device is None:
        raise Mistake("this needs a tensor, and is given a Python value")
    return value.device


def join(builder: Builder, layout: Node, values: Sequence[Value], are_even: bool) -> Value:
    """The value whose parts are `values`. `layout` is a host call that gives a `Cat`."""
    type = builder.types.whole(layout, [value.type for value in values])
    converted = (builder.convert(value, type) for value in values)
    node = builder.graph.node(
        Code.JOIN, layout, *converted, value=are_even, compute=builder.types.compute(type)
    )
    builder.joins[node] = builder.tensor(node, type)
    return builder.joins[node]


def _part(builder: Builder, layout: Node, type: Node, index: int) -> Node:
    return builder.host.call(view_function("part"), layout, type, builder.host.constant(index))


def _split(builder: Builder, device: Node, type: Node) -> tuple[Node, list[Node]]:
    """Splits a value that holds a cat into the host node of its layout, and a node for each part."""
    host, absent = builder.host, builder.host.none

    layouts: dict[Node, Node] = {}
    following: set[Node] = set()  # the cats that meet another one, whose parts then count
    for node in _above_joins(device):
        if node.code is Code.JOIN:
            layouts[node] = node.args[0]
        elif node.code is Code.SELECT:
            layouts[node] = host.select(node.args[0], layouts[node.args[1]], layouts[node.args[2]])
        else:
            layouts[node] = absent
            for each in (each for each in _inputs(node) if layouts[each] not in (absent, layouts[node])):
                if layouts[node] is absent:
                    layouts[node] = layouts[each]
                else:
                    following.update(_joins(each))
                    layouts[node] = _leading(builder, layouts[node], layouts[each])
    count = max(len(join.args) - 1 for join in _joins(device))
    layout = layouts[device]
    builder.names.hints.setdefault(layout, "layout")

    def part_of(join: Node, index: int, view: Node) -> Node:
        own = join.args[min(1 + index, len(join.args) - 1)]
        if join not in following or join.args[0] is layout:
            return own
        lines_up = host.call(view_function("lines_up"), join.args[0], layout, type, bounds=BOOLEAN)
        from_memory = through(builder, device_of(stored(builder, builder.joins[join])), view)
        return host.select(lines_up, own, from_memory, join.compute)

    views = [_part(builder, layout, type, index) for index in range(count)]
    return layout, [
        through(builder, device, view, {join: part_of(join, index, view) for join in _joins(device)})
        for index, view in enumerate(views)
    ]


def _leading(builder: Builder, first: Node, second: Node) -> Node:
    """The first of two layouts, or the second in a call whose options leave out the first cat."""
    is_certain = first.code is Code.CALL and first.value != view_function("leading")
    return first if is_certain else builder.host.call(view_function("leading"), first, second)


def through(
    builder: Builder,
    root: Node,
    view: Node,
    parts: Mapping[Node, Node] = {},
    index: Sequence[Node] = (),
    is_checked: bool = False,
) -> Node:
    """Rebuilds the steps under `root` on a view of each load, and on the part that `parts` has for each cat.

    If the view is a table, each load picks from it by `index`. `is_checked` is as for a TAKE node.
    """
    new: dict[Node, Node] = {}
    reads: dict[Node, Node] = {}  # the new LOAD and REDUCE nodes, before anything is picked from them

    def taken(read: Node, own: Sequence[Node], checks: bool) -> Node:
        compute = read.compute or read.args[0]
        return builder.graph.node(Code.TAKE, read, *own, value=checks, compute=compute) if own else read

    for node in _above_joins(root):
        if node.code in (Code.LOAD, Code.REDUCE):
            reads[node] = builder.graph.with_args(
                node, [builder.types.view(node.args[0], view), *node.args[1:]]
            )
            new[node] = taken(reads[node], index, is_checked)
        elif node.code is Code.TAKE:
            own = [*map(new.__getitem__, node.args[1:]), *index]
            new[node] = taken(reads[node.args[0]], own, node.value or is_checked)
        elif node.code is Code.JOIN:
            new[node] = parts[node]
        else:
            value = _rebound(node.value, new.__getitem__) if isinstance(node.value, Override) else node.value
            args = (new.get(arg, arg) for arg in node.args)
            new[node] = builder.graph.node(
                node.code, *args, value=value, bounds=node.bounds, compute=node.compute
            )
    builder.halves.follow(new)
    builder.names.follow_view(new, view)
    return new[root]


def _rebound(override: Override, new: Callable[[Node], Node]) -> Override:
    scope = {name: replace(v, device=v.device and new(v.device)) for name, v in override.scope.items()}
    return Override(override.spec, scope, override.reducing and override.reducing._replace(is_viewed=True))


def _inputs(node: Node) -> list[Node]:
    """Returns a node's device args, and also any values that only an op's `grad` formulas read.

    A statistic has none, since a view of it is not a view of its terms.
    """
    if node.code is Code.REDUCE:
        return []
    scope = node.value.scope.values() if isinstance(node.value, Override) else ()
    return [*(arg for arg in node.args if arg.on_device), *(v.device for v in scope if v.device)]


def _above_joins(root: Node) -> list[Node]:
    """Returns the device nodes under `root`, each after its inputs, without going into the parts of a cat."""
    seen, pending = set(), [root]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += () if node.code is Code.JOIN else _inputs(node)
    return sorted(seen, key=lambda node: node.number)


def _joins(root: Node) -> list[Node]:
    return [node for node in _above_joins(root) if node.code is Code.JOIN]
