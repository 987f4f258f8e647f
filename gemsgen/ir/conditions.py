"""Under which of a call's conditions each node is needed.

A node in an arm that is not taken must not be evaluated: it may read an absent tensor, or divide a
scalar by zero.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..errors import Mistake
from ..limits import MAX_PATHS
from .graph import Code, Node, device_nodes, reachable

Test = tuple[Node, bool]  # a host condition, and the value that it has to have
Path = tuple[Test, ...]  # all of these, to be evaluated in order
Guard = tuple[Path, ...]  # any of these
ALWAYS: Guard = ((),)

_CANNOT_FAIL = ("{0} is None", "{0} == {1}", "{0} != {1}")
# These cannot fail on a type that exists, so they need no narrower guard than it has.
_ADJUSTMENTS = ("meta.int_to_float({0})", "meta.bool_to_long({0})")


def guards(roots: Iterable[tuple[Node, Node | None]], on_device: bool = False) -> dict[Node, Guard]:
    """Each root comes with any condition on which it is needed. `on_device` leaves out the host's nodes."""
    paths: dict[Node, list[Path]] = {}
    for root, condition in roots:
        paths.setdefault(root, []).extend(narrowed(ALWAYS, condition, True) if condition else ALWAYS)
    result: dict[Node, Guard] = {}
    for node in reversed(device_nodes(paths) if on_device else reachable(paths)):
        guard = result[node] = ALWAYS if cannot_fail(node) else simplified(paths[node])
        for position, arg in enumerate(node.args):
            taken = None
            if position and node.code in (Code.SELECT, Code.AND, Code.OR):
                taken = position == 1 and node.code is not Code.OR
            paths.setdefault(arg, []).extend(guard if taken is None else narrowed(guard, node.args[0], taken))
    for node in reversed(result):
        if node.code is Code.PYTHON and node.value in _ADJUSTMENTS:
            result[node] = result[node.args[0]]
    return result


def cannot_fail(node: Node) -> bool:
    """Whether a host node is a leaf, or a plain test of leaves, which any call can evaluate."""
    leaves = (Code.PARAMETER, Code.CONSTANT)
    if node.code is Code.PYTHON and node.value in _CANNOT_FAIL:
        return all(arg.code in leaves for arg in node.args)
    return node.code in (*leaves, Code.IS_SCALAR)


def narrowed(guard: Guard, condition: Node, wanted: bool) -> list[Path]:
    """The paths of `guard` on which `condition` comes out as `wanted`."""
    if condition.is_constant:
        return list(guard) if bool(condition.value) == wanted else []
    if condition.code is Code.NOT:
        return narrowed(guard, condition.args[0], not wanted)
    test = (condition, wanted)
    return [p if test in p else (*p, test) for p in guard if (condition, not wanted) not in p]


def simplified(paths: list[Path]) -> Guard:
    """Joins paths that differ in one outcome, and drops those that a shorter one covers."""
    kept: dict[frozenset[Test], Path] = {}
    pending = sorted(dict.fromkeys(paths), key=len, reverse=True)
    while pending:
        path = pending.pop()
        tests = frozenset(path)
        if any(other <= tests for other in kept):
            continue
        for condition, wanted in path:
            # Only the twin of a whole path shows that the later tests can do without this one.
            twin = tests - {(condition, wanted)} | {(condition, not wanted)}
            if twin in kept:
                pending.append(tuple(test for test in path if test[0] is not condition))
                break
        else:
            kept = {other: each for other, each in kept.items() if not tests < other}
            kept[tests] = path
            if len(kept) > MAX_PATHS:
                raise Mistake("the formula has too many interlocking conditions; split the op")
    return tuple(kept.values())
