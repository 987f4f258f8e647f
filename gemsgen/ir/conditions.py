"""Works out each node's *guard*: the conditions, such as `bias is not None`, under which a call needs it.

A node in an arm that is not taken must not be evaluated: it may read an absent tensor, or divide a
scalar by zero.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..errors import Mistake
from ..limits import MAX_PATHS
from . import host_functions as functions
from .graph import Code, Node, device_nodes, reachable
from .host import exclude_each_other
from .scalars import EQUAL, NOT_EQUAL

Test = tuple[Node, bool]  # a host condition, and the value that it has to have
Path = tuple[Test, ...]  # holds if all its tests do; they have to be evaluated in order
Guard = tuple[Path, ...]  # holds if any of its paths does
ALWAYS: Guard = ((),)

_MOST_WEIGHED = 10  # conditions; reasoning about more of them together could take exponential time
_LEAVES = (Code.PARAMETER, Code.CONSTANT)
# These functions cannot fail, so they can be evaluated wherever their operand is. So can an `==`.
_ADJUSTMENTS = (functions.INT_TO_FLOAT, functions.BOOL_TO_LONG)


def guards(
    roots: Iterable[tuple[Node, Guard]], on_device: bool = False, safe: Mapping[Node, Guard] | None = None
) -> dict[Node, Guard]:
    """Returns the guard of each node, given the guards of the roots. `on_device` leaves out host nodes.

    `safe` gives, for some nodes, a guard under which evaluating them is known to be safe. Such a node takes
    that guard if it is simpler than the one under which the node is needed.
    """
    paths: dict[Node, list[Path]] = {}
    for root, guard in roots:
        paths.setdefault(root, []).extend(guard)
    nodes = device_nodes(paths) if on_device else reachable(paths)
    harmless = _harmless(nodes)
    result: dict[Node, Guard] = {}
    for node in reversed(nodes):
        guard = ALWAYS if node in harmless else merged(paths[node])
        if len(guard) > 1 and safe and node in safe:
            guard = merged([*safe[node], *guard])
        result[node] = guard
        for position, arg in enumerate(node.args):
            paths.setdefault(arg, []).extend(for_arg(node, position, guard))
    for node in nodes:
        is_comparison = node.value is EQUAL and node.args[1].is_constant and not on_device
        if is_comparison or (node.code is Code.CALL and node.value in _ADJUSTMENTS):
            result[node] = result[node.args[0]]
    return result


def for_arg(node: Node, position: int, guard: Guard) -> Guard:
    """Narrows a node's guard to the calls that evaluate its arg at `position`, such as an arm of a SELECT."""
    if position and node.code in (Code.SELECT, Code.AND, Code.OR):
        return narrowed(guard, node.args[0], position == 1 and node.code is not Code.OR)
    if position and node.code is Code.REDUCE:
        return both(guard, loosened(node.value.parts[position - 1].when))
    return guard


def narrowed(guard: Guard, condition: Node, wanted: bool) -> Guard:
    """Adds to each path the test that `condition` is `wanted`, and drops the paths that contradict it."""
    if condition.is_constant:
        return guard if bool(condition.value) == wanted else ()
    if condition.code is Code.NOT:
        return narrowed(guard, condition.args[0], not wanted)
    test = (condition, wanted)
    return tuple(
        p if follows(test, p) else (*p, test) for p in guard if not follows((condition, not wanted), p)
    )


def follows(test: Test, path: Path) -> bool:
    """Whether a test holds wherever the path does, as `p != 2` holds where `p == 1`."""
    condition, wanted = test
    if test in path or wanted or condition.value is not EQUAL:
        return test in path
    return any(holds and exclude_each_other(condition, other) for other, holds in path)


def is_within(path: Path, wider: Path) -> bool:
    return all(follows(test, path) for test in wider)


def are_compatible(a: Path, b: Path) -> bool:
    """Whether both paths can hold in one call."""
    return not any(follows((condition, not wanted), b) for condition, wanted in a)


