"""Chooses the nodes that get a variable and a line of their own. The others are written in place."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..ir.conditions import Guard
from ..ir.graph import Code, Node
from ..ir.scalars import EQUAL

# The lengths of expressions are estimated in characters, as names are not known yet.
_NAME, _NUMBER = 8, 3
_LINE = 90  # a longer expression is split at any part that has a name to go by
_TOO_LONG = 170  # a longer expression is split even at parts that need a made-up name


@dataclass(frozen=True)
class Variables:
    nodes: set[Node]
    branching: set[Node]  # the conditionals that are written as `if` statements, and not as expressions


def choose(
    guards: Mapping[Node, Guard],
    roots: Iterable[Node],
    *,
    is_leaf: Callable[[Node], bool],
    is_kept: Callable[[Node], bool],
    has_name: Callable[[Node], bool],
    repeats: Callable[[Node], float],
) -> Variables:
    """Gives a variable to each node that `is_kept`, that is long, or that one call would use twice.

    A short step on plain names reads better when it is repeated. `repeats` says how often that may be.
    """
    nodes = sorted(
        (node for node in guards if not is_leaf(node) or is_kept(node)), key=lambda node: node.number
    )
    uses = Counter([*roots, *(arg for node in nodes if not is_leaf(node) for arg in node.args)])
    chosen: set[Node] = set()
    lengths: dict[Node, int] = {}
    named_parts: dict[Node, list[Node]] = {}  # the parts of each node that have a name but are still inline

    for node in nodes:
        inline = [arg for arg in node.args if arg in lengths and arg not in chosen]
        named = [part for arg in inline for part in ([arg] if has_name(arg) else named_parts[arg])]
        length = _own_length(node) + sum(
            lengths[arg] if arg in inline else _leaf_length(arg) for arg in node.args
        )
        for parts, limit in ((named, _LINE), (inline, _TOO_LONG)) if node.code is not Code.SELECT else ():
            for part in sorted(parts, key=lengths.__getitem__, reverse=True):
                if length > limit and part not in chosen and lengths[part] > 3 * _NAME:
                    chosen.add(part)
                    length -= lengths[part] - _NAME
        lengths[node], named_parts[node] = length, [part for part in named if part not in chosen]
        is_short = all(repeats(arg) == math.inf for arg in inline) and not has_name(node)
        if is_kept(node) or uses[node] > (repeats(node) * len(guards[node]) if is_short else 1):
            chosen.add(node)
    selects = [node for node in nodes if node.code is Code.SELECT]
    branching = _branching(selects, chosen, guards, lengths)
    arms = {arm for select in branching for arm in select.args[1:]}
    return Variables(chosen | (branching - arms), branching)


def _own_length(node: Node) -> int:
    # It is spelled as one more constant in an `x in (...)`.
    if node.code is Code.OR and node.args[1].value is EQUAL:
        return 2 - _NAME - _NUMBER
    is_operator = node.code is Code.OPERATOR or (node.code is Code.PRIMITIVE and not node.value.triton.module)
    return 3 if is_operator else len(getattr(node.value, "name", "")) + 4 + 2 * len(node.args)


def _leaf_length(node: Node) -> int:
    return _NUMBER if node.is_constant or node.is_literal else _NAME


def _branching(
    selects: Sequence[Node], chosen: set[Node], guards: Mapping[Node, Guard], lengths: Mapping[Node, int]
) -> set[Node]:
    """Returns the conditionals to write as `if` statements: those that are long, nested or share a test.

    In host code, a conditional without a variable stays inline unless it is long, since there it often only
    guards an argument against None.
    """
    candidates = {node for node in selects if node.on_device or node in chosen or lengths[node] > _TOO_LONG}
    tested = Counter(node.args[0] for node in candidates)
    tested.update({condition for node in chosen for path in guards[node] for condition, _ in path})
    found = set()
    for node in reversed(selects):
        nested = [arm for arm in node.args[1:] if arm.code is Code.SELECT and arm not in chosen]
        is_wanted = (node.on_device and tested[node.args[0]] > 1) or nested or lengths[node] > _LINE
        if node in found or (is_wanted and node in candidates):
            found.update([node, *nested])
    return found
