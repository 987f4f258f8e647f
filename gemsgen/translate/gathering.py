"""`gather`, `one_hot` and `arange`. They compare or count positions, so no index becomes an address."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..errors import Mistake
from ..ir import dtypes, host_functions as functions
from ..ir.dtypes import Kind
from ..ir.graph import INTEGER, Code, Mark, Node, reachable
from ..ir.host_functions import reduction_function, view_function
from . import intrinsics, reductions, view_pushdown
from .builder import Builder
from .intrinsics import row
from .values import Value

_INDICES = ("int32", "int64")
_FILLERS = (-math.inf, math.nan)  # for the other elements of a row, if its index is in range and if it is not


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


def _gather(builder: Builder, value: Value, dim: Value, index: Value) -> Value:
    """An index that is out of range gives NaN. Other dtypes have no NaN, so there it stops the kernel."""
    builder.check_shapes_are_own()
    if view_pushdown.is_joined(value) or view_pushdown.is_joined(index):
        raise Mistake("gather() cannot take the result of cat or stack; make that outside the op")
    builder.accept(_INDICES, "the index of gather", [index.type])
    value, size = builder.materialize(value), reductions.term_count(builder, value, dim)
    dims = builder.on_host(dim, "dim")

    def of_floats() -> Value:
        return _Gather(builder, value, dims, index, size).result()

    def of_others() -> Value:
        return _Gather(builder, value, dims, _checked(builder, index, size), None).result()

    if builder.types.lowest(value.type) >= Kind.FLOATING:
        return of_floats()
    return builder.choose(intrinsics.ask("is_floating_point", builder, value).type, of_floats, of_others)


@dataclass
class _Gather:
    """Gathers as early in the formula as it can.

    Take `(x - peak - log(total)).gather(dim, index)`, with statistics over the same `dim`. Gathering from `x`
    alone gives the same result, and the pass that finds the statistics can do that on its way.
    """

    builder: Builder
    value: Value
    dims: Node
    index: Value
    size: Value | None  # of the dimension, if an index may be out of range

    def result(self) -> Value:
        builder, root = self.builder, self.value.device
        assert root is not None
        movable = reachable([root], _commutes)
        leaves = {arg for node in movable for arg in node.args if arg.on_device and arg not in movable}
        after = {node for node in leaves if self._is_same_along_rows(node)}
        for node in movable if self.size else ():
            after.update([node] if not after.isdisjoint(node.args) else ())
        new: dict[Node, Node] = {}

        def gathered(node: Node) -> Node:
            if not node.on_device or node.code is Code.SCALAR:
                return node
            if node not in new:
                if node not in after:
                    new[node] = self._picked(node)
                elif node.code is Code.REDUCE:
                    new[node] = view_pushdown.through(builder, node, self._view("gathered_rows"))
                else:
                    new[node] = builder.graph.with_args(node, list(map(gathered, node.args)))
            return new[node]

        device = gathered(root) if root.code is not Code.SCALAR else root
        if after.issuperset(new):  # nothing has been picked, so nothing has checked the index
            device = self._picked(root)
        type = builder.types.with_dtype(builder.types.dtype_of(self.value.type), [self.index.type])
        type = builder.types.formatted(type, builder.host.constant("torch.contiguous_format"))
        return builder.tensor(builder.convert(builder.tensor(device, self.value.type), type), type)

    def _is_same_along_rows(self, node: Node) -> bool:
        if node.code is not Code.REDUCE or node.args[0] is not node.value.statistic:
            return False
        sources = self.builder.shapes.sources
        return node.value.dims is self.dims and sources(node.value.parts[0].terms) == sources(self.value.type)

    def _picked(self, node: Node) -> Node:
        """Gathers from a node as the maximum of a row in which all other elements are as low as can be."""
        builder, host, types = self.builder, self.builder.host, self.builder.types
        assert node.compute is not None
        is_own = types.have_one_dtype(node.compute, self.value.type)
        dtype = node.compute if node.compute.is_constant else types.dtype_of(node.compute)
        whole = builder.tensor(
            node, self.value.type if is_own else types.with_dtype(dtype, [self.value.type])
        )
        source = view_pushdown.viewed(builder, whole, self._view("gather_source"), False, False)
        spread = host.call(reduction_function("gather_index"), self.index.type, self.dims)
        index = view_pushdown.viewed(builder, self.index, spread, True, False)
        along = host.call(reduction_function("gather_dim"), self.index.type, self.dims, bounds=INTEGER)
        positions = reductions.positions(builder, source, builder.scalar(along))
        hit = builder.step("eq", positions, builder.cast(index, types.dtype_of(positions.type)))
        type = types.with_dtype(types.dtype_of(source.type), [source.type, index.type])
        if self.size:
            lowest, nan = (
                builder.tensor(builder.convert(builder.constant(each), type), type) for each in _FILLERS
            )
            filler = builder.step("where", _is_inside(builder, index, self.size), lowest, nan)
        else:
            filler = builder.scalar(
                host.call(reduction_function("lowest"), type, bounds=(type.bounds[0],) * 2)
            )
        terms = builder.convert(
            builder.step("where", hit, builder.tensor(builder.convert(source, type), type), filler), type
        )
        picked = reductions.reduced(builder, builder.tensor(terms, type), "amax", along)
        named = {hit.device: "is_hit", terms: "candidates", type: "candidates", picked.device: "picked"}
        builder.names.hints.update({node: name for node, name in named.items() if node})
        shape = host.call(functions.SHAPE, self.index.type, bounds=INTEGER)
        view = host.call(view_function("reshape"), picked.type, shape)
        return builder.convert(view_pushdown.viewed(builder, picked, view, True, False), node.compute)

    def _view(self, function: str) -> Node:
        return self.builder.host.call(
            reduction_function(function), self.value.type, self.dims, self.index.type
        )


def _commutes(node: Node) -> bool:
    """Whether a step can as well be done after a gather."""
    return node.code in (Code.PRIMITIVE, Code.CONVERT, Code.CAST, Code.ROUND) or isinstance(node.value, Mark)


def _is_inside(builder: Builder, index: Value, size: Value) -> Value:
    return builder.step("bitwise_and", builder.step("ge", index, 0), builder.step("lt", index, size))


def _checked(builder: Builder, index: Value, size: Value) -> Value:
    """The same index, but the kernel stops if it is out of range, as torch's do."""
    if view_pushdown.is_joined(index):
        raise Mistake("an index cannot be the result of cat or stack; make that outside the op")
    marked = builder.step("where", _is_inside(builder, index, size), index, -1)
    return reductions.reduced(builder, marked, "checked", None)


FUNCTIONS = {
    "arange": row(_arange, start=None, end=None, step=1, dtype=None, device=None),
    "gather": row(_gather, "input", "dim", "index"),
    "one_hot": row(_one_hot, "tensor", num_classes=-1),
}