def extended(path: Path, tests: Path) -> Guard:
    """The path with further tests, or no path if the tests contradict it."""
    guard: Guard = (path,)
    for condition, wanted in tests:
        guard = narrowed(guard, condition, wanted)
    return guard


def both(a: Guard, b: Guard) -> Guard:
    """The guard that holds where the two do."""
    return (
        a if implies(a, b) else merged([each for tests in b for path in a for each in extended(path, tests)])
    )


def merged(paths: Sequence[Path]) -> Guard:
    """Shortens a guard: `(a and b) or (a and not b)` becomes `a`, and so does `a or (a and b)`."""
    kept: dict[frozenset[Test], Path] = {}
    pending = sorted(dict.fromkeys(paths), key=len, reverse=True)
    while pending:
        path = pending.pop()
        tests = frozenset(path)
        if any(is_within(path, other) for other in kept.values()):
            continue
        for condition, wanted in path:
            # A test may protect later ones, as in `x is not None and x > 0`. It can be dropped only if the
            # other tests are made for both of its outcomes.
            twin = tests - {(condition, wanted)} | {(condition, not wanted)}
            if twin in kept:
                pending.append(tuple(test for test in path if test[0] is not condition))
                break
        else:
            kept = {other: each for other, each in kept.items() if not is_within(each, path)}
            kept[tests] = path
            if len(kept) > MAX_PATHS:
                raise Mistake("the formula has too many interlocking conditions; split the op")
    guard = tuple(kept.values())
    for path in guard if guard[1:] else ():
        wide = _widened(path, guard)
        if sum(is_within(each, wide) for each in guard) > 1:
            return merged([wide, *guard])
    return guard


def _widened(path: Path, guard: Guard) -> Path:
    """Drops the comparisons that a path of the guard does not need, and that protect no later test."""
    for test in reversed(path):
        if test[0].value is EQUAL:
            position, compared = path.index(test), test[0].args[0]
            rest = (*path[:position], *path[position + 1 :])
            is_free = all(each.value is EQUAL and each.args[0] is compared for each, _ in path[position:])
            path = rest if is_free and implies((rest,), guard) else path
    return path


def implies(guard: Guard, other: Guard) -> bool:
    """Whether `other` is sure to hold whenever `guard` does."""
    return all(_is_covered(path, other) for path in guard)


def _is_covered(path: Path, guard: Guard) -> bool:
    """Splits the path on a test that it leaves open, until each part lies within one path of the guard."""
    if any(is_within(path, wider) for wider in guard):
        return True
    met = tuple(each for each in guard if are_compatible(each, path))
    undecided = [test[0] for each in met for test in each if not follows(test, path)]
    if not met[1:] or len(set(undecided)) > _MOST_WEIGHED:
        return False
    return all(
        _is_covered(part, met) for truth in (True, False) for part in narrowed((path,), undecided[0], truth)
    )


def shared_tests(paths: Sequence[Path]) -> Path:
    """The tests that all the paths have."""
    return tuple(test for test in paths[0] if all(test in other for other in paths)) if paths else ()


def loosened(guard: Guard) -> Guard:
    """A single path that holds wherever the guard does. A body that tests only that stays short."""
    return (shared_tests(guard),) if guard else ()


def essential(path: Path) -> list[int]:
    """The positions of the tests that follow from no other test of the path."""
    return [i for i, test in enumerate(path) if not follows(test, (*path[:i], *path[i + 1 :]))]


def _harmless(nodes: Sequence[Node]) -> set[Node]:
    """Returns the host nodes that cannot fail in any call: parameters, constants and plain tests of them."""
    found: set[Node] = set()
    for node in nodes:
        is_test = node.code in (Code.IS_NONE, Code.IS_SCALAR, Code.NOT, Code.AND, Code.OR)
        if node.code in _LEAVES or (
            (is_test or node.value in (EQUAL, NOT_EQUAL)) and found.issuperset(node.args)
        ):
            found.add(node)
    return found
