"""The schedule that adds up terms by their index: for `index_add`, and for the gradient of `x[index]`.

The terms come in *entries*. An entry has one index, and a term for each column. Its *key* numbers the row of
the result that it goes to. The entries are sorted by their keys, and a program then gathers those of its own
rows. So each row is written once, without atomics, and every run gives the same bits.

`keyed` writes the keys, and torch sorts them. `chunked` adds up each CHUNK of sorted entries that has only
one key, so that a key with very many entries holds up no program. `scattered` then writes the result.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..arithmetic import functions as fn
from ..lang import tl, triton
from . import indexing
from .access import At, Operand, check, evaluate, offsets_of, store, sum_of
from .pointwise import coordinates


class Scattered(NamedTuple):
    """An input's coordinates are those of the entries, then of the columns. The result has its rows first."""

    entries: Any
    columns: Any
    entry_divisors: Any  # a `Divisor` for each dimension that makes up the entries, except the slowest
    column_divisors: Any  # the same for the columns
    POSITIONS: Any  # of the body's values, which are added up to give a term
    DTYPE: Any  # of the sums
    ROWS: Any
    COLUMNS: Any
    UNIT: Any  # the elements of a vector along the columns
    AT_ONCE: Any  # how many entries of each row are in flight
    CHUNK: Any
    CHECKS: Any  # the index of a load differs along the columns, and `keyed` checks only the first column


class Sorted(NamedTuple):
    keys: Any  # in order; an entry whose index is outside the result has a key of -1
    order: Any  # the entry that each of those belongs to
    # For each row: the place of its first entry, and at the end the number of entries. If the keys are
    # sparse, this has for each place where the entries with the same key end.
    bounds: Any
    partials: Any  # a row of sums for each chunk
    SPARSE: Any  # the result starts as zeros, and only the rows that have entries are written


@triton.jit
def keyed(BODY: tl.constexpr, arguments: tl.tuple, key: Operand, keys: tl.tensor, grid: Scattered) -> None:
    """`key` is an operand whose elements are their own offsets."""
    entry, column = _tile(grid)
    at = _at(grid, entry, entry < grid.entries, column)
    index = evaluate(BODY, arguments, at)[grid.POSITIONS[0]][1]
    jump, inside = indexing.located(key.lookups, index, at.row_mask, True)
    check(BODY, arguments, at)
    tl.store(keys + entry, tl.where(inside, jump + offsets_of(key, at), -1), at.row_mask)


@triton.jit
def chunked(BODY: tl.constexpr, arguments: tl.tuple, entries: Sorted, grid: Scattered) -> None:
    chunk, column = _tile(grid)
    first, exists = chunk * grid.CHUNK, chunk < grid.entries // grid.CHUNK
    key = tl.load(entries.keys + first, exists, -1)
    has_one_key = (key >= 0) & (key == tl.load(entries.keys + first + (grid.CHUNK - 1), exists, -1))
    count = tl.where(has_one_key, grid.CHUNK, 0).to(first.dtype)
    total = _total(BODY, arguments, entries, grid, first, count, count, count, column)
    tl.store(_partials(entries, grid, chunk, column), total, has_one_key & _exists(grid, column))


