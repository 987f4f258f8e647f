"""Finds the dtypes, shapes and index ranges of a call of an op that eager accepts, from the op's spec alone.

Each parameter has a list of guesses, in an order that its name suggests. Eager decides which of them work.
"""

from __future__ import annotations

import ast
import bisect
import heapq
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..package.manifest import Entry
from ..spec.signature import Parameter
from .case import Case, is_defined, tensor_names
from .eager_formula import accepts, parsed
from .indexing import functions_called, uses
from .options import names_sizes, scalars
from .oracle import Oracle
from .row_values import Indices
from .samples import DTYPES

Shape = tuple[int, ...]
Guesses = Mapping[str, Sequence[Any]]  # for each parameter; a dtype stands for a tensor

_MAX_PROBES = 3000
# The sizes in a shape differ, so that a size says which dimension it stands for.
FIRST_SHAPES = ((4, 6, 48), (6, 48), (2, 4, 6, 48), (3, 256), (48,), (12, 12), (2, 1024))
_WEIGHT = re.compile(r"weight|bias|gamma|beta|^[wb]\d?$")
_BIAS = re.compile(r"bias|^b\d?$")
_INDEX = re.compile(r"index|indices|idx|ids?$|label|target|class|token|action")
_SQUARE = (4, 4)  # the other tensors are then squares or vectors
_CLASSES = 20  # of a projection, and the rows of a table
_FEW = 3  # the indices by which elements are replaced, so that others stay
_TAPS = 5  # of a convolution
_HUGE = 2**30 + 1  # no index is that large
_FOUND: WeakKeyDictionary[Oracle, Case | None] = WeakKeyDictionary()


def working_case(oracle: Oracle) -> Case:
    """The natural call, without its shapes if the standard layouts suit the op.

    If no call works, the result is the likeliest call, whose error then says what eager refuses.
    """
    op = oracle.op
    if (found := natural_case(oracle)) is None:
        arguments = {p.name: _guesses(oracle, p)[0] for p in op.parameters}
        largest = dict.fromkeys(
            tensor_names(op, arguments), max(op.shapes.values(), key=math.prod, default=())
        )
        return Case(arguments, shapes=largest | dict(op.shapes) if op.shapes else None)
    return replace(found, shapes=None) if _takes_any_layout(oracle, found) else found


def natural_case(oracle: Oracle) -> Case | None:
    """A call that eager accepts, in which a weight is a vector and an index is an int64."""
    if oracle not in _FOUND:
        _FOUND[oracle] = next(filter(None, (search(oracle, *each) for each in _attempts(oracle))), None)
    return _FOUND[oracle]


