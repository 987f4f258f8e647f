"""Makes a spec's `shapes` small enough to validate on, which a real model's shapes are not."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations

import torch

from ..package.manifest import Entry
from .options import scalars
from .oracle import Oracle

_LARGE, _SMALL = 2**16, 2**11  # the elements of a tensor that is made smaller, before and after
Shapes = Mapping[str, tuple[int, ...]]


def with_small_shapes(op: Entry, ops: Mapping[str, Entry]) -> Entry:
    """Halves sizes for as long as eager accepts the result. Equal sizes stay equal, and others apart."""
    shapes, oracle = op.shapes, Oracle(op, ops)
    if not shapes or max(map(math.prod, shapes.values())) <= _LARGE:
        return op
    for floor in (32, 4):  # all the large sizes go first
        while max(map(math.prod, shapes.values())) > _SMALL:
            if not (smaller := next((each for each in _halved(shapes, floor) if _suits(oracle, each)), None)):
                break
            shapes = smaller
    return replace(op, shapes=shapes)


def _halved(shapes: Shapes, floor: int) -> Iterator[Shapes]:
    """Yields the shapes with one size about halved, and then with several that may depend on each other."""
    sizes = sorted({size for shape in shapes.values() for size in shape}, reverse=True)
    large = [size for size in sizes if size > floor]
    for group in (each for count in (1, 2, 3) for each in combinations(large, count)):
        for more in (0, 2):
            new = {size: size // 4 * 2 + more if size in group else size for size in sizes}
            if len(set(new.values())) == len(sizes) and all(new[size] < size for size in group):
                yield {name: tuple(map(new.__getitem__, shape)) for name, shape in shapes.items()}


def _suits(oracle: Oracle, shapes: Shapes) -> bool:
    """Runs the formula on the meta device, with floats, or with integers or bools in one of the tensors."""
    numbers = {each.name: next(iter(scalars(oracle.op, each)), None) for each in oracle.op.parameters}
    changes = [{}, *({name: dtype} for dtype in (torch.int64, torch.bool) for name in shapes)]
    for dtypes in changes:
        tensors = {
            name: torch.empty(shape, dtype=dtypes.get(name), device="meta") for name, shape in shapes.items()
        }
        try:
            oracle.expected(numbers | tensors)
        except Exception:
            continue
        return True
    return False