@triton.jit
def scattered(
    BODY: tl.constexpr,
    arguments: tl.tuple,
    entries: Sorted,
    result: Operand,
    rows: tl.tensor,
    row_divisors: tl.tuple,
    grid: Scattered,
) -> None:
    row, column = _tile(grid)
    if entries.SPARSE:  # the first entry of each key stands for its row
        first, exists = row, row < grid.entries
        row = tl.load(entries.keys + first, exists, -1).to(first.dtype)
        exists = (row >= 0) & (row != tl.load(entries.keys + first - 1, exists & (first > 0), -1))
        end = tl.where(exists, tl.load(entries.bounds + first, exists, 0).to(first.dtype), first)
    else:
        exists = row < rows
        first = tl.load(entries.bounds + row, exists, 0).to(row.dtype)
        end = tl.load(entries.bounds + row + 1, exists, 0).to(row.dtype)
    chunk = (first + (grid.CHUNK - 1)) // grid.CHUNK
    chunks = tl.maximum(end // grid.CHUNK - chunk, 0)
    skipped, before = chunks * grid.CHUNK, chunk * grid.CHUNK - first
    total = _total(BODY, arguments, entries, grid, first, end - first - skipped, before, skipped, column)
    for step in range(0, tl.reduce(chunks, None, fn.maximum), 2 * grid.AT_ONCE):
        for i in tl.static_range(2 * grid.AT_ONCE):
            mask = (step + i < chunks) & _exists(grid, column)
            total += tl.load(_partials(entries, grid, chunk + step + i, column), mask, 0)
    coords = coordinates(row, row_divisors, 0) + coordinates(column, grid.column_divisors, 0)
    store(result, At(0, coords, exists, _exists(grid, column), ()), total)


@triton.jit
def _total(
    BODY: tl.constexpr,
    arguments: tl.tuple,
    entries: Sorted,
    grid: Scattered,
    first: tl.tensor,
    count: tl.tensor,
    before: tl.tensor,
    skipped: tl.tensor,
    column: tl.tensor,
) -> tl.tensor:
    """For each row, the sum of `count` entries from `first` on. Some are `skipped` after `before`."""
    total = tl.full([grid.ROWS, grid.COLUMNS], 0, grid.DTYPE)
    for step in range(0, tl.reduce(count, None, fn.maximum), grid.AT_ONCE):
        tiles = ()  # type: tl.tuple
        for i in tl.static_range(grid.AT_ONCE):
            place = first + step + i + tl.where(step + i < before, 0, skipped)
            entry = tl.load(entries.order + place, step + i < count, 0).to(first.dtype)
            tiles = tiles + ((entry, step + i < count),)
        for i in tl.static_range(grid.AT_ONCE):
            term = sum_of(evaluate(BODY, arguments, _at(grid, *tiles[i], column)), grid.POSITIONS)
            total += tl.where(tiles[i][1], term.to(grid.DTYPE), 0)
        for i in tl.static_range(grid.AT_ONCE if grid.CHECKS else 0):
            check(BODY, arguments, _at(grid, *tiles[i], column))
    return total


@triton.jit
def _tile(grid: Scattered) -> tl.tuple:
    """The numbers of a program's rows and columns."""
    program = tl.program_id(0).to(grid.entries.dtype)
    across = (grid.columns + (grid.COLUMNS - 1)) // grid.COLUMNS
    below = program // across
    row = below * grid.ROWS + tl.arange(0, grid.ROWS)
    column = (program - below * across) * grid.COLUMNS + tl.arange(0, grid.COLUMNS)
    return row[:, None], column[None, :]


@triton.jit
def _at(grid: Scattered, entry: tl.tensor, exists: tl.tensor, column: tl.tensor) -> At:
    coords = coordinates(entry, grid.entry_divisors, 0) + coordinates(column, grid.column_divisors, 0)
    # A load takes a tile of one row for that of a broadcast operand, and gives it only the columns' mask.
    return At(
        0, coords, exists, _exists(grid, column) & exists if grid.ROWS == 1 else _exists(grid, column), ()
    )


@triton.jit
def _exists(grid: Scattered, column: tl.tensor) -> tl.tensor:
    return column < grid.columns // grid.UNIT * grid.UNIT  # which Triton can see is whole vectors


@triton.jit
def _partials(entries: Sorted, grid: Scattered, chunk: tl.tensor, column: tl.tensor) -> tl.tensor:
    pointers = entries.partials + chunk * (grid.columns // grid.UNIT * grid.UNIT) + column
    return (
        tl.multiple_of(pointers, [1, 4 * grid.UNIT if grid.UNIT < 4 else 16]) if grid.UNIT > 1 else pointers
    )
