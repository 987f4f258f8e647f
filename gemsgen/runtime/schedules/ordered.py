"""The schedules that go along rows in order: `scanned` for a scan such as `cumsum`, and `ranked` for `topk`.

An operand's coordinates are those of the rows, then of the columns.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..arithmetic import functions as fn
from ..lang import tl, triton
from . import combining
from .access import At, Operand, check, compute, evaluate, store
from .pointwise import coordinates


class Ordered(NamedTuple):
    rows: Any
    columns: Any
    row_divisors: Any  # a `Divisor` for each dimension that makes up the rows, except the slowest
    column_divisors: Any  # the same for the columns
    POSITION: Any  # of the body's value that has the terms
    ROWS: Any
    COLUMNS: Any
    ROW_UNIT: Any  # the elements of a vector across the rows
    COLUMN_UNIT: Any


class Scan(NamedTuple):
    """A few rows are each cut into parts. A first launch then only writes the total of each part."""

    parts: Any
    steps: Any  # how many tiles a part has
    totals: Any  # a pointer, or 0 if the rows are whole
    COMBINER: Any
    DTYPE: Any
    REVERSED: Any
    STAGES: Any  # how many tiles' loads are in flight at once
    ONLY_TOTALS: Any = False


@triton.jit
def scanned(
    BODY: tl.constexpr, arguments: tl.tuple, outputs: tl.tuple, stores: tl.tuple, scan: Scan, grid: Ordered
) -> None:
    """The scan is written to any `stores`. The body then runs again with it, for the values of `outputs`."""
    program = tl.program_id(0).to(grid.rows.dtype)
    part, row = program % scan.parts, _rows(grid, program // scan.parts)
    carry = combining.identity(grid.ROWS, 1, scan.DTYPE, scan.COMBINER)
    if isinstance(scan.totals, tl.tensor) and not scan.ONLY_TOTALS:
        for start in range(0, part, grid.COLUMNS):
            earlier = start + tl.arange(0, grid.COLUMNS)[None, :]
            mask = (row < grid.rows) & (earlier < part)
            totals = combining.terms_of(
                tl.load(scan.totals + row * scan.parts + earlier, mask), mask, scan.DTYPE, scan.COMBINER
            )
            carry = scan.COMBINER.PAIR(carry, combining.along(totals, 1, scan.COMBINER.PAIR))
    tiles = (grid.columns + (grid.COLUMNS - 1)) // grid.COLUMNS
    for step in tl.range(
        part * scan.steps, tl.minimum((part + 1) * scan.steps, tiles), num_stages=scan.STAGES
    ):
        first = (tiles - 1 - step if scan.REVERSED else step) * grid.COLUMNS
        at = _at(grid, row, first, (carry,))
        value = evaluate(BODY, arguments, at)[grid.POSITION]
        terms = combining.terms_of(value, at.row_mask & at.column_mask, scan.DTYPE, scan.COMBINER)
        if not scan.ONLY_TOTALS:
            running = scan.COMBINER.PAIR(carry, combining.running(terms, scan.COMBINER.PAIR, scan.REVERSED))
            compute(BODY, arguments, outputs, _at(grid, row, first, (running,)))
            for i in tl.static_range(len(stores)):
                store(stores[i], at, running)
        carry = scan.COMBINER.PAIR(carry, combining.along(terms, 1, scan.COMBINER.PAIR))
    if scan.ONLY_TOTALS:
        tl.store(scan.totals + row * scan.parts + part, carry, row < grid.rows)


@triton.jit
def ranked(
    BODY: tl.constexpr,
    arguments: tl.tuple,
    result: Operand,
    count: tl.tensor,
    MOST: tl.constexpr,
    LARGEST: tl.constexpr,
    grid: Ordered,
) -> None:
    """Writes the positions of each row's `count` largest or smallest terms. The first of equals wins."""
    at = _at(grid, _rows(grid, tl.program_id(0).to(grid.rows.dtype)), 0, ())
    terms = evaluate(BODY, arguments, at)[grid.POSITION]
    keys = _keys(terms)
    lowest = tl.full([grid.ROWS, grid.COLUMNS], keys.dtype.get_int_min_value(), keys.dtype)
    keys = tl.where(at.column_mask, keys if LARGEST else ~keys, lowest)
    places = tl.broadcast(tl.arange(0, grid.COLUMNS)[None, :], keys)[0]
    rank, found = tl.arange(0, MOST)[None, :], tl.full([grid.ROWS, MOST], 0, tl.int32)
    for step in range(count):
        is_best = keys == combining.along(keys, 1, fn.maximum)
        best = combining.along(tl.where(is_best, places, grid.COLUMNS), 1, fn.minimum)
        found = tl.where(rank == step, best, found)
        keys = tl.where(places == best, lowest, keys)
        if not terms.dtype.is_floating():  # an integer's own key can be the lowest
            places = tl.where(places == best, grid.COLUMNS, places)
    check(BODY, arguments, at)
    coords = at.coords[: len(grid.row_divisors) + 1] + (rank,)
    store(result, At(0, coords, at.row_mask, rank < count, ()), found)


@triton.jit
def _keys(value: tl.tensor) -> tl.tensor:
    """Signed integers in the values' order. As in torch, NaN is the largest, and the two zeros are equal."""
    KEY: tl.constexpr = tl.int64 if value.dtype.primitive_bitwidth == 64 else tl.int32
    if value.dtype.is_floating():
        size = tl.abs(value).to(KEY, bitcast=True)
        nan = tl.full([], KEY.get_int_max_value() - 1, KEY)  # so that not even its complement is the lowest
        return tl.where(value != value, nan, tl.where(value < 0, 0 - size, size))
    else:
        return value.to(KEY)


@triton.jit
def _rows(grid: Ordered, tile: tl.tensor) -> tl.tensor:
    return (tile * grid.ROWS + tl.arange(0, grid.ROWS))[:, None]


@triton.jit
def _at(grid: Ordered, row: tl.tensor, first: tl.tensor, held: tl.tuple) -> At:
    column = first + tl.arange(0, grid.COLUMNS).to(row.dtype)[None, :]
    coords = coordinates(row, grid.row_divisors, 0) + coordinates(column, grid.column_divisors, 0)
    # Rounding down changes nothing, but shows Triton that a mask holds for whole vectors.
    rows, columns = (
        grid.rows // grid.ROW_UNIT * grid.ROW_UNIT,
        grid.columns // grid.COLUMN_UNIT * grid.COLUMN_UNIT,
    )
    return At(0, coords, row < rows, column < columns, held)
