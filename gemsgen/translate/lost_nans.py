"""Finds the steps that would hide the NaN which a gather gives for an index that is out of range."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from ..ir.dtypes import Kind
from ..ir.graph import Code, Node, dependents, device_nodes, passed_on, reachable
from ..ir.primitives import PRIMITIVES, Primitive
from .builder import Builder
from .gathering import CANDIDATES, LosesNan
from .values import Retranslate, Value


def note(builder: Builder, step: Value) -> None:
    """Has the gathers check their indices if this step's result would not show a gathered NaN.

    A formula that calls `isnan` has asked for just that NaN, and so does not lose it there.
    """
    if not (builder.may_gather_nan and step.device):
        return
    is_float = step.type.bounds[1] >= Kind.FLOATING
    if not is_float:
        builder.nan_tests |= {
            node for node in device_nodes([step.device]) if node.value is PRIMITIVES["isnan"]
        }
    nodes = reachable([step.device], lambda node: node.on_device and node not in builder.nan_tests)
    for source in (node for node in nodes if node.value is CANDIDATES):
        reached = dependents([source], nodes)
        later = [node for node in nodes if node in reached and node is not source]
        if not (is_float and step.device in _showing_nan(source, later)):
            raise Retranslate({LosesNan(): True})
        if news := set(_casts(builder, source, later)) - builder.facts.keys():
            raise Retranslate(dict.fromkeys(news, True))


def _casts(builder: Builder, source: Node, later: Sequence[Node]) -> Iterator[LosesNan]:
    """A fact for each cast after `source` that gives no float in some calls, as `.to(labels.dtype)` does."""
    types = builder.types
    for node in later:
        if node.code is Code.CAST and node.compute and source.compute and not types.is_float(node):
            follows = partial(types.is_promoted_from, node.compute)
            if not follows(source.compute):
                names = (name for name, tensor in builder.required_tensors.items() if follows(tensor.type))
                yield LosesNan(next(names, None))


def _showing_nan(source: Node, later: Sequence[Node]) -> set[Node]:
    """The nodes that show a NaN of `source`. `later` has all that depend on `source`, each after its args."""
    reached, showing = {source, *later}, {source}
    for node in later:
        primitive = node.value if isinstance(node.value, Primitive) else None
        if primitive is not PRIMITIVES["where"] and node.code is not Code.SELECT:
            shows = not showing.isdisjoint(node.args[: primitive.shown_nans if primitive else None])
        elif node.args[0] in reached:
            shows = showing.issuperset(_arms_for_nan(node, showing))
        else:
            shows = showing.issuperset(reached.intersection(node.args))
        showing.update([node] if shows else ())
    return showing


def _arms_for_nan(where: Node, nans: set[Node]) -> Sequence[Node]:
    """The arms that a `where` can take if these nodes are NaN."""
    test, arms = passed_on(where.args[0]), where.args[1:]
    is_order = any(test.value is PRIMITIVES[name] for name in ("eq", "ge", "gt", "le", "lt"))
    return arms[1:] if is_order and nans.intersection(test.args) else arms