def _attempts(oracle: Oracle) -> Iterator[tuple[Guesses, Sequence[Shape | None], int]]:
    """Yields the arguments of each `search` to make. The calls that test the most of the op come first."""
    op = oracle.op
    present = [p for p in op.parameters if p.can_be_tensor]
    guesses = {p.name: _guesses(oracle, p) for p in op.parameters}
    usual = guesses | {p.name: guesses[p.name][:1] for p in op.parameters if p not in present}
    # Eager may refuse tensors where the op takes either, or take only some of the optional ones.
    fewer = guesses | {p.name: [guesses[p.name][0], *scalars(op, p), *guesses[p.name][1:]] for p in present}
    if op.shapes:
        firsts = [op.shapes.get(op.target, max(op.shapes.values(), key=math.prod))]
    else:
        reduces_dimension_1 = bool(re.search("cross_entropy|nll_loss", op.name + op.formula))
        firsts = sorted(FIRST_SHAPES, key=lambda shape: reduces_dimension_1 and len(shape) != 2)
    is_elementwise = not (oracle.has_sums or any(map(names_sizes, op.parameters)))
    for each in (usual, guesses, fewer) if is_elementwise else (guesses, fewer):
        if is_elementwise and not op.shapes:
            yield each, [None], _MAX_PROBES // 10
        yield each, firsts, _MAX_PROBES // (3 if is_elementwise else 1)
        # A square leaves few shapes to guess, so it shows the dtypes sooner than the real shapes would.
        if is_elementwise and (square := search(oracle, each, [_SQUARE], _MAX_PROBES // 3)):
            yield {name: [value] for name, value in square.arguments.items()}, firsts, _MAX_PROBES // 3
    # With many tensors, the probes can run out before the shape of the right rank has had its turn.
    yield from ((guesses, [first], _MAX_PROBES // 30) for first in firsts[1:])


def search(oracle: Oracle, guesses: Guesses, firsts: Sequence[Shape | None], probes: int) -> Case | None:
    """Tries combinations of arguments and shapes, the likeliest first.

    `firsts` suit the first tensor. None among them stands for a standard layout, with its own shapes.
    """
    op, inflated = oracle.op, None
    lists = {first: [_choices(oracle, p, guesses[p.name], first) for p in op.parameters] for first in firsts}
    orders = [_by_rank(lists[first], 5 * place) for place, first in enumerate(firsts)]
    for _, chosen in itertools.islice(heapq.merge(*orders, key=lambda pair: pair[0]), probes):
        named = dict(zip((p.name for p in op.parameters), chosen, strict=True))
        shapes = {name: shape for name, (_, shape) in named.items() if shape is not None}
        case = Case({name: value for name, (value, _) in named.items()}, shapes=shapes or None)
        if tensor_names(op, case.arguments) and (results := _results(oracle, _harmless(oracle, case))):
            if not shapes or _has_indexing(oracle) or not _is_inflated(results, shapes):
                if found := with_indices(oracle, case):
                    return found
            else:
                inflated = inflated or case
    return inflated and with_indices(oracle, inflated)


def _takes_any_layout(oracle: Oracle, case: Case) -> bool:
    """Whether the tensors can also all have one shape, as they do in the standard layouts."""
    if oracle.op.shapes or case.indices or oracle.is_indexing:
        return False
    plain = Case(case.arguments, nonzero=frozenset(case.arguments))
    shapes = {"": next(filter(torch.is_tensor, plain.build(oracle.op, torch.device("cpu")).values())).shape}
    return bool(results := _results(oracle, plain)) and not _is_inflated(results, shapes)


def with_indices(oracle: Oracle, case: Case) -> Case | None:
    """The case with the range of each tensor that holds indices, or None if eager rejects it for any index.

    A tensor holds indices if eager refuses a large value in it. The indices' count is usually one of the
    sizes in the call.
    """
    op, zeros = oracle.op, _harmless(oracle, case)
    if not _results(oracle, zeros):
        return None
    sizes = [size for shape in (case.shapes or {}).values() for size in shape]
    given = [value for value in case.arguments.values() if type(value) is int]
    numbers = {*given, *_integers(op), -100}
    counts = sorted({1, *sizes, *(abs(number) for number in numbers)} - {0}, reverse=True)

    def takes(name: str, *values: int) -> bool:
        built = zeros.build(op, torch.device("cpu"))
        try:
            for value in values:
                oracle.expected({**built, name: torch.full_like(built[name], value)})
        except Exception:
            return False
        return True

    def refuses(name: str, value: int) -> bool:
        return not takes(name, value)

    found = {}
    for name in (name for name in zeros.indices if not takes(name, _HUGE)):
        count = next(n for n in counts if takes(name, n - 1, n // 2))
        if oracle.is_indexing and takes(name, count):  # as in `x[index // 8]`
            count += bisect.bisect(range(count, _HUGE), False, key=partial(refuses, name))
        ignored = (n for n in sorted({*numbers, -1, -count}) if (n in given or n < 0) and takes(name, n))
        found[name] = Indices(count, tuple(ignored))
    may_repeat = not (oracle.is_indexing and oracle.writes_twice(zeros.build(op, torch.device("cpu"))))
    candidates = (replace(case, indices=each) for each in _narrowed(found, may_repeat))
    return next(
        (each for each in candidates if is_defined(oracle, replace(each, nonzero=zeros.nonzero))), None
    )


def _narrowed(indices: Mapping[str, Indices], may_repeat: bool) -> Iterator[Mapping[str, Indices]]:
    """Yields the ranges, then with distinct indices for a replacement, and then smaller for `x[i + j]`."""
    if may_repeat or not indices:
        yield indices
    distinct = {name: replace(each, is_distinct=True) for name, each in indices.items()}
    yield from ({**indices, name: each} for name, each in distinct.items())
    if len(indices) > 1:
        yield distinct
        yield {name: Indices(max(each.count // len(indices), 1)) for name, each in indices.items()}


def starts_with_lookup(op: Entry) -> bool:
    """Whether the first tensor is a table or an index into one, and so lacks the shape of the result."""
    used = uses(op)
    return bool(used.tables) and op.target in used.indices | used.tables


def is_projecting(oracle: Oracle) -> bool:
    return _calls(oracle, "linear", "matmul")


def _harmless(oracle: Oracle, case: Case) -> Case:
    """The case with 0 in each tensor that may hold indices, and with no 0 to divide by in any other."""
    names = tensor_names(oracle.op, case.arguments)
    indices = [name for name in names if case.arguments[name] is torch.int64 and _has_indexing(oracle)]
    return replace(case, indices=dict.fromkeys(indices, Indices(1)), nonzero=frozenset(names))


def _results(oracle: Oracle, case: Case) -> Sequence[torch.Tensor]:
    with suppress(Exception):
        return oracle.expected(case.build(oracle.op, torch.device("cpu")))
    return ()


def _is_inflated(results: Sequence[torch.Tensor], shapes: Mapping[str, Sequence[int]]) -> bool:
    """Whether a result is far larger than any input, as when `w[:, None]` meets a matrix for `w`."""
    return max(each.numel() for each in results) > 3 * max(map(math.prod, shapes.values()))


def _has_indexing(oracle: Oracle) -> bool:
    return oracle.is_indexing or _calls(oracle, "gather", "pick", "one_hot", "nll_loss", "cross_entropy")


def _calls(oracle: Oracle, *names: str) -> bool:
    return not functions_called(oracle.op, oracle.ops).isdisjoint(names)


def _integers(op: Entry) -> Iterator[int]:
    """The whole numbers in the formula, each with both signs."""
    for node in parsed(op.formula).nodes():
        if isinstance(node, ast.Constant) and type(node.value) is int and node.value < 2**20:
            yield from (node.value, -node.value)


def _guesses(oracle: Oracle, parameter: Parameter) -> list[Any]:
    if not parameter.can_be_tensor:
        return scalars(oracle.op, parameter) or [None]
    usual = next((dtype for dtype in DTYPES if accepts(oracle.op, dtype)), torch.float32)
    is_target = re.search(rf"cross_entropy\(.*?, (target=)?{parameter.name}\b", oracle.op.formula)
    indices = uses(oracle.op).indices
    is_index = parameter.name in indices if indices else _INDEX.search(parameter.name)
    is_index = is_index or (is_target and not _WEIGHT.search(parameter.name))
    kinds = [torch.int64 if is_index and _has_indexing(oracle) else usual, usual, torch.int64, torch.bool]
    return list(dict.fromkeys([torch.bool, *kinds] if "mask" in parameter.name else kinds))


def _choices(
    oracle: Oracle, parameter: Parameter, values: Sequence[Any], first: Shape | None
) -> list[tuple[Any, Shape | None]]:
    """The pairs of an argument and a shape to try, the likeliest first. Only a tensor has a shape."""
    if first is None:
        return [(value, None) for value in values]
    if not parameter.can_be_tensor:
        sizes = [first[-1:], first[-2:], first] if names_sizes(parameter) and values in ([], [None]) else []
        return [(value, None) for value in (*sizes, *values)]
    op = oracle.op
    rows = [first[:-1], first[:1] + first[2:], (*first[:-1], 1)]
    vectors = [first[-1:], first[1:2], first[:1]]
    half, *shares = [(first[-1] // parts,) if first else () for parts in (2, 3, 4)]
    is_given = parameter.name in op.shapes or (parameter.name == op.target and not starts_with_lookup(op))
    if is_given:
        shapes = [op.shapes.get(parameter.name, first)]
    elif first == _SQUARE:
        shapes = [first, first[:1]]
    elif is_projecting(oracle):
        projected = [(_CLASSES, *first[-1:]), (*first[-1:], _CLASSES), (_CLASSES,)]
        others = [first, *rows, (*first[:-1], _CLASSES), ()]
        is_weight, is_bias = _WEIGHT.search(parameter.name), _BIAS.search(parameter.name)
        shapes = (
            projected[::-1] + others if is_bias else projected + others if is_weight else others + projected
        )
    elif _WEIGHT.search(parameter.name):
        shapes = [*vectors, first, first[-2:], *rows, half, ()]
    else:
        # The angles of a rotation have these shapes. One angle for each row would hide a mistake.
        halves = [first[:-1] + half, half]
        shapes = [first, *([] if oracle.has_sums else halves), *rows, *vectors, first[-2:], *halves, ()]
        shapes += [first[-2:-1] + each for each in (half, *shares)]
    ranked = [
        (2 * index + place, (value, shape if isinstance(value, torch.dtype) else None))
        for index, value in enumerate(values)
        for place, shape in enumerate(
            dict.fromkeys(shapes if is_given else _likeliest(oracle, parameter, value, first, rows) + shapes)
        )
    ]
    return list(dict.fromkeys(pair for _, pair in sorted(ranked, key=lambda each: each[0])))


def _likeliest(
    oracle: Oracle, parameter: Parameter, value: Any, first: Shape, rows: list[Shape]
) -> list[Shape]:
    """The shapes to try first for an index, a table, the values that are put by an index, or a filter."""
    used = uses(oracle.op)
    few = [(*first[:dim], _FEW, *first[dim + 1 :]) for dim in reversed(range(len(first)))]
    if value is torch.int64 and _calls(oracle, "scatter_add"):
        return [first, *rows]  # eager has no gradient for an index that is smaller than its source
    if value is torch.int64:
        return [(_FEW,), *few, *rows] if used.is_replacing else [*filter(None, rows), first[-2:-1]]
    if parameter.name in used.tables and not is_projecting(oracle):
        return [(_CLASSES, *first[-1:])]
    if _calls(oracle, "conv1d") and not _BIAS.search(parameter.name):
        return [shape for size in first[1:] for shape in ((size, 1, _TAPS), (size, _TAPS))]
    return few if used.is_replacing else []


def _by_rank(lists: Sequence[Sequence[Any]], cost: int) -> Iterator[tuple[int, list[Any]]]:
    """Yields each way to take an item from every list with its cost, the cheapest first.

    An item costs the logarithm of its place, so one unlikely guess comes before several second guesses.
    """
    start = (0,) * len(lists)
    heap, seen = [(cost, start)], {start}
    while heap:
        total, places = heapq.heappop(heap)
        yield total, [items[place] for items, place in zip(lists, places, strict=True)]
        for index, place in enumerate(places):
            following = (*places[:index], place + 1, *places[index + 1 :])
            if place + 1 < len(lists[index]) and following not in seen:
                seen.add(following)
                heapq.heappush(heap, (cost + sum(each.bit_length() for each in following), following))
