"""`gather`, `one_hot` and `arange`.

A gather of a few elements from each row compares each index with the positions along the row, for its
gradient and wherever the formula reduces that row anyway. Any other gather loads by index.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

from ..errors import Mistake
from ..ir import dtypes, host_functions as functions, projections
from ..ir.dtypes import Kind
from ..ir.graph import INTEGER, Code, Mark, Node, argument_of, dependents, device_nodes, reachable, unreduced
from ..ir.host_functions import reduction_function, view_function
from ..ir.primitives import INTEGERS, PRIMITIVES, Primitive, Spelling, Steady, Typing
from . import indexing, intrinsics, neighbours, picking, reductions, view_pushdown
from .builder import Builder
from .intrinsics import row
from .values import Value

_INDICES = ("int32", "int64")
_FEW = 8  # indices for each row
_MAY_IGNORE = PRIMITIVES["where"], PRIMITIVES["pow"]  # their results need not depend on each operand
# These are no rows of `PRIMITIVES`, because a formula cannot call them.
CANDIDATES = Primitive(
    "candidates",
    ("input", *INTEGERS),
    Typing.COMMON,
    Spelling("gathering", "candidates"),
    ("_scatter(grad, position, index)",),
    promotes=False,
    steady=Steady.ALWAYS,
)
_SCATTER = Primitive(
    "scatter",
    ("input", *INTEGERS[:2]),
    Typing.COMMON,
    Spelling("gathering", "scatter"),
    ("",),
    promotes=False,
)


@dataclass(frozen=True)
class LosesNan:
    """The key in `Builder.facts` for a later step that would hide a gathered NaN."""

    unless_float: str | None = None  # a parameter; if that is a float, the step is a cast that keeps the NaN


def _arange(builder: Builder, start: Value, end: Value, step: Value, dtype: Value, device: Value) -> Value:
    host = builder.host
    intrinsics.check_device(builder, device)
    if start.is_none is host.true or end.is_none is host.true:
        start, end = builder.constant(0), start if end.is_none is host.true else end
    if end.is_none is host.true:
        raise Mistake("arange() is missing its argument end")
    ends = [builder.on_host(each, "arange()") for each in (start, end, step)]
    source = builder.types.positions(host.call(functions.ARANGE, *ends, bounds=INTEGER))
    value = builder.cast(builder.load(source), host.constant(dtypes.BY_NAME["int64"]))
    if ends[1].bounds[1] >= Kind.FLOATING:  # a float for the end makes the result a float too
        value = builder.step("add", value, builder.operator_on_host("mul", end, 0))
    value = value if ends[2] is host.constant(1) else builder.step("mul", value, step)
    value = value if ends[0] is host.constant(0) else builder.step("add", value, start)
    return intrinsics.typed(builder, value, dtype)


def _one_hot(builder: Builder, index: Value, classes: Value) -> Value:
    host, count = builder.host, builder.on_host(classes, "one_hot()")
    if count is host.constant(-1):
        raise Mistake("one_hot() needs num_classes, as finding the largest index would wait for the GPU")
    builder.accept(_INDICES, "one_hot", [index.type])
    builder.require(
        builder.operator_on_host("gt", classes, 0).type, "RuntimeError", "num_classes must be positive"
    )
    checked = _checked(builder, index, classes)
    view = host.call(view_function("unsqueeze"), checked.type, host.constant(-1))
    none = builder.constant(None)
    positions = _arange(builder, classes, none, builder.constant(1), none, none)
    hit = builder.step("eq", view_pushdown.viewed(builder, checked, view, True, True), positions)
    return builder.cast(hit, host.constant(dtypes.BY_NAME["int64"]))


def _gather(builder: Builder, value: Value, dim: Value, index: Value, always_loads: bool = False) -> Value:
    """An index that is out of range gives NaN. Other dtypes have no NaN, so there it stops the kernel."""
    builder.check_shapes_are_own()
    builder.accept(_INDICES, "the index of gather", [index.type])
    value, index = (view_pushdown.without_cats(builder, each) for each in (value, index))
    value, size = builder.materialize(value), reductions.term_count(builder, value, dim)

    def of_floats() -> Value:
        own = index if always_loads else _index_of_floats(builder, index, size)
        gather = _Gather(builder, value, dim, own, size, always_loads=always_loads)
        is_few = builder.operator_on_host("le", reductions.term_count(builder, index, dim), _FEW).type
        builder.names.hints.setdefault(is_few, "picks_few")
        if gather.is_projected:
            return gather.result()
        return builder.choose(is_few, gather.result, partial(gather.loaded, value))

    def of_others() -> Value:
        return picking.picked(
            builder, value, *indexing.by_rows(builder, value, dim, index, "checked"), is_checked=True
        )

    if builder.types.lowest(value.type) >= Kind.FLOATING:
        return of_floats()
    return builder.choose(intrinsics.ask("is_floating_point", builder, value).type, of_floats, of_others)


def _pick(builder: Builder, value: Value, dim: Value, index: Value, like: Value) -> Value:
    """A gather of one float from each row of `like`, to which `value` broadcasts. It needs no views."""
    builder.check_shapes_are_own()
    builder.accept(("floating",), "pick", [value.type])
    builder.accept(_INDICES, "the index of pick", [index.type])
    index = view_pushdown.without_cats(builder, index)
    dims, size = builder.on_host(dim, "dim"), reductions.term_count(builder, like, dim)
    builder.check(
        builder.host.call(reduction_function("check_picked"), value.type, dims, index.type, like.type)
    )
    index = _index_of_floats(builder, index, size)
    return _Gather(builder, builder.materialize(value), dim, index, size, like).result()


def _index_of_floats(builder: Builder, index: Value, size: Value) -> Value:
    if LosesNan() in builder.facts:
        return _checked(builder, index, size)
    builder.may_gather_nan = True
    targets = (value for name, value in builder.required_tensors.items() if LosesNan(name) in builder.facts)
    keeps_nan = builder.host.all_of(
        intrinsics.ask("is_floating_point", builder, each).type for each in targets
    )
    return builder.choose(keeps_nan, lambda: index, partial(_checked, builder, index, size))


@dataclass
class _Gather:
    """Gathers as early in the formula as it can.

    Take `(x - peak - log(total)).gather(dim, index)`, with statistics over the same `dim`. Gathering from `x`
    alone gives the same result, and the pass that finds the statistics can do that on its way.
    """

    builder: Builder
    value: Value
    dim: Value
    index: Value
    size: Value  # of the dimension
    like: Value | None = None  # if there is one index for each row of a tensor: that tensor
    always_loads: bool = False

    def __post_init__(self) -> None:
        self.dims = self.builder.on_host(self.dim, "dim")
        self.is_projected = bool(projections.loaded_by(device_nodes(filter(None, [self.value.device]))))

    def loaded(self, value: Value) -> Value:
        """Gathers from the value, or from one of its steps, by loading at the index."""
        builder = self.builder
        table, indices, type = indexing.by_rows(
            builder, self.like or self.value, self.dim, self.index, "constant"
        )
        type = builder.types.with_dtype(builder.types.dtype_of(value.type), [type])
        picked = picking.picked(builder, value, table, indices, type, is_checked=False)
        return builder.converted(self._or_nan(picked), type)

    def _or_nan(self, picked: Value) -> Value:
        is_inside = neighbours.is_inside(self.builder, self.index, self.size)
        return self.builder.step("where", is_inside, picked, math.nan)

    def result(self) -> Value:
        """Gathers by comparing. Only the gradient does, unless the formula reduces the same rows."""
        builder, root = self.builder, self.value.device
        assert root is not None
        movable = reachable([root], _commutes)
        leaves = {arg for node in movable for arg in node.args if arg.on_device and arg not in movable}
        after = dependents(filter(self._is_same_along_rows, leaves), movable)
        new: dict[Node, Node] = {}
        # If the formula sums over the rows of `pick` anyway, the element is found in that pass.
        sums = (each.value for each in builder.names.statistics.values() if "sum" in each.value.combine)
        has_pass = self.like and any(each.dims is self.dims for each in sums)
        loads = not self.is_projected and (self.always_loads or not (after or has_pass))

        def gathered(node: Node) -> Node:
            if not node.on_device or node.code is Code.SCALAR:
                return node
            if node not in new:
                if node not in after:
                    new[node] = self._picked(node, loads)
                elif node.code is Code.REDUCE:
                    new[node] = (
                        node
                        if self.like
                        else view_pushdown.through(builder, node, self._view("gathered_rows"))
                    )
                else:
                    new[node] = builder.graph.with_args(node, list(map(gathered, node.args)))
            return new[node]

        device = gathered(root) if root.code is not Code.SCALAR else root
        picked = new.keys() - after
        if not picked:  # then nothing has checked the index
            device = self._picked(root, loads)
        type = builder.types.with_dtype(builder.types.dtype_of(self.value.type), [self.index.type])
        type = builder.types.formatted(type, builder.host.constant("torch.contiguous_format"))
        result = builder.converted(builder.tensor(device, self.value.type), type)
        # A step that has been moved after the gather must not drop the gather's NaN.
        moved = (node for node in after & new.keys() if node.value in _MAY_IGNORE)
        if picked.isdisjoint(unreduced(moved)):
            return result
        return builder.converted(self._or_nan(result), type)

    def _is_same_along_rows(self, node: Node) -> bool:
        if node.code is not Code.REDUCE or node.args[0] is not node.value.statistic:
            return False
        sources = self.builder.shapes.sources
        return node.value.dims is self.dims and sources(node.value.parts[0].terms) == sources(self.value.type)

    def _picked(self, node: Node, loads: bool) -> Node:
        builder, types = self.builder, self.builder.types
        assert node.compute is not None
        is_own = types.have_one_dtype(node.compute, self.value.type)
        dtype = node.compute if node.compute.is_constant else types.dtype_of(node.compute)
        whole = builder.tensor(
            node, self.value.type if is_own else types.with_dtype(dtype, [self.value.type])
        )
        compared = self._compared(whole)
        return builder.convert(
            picking.with_gradient_of(builder, compared, self.loaded(whole)) if loads else compared,
            node.compute,
        )

    def _compared(self, whole: Value) -> Value:
        """Gathers as the maximum of a row in which all other elements are as low as can be."""
        builder, host = self.builder, self.builder.host
        if self.like:
            return self._from_rows(whole, self.index, self.dims, self.like)
        source = view_pushdown.viewed(builder, whole, self._view("gather_source"), False, False)
        spread = host.call(reduction_function("gather_index"), self.index.type, self.dims)
        index = view_pushdown.viewed(builder, self.index, spread, True, False)
        along = host.call(reduction_function("gather_dim"), self.index.type, self.dims, bounds=INTEGER)
        picked = self._from_rows(source, index, along, source)
        shape = host.call(functions.SHAPE, self.index.type, bounds=INTEGER)
        view = host.call(view_function("reshape"), picked.type, shape)
        return view_pushdown.viewed(builder, picked, view, True, False)

    def _from_rows(self, source: Value, index: Value, along: Node, like: Value) -> Value:
        """Picks an element from each row of `source`, which lies along that dimension of `like`."""
        builder, types = self.builder, self.builder.types
        positions = reductions.positions(builder, like, builder.scalar(along))
        shaped_by = [like.type] if self.like else [source.type, index.type]
        type = types.with_dtype(types.dtype_of(source.type), shaped_by)
        integers = (
            builder.materialize(positions).device,
            _as_int64(builder, index),
            _as_int64(builder, self.size),
        )
        terms = builder.applied(CANDIDATES, builder.converted(source, type), *integers)
        picked = reductions.reduced(builder, terms, "amax", along)
        stems = (
            argument_of(node.args[0])
            for node in device_nodes(filter(None, [source.device]))
            if node.code is Code.LOAD
        )
        stem = next((each for each in stems if each.isidentifier()), "").lstrip("_")
        named = {terms.device: "{}_candidates", type: "{}_candidates", picked.device: "picked_{}"}
        builder.names.hints.update(
            {node: name.format(stem).strip("_") for node, name in named.items() if node}
        )
        return picked

    def _view(self, function: str) -> Node:
        return self.builder.host.call(
            reduction_function(function), self.value.type, self.dims, self.index.type
        )


def _as_int64(builder: Builder, value: Value) -> Node:
    int64 = builder.host.constant(dtypes.BY_NAME["int64"])
    return builder.convert(value, builder.types.with_dtype(int64, [value.type]))


def _scatter(builder: Builder, grad: Value, position: Value, index: Value) -> Value:
    return builder.applied(_SCATTER, grad, position.device, index.device)


def _commutes(node: Node) -> bool:
    """Whether a step can as well be done after a gather."""
    return node.code in (Code.PRIMITIVE, Code.CONVERT, Code.CAST, Code.ROUND) or isinstance(node.value, Mark)


def _checked(builder: Builder, index: Value, size: Value) -> Value:
    """The same index, but the kernel stops if it is out of range, as torch's do."""
    index = view_pushdown.without_cats(builder, index)
    marked = builder.step("where", neighbours.is_inside(builder, index, size), index, -1)
    return reductions.reduced(builder, marked, "checked", None)


# Only gemsgen's own formulas can call these.
PRIVATE = {
    "_loaded": row(partial(_gather, always_loads=True), "input", "dim", "index"),
    "_scatter": row(_scatter, "grad", "position", "index"),
    "_with_gradient_of": row(picking.with_gradient_of, "slow", "quick"),
}
FUNCTIONS = {
    "arange": row(_arange, start=None, end=None, step=1, dtype=None, device=None),
    "gather": row(_gather, "input", "dim", "index"),
    "pick": row(_pick, "input", "dim", "index", "like"),
    "one_hot": row(_one_hot, "tensor", num_classes=-1),
}
