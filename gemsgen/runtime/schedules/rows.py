"""The schedule in which a program has whole rows, so that it can reduce them and go on with the results.

A *row* is all the terms of one element of a statistic, whichever dimensions they lie along. A program makes
several *passes* over its rows. Each runs a body, and can read the statistics that earlier passes have left in
registers. If a few tiles side by side hold the rows whole, the passes load the same addresses and Triton
merges those loads, so the rows stay in registers too. Wider rows are streamed, a tile at a time.

`planning/rows/launch.py` makes the named tuples here and in `row_passes.py`. Their fields in capitals are
compile-time constants.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..lang import tl, triton
from . import combining
from .access import At, load, store, sum_of
from .row_passes import Reduce, Space, rows_at, streamed, tile_at, whole


class Rows(NamedTuple):
    """The rows of a launch. They come in batches, and no program has rows of two batches."""

    count: Any  # of one batch
    programs: Any  # for one batch
    STAGES: Any  # if above 0, a program takes every `programs`-th tile, with this many tiles' loads in flight


class Statistic(NamedTuple):
    stores: Any  # the operands that it is written to, if any
    SPACE: Any  # the space whose coordinates those operands take
    DTYPE: Any
    CHECKS: Any  # as in `Combiner`


class Total(NamedTuple):
    """A sum down the rows, such as the gradient of a weight. Each program writes one partial sum."""

    partials: Any  # an `Operand` whose coordinates are the column and the program
    PASS: Any
    SPACE: Any
    TILE: Any  # a sum has a `Total` for each of the space's tiles
    DTYPE: Any


@triton.jit
def rows(spaces: tl.tuple, passes: tl.tuple, statistics: tl.tuple, totals: tl.tuple, grid: Rows) -> None:
    program = tl.program_id(0).to(grid.count.dtype)
    batch = program // grid.programs
    first = program - batch * grid.programs
    steady = ()  # type: tl.tuple
    for i in tl.static_range(len(spaces)):
        steady = steady + (_steady(spaces[i], rows_at(spaces[i], grid.count, batch, first, ())),)
    sums = ()  # type: tl.tuple
    for i in tl.static_range(len(totals)):
        sums = sums + (tl.full([spaces[0].ROWS, spaces[totals[i].SPACE].COLUMNS], 0, totals[i].DTYPE),)
    if grid.STAGES == 0:
        _all_passes(spaces, passes, statistics, totals, grid, batch, first, steady, sums)
    else:
        tiles = (grid.count + (spaces[0].ROWS - 1)) // spaces[0].ROWS
        for tile in tl.range(first, tiles, grid.programs, num_stages=grid.STAGES):
            sums = _all_passes(spaces, passes, statistics, totals, grid, batch, tile, steady, sums)
        for i in tl.static_range(len(totals)):
            _store_total(totals[i], spaces[totals[i].SPACE], sums[i], program)


@triton.jit
def _all_passes(
    spaces: tl.tuple,
    passes: tl.tuple,
    statistics: tl.tuple,
    totals: tl.tuple,
    grid: Rows,
    batch: tl.tensor,
    tile: tl.tensor,
    steady: tl.tuple,
    sums: tl.tuple,
) -> tl.tuple:
    """Does all the work on one tile of rows, and returns the new running sums of `totals`."""
    held = ()  # type: tl.tuple
    for i in tl.static_range(len(statistics)):
        held = held + (tl.full([] if spaces[0].ROWS == 1 else [spaces[0].ROWS, 1], 0, statistics[i].DTYPE),)
    for p in tl.static_range(len(passes)):
        at = rows_at(spaces[passes[p].SPACE], grid.count, batch, tile, held)
        if spaces[passes[p].SPACE].STAGES > 0:
            terms = streamed(spaces[passes[p].SPACE], passes[p], at, steady[passes[p].SPACE])
        else:
            values, terms = whole(spaces[passes[p].SPACE], passes[p], at, steady[passes[p].SPACE])
            sums = _added(totals, sums, values, at, p)
        for i in tl.static_range(len(passes[p].reductions)):
            held = _updated(held, passes[p].reductions[i], terms[i])
    for i in tl.static_range(len(statistics)):
        _finish(statistics[i], rows_at(spaces[statistics[i].SPACE], grid.count, batch, tile, ()), held[i])
    return sums


@triton.jit
def _steady(space: Space, rows: At) -> tl.tuple:
    """The values of the space's steady inputs, for each of its tiles."""
    tiles = ()  # type: tl.tuple
    for i in tl.static_range(space.TILES):
        tiles = tiles + (_loaded(space.steady, tile_at(space, rows, (), i)),)
    return tiles


@triton.jit
def _loaded(operands: tl.tuple, at: At) -> tl.tuple:
    values = ()  # type: tl.tuple
    for i in tl.static_range(len(operands)):
        values = values + (load(operands[i], at),)
    return values


@triton.jit
def _updated(held: tl.tuple, reduction: Reduce, terms: tl.tensor) -> tl.tuple:
    """The statistics, after a tile of terms has been reduced into one of them."""
    value = combining.along(terms, 1, reduction.COMBINER.PAIR)
    if len(held[reduction.STATISTIC].shape) == 0:
        value = tl.reduce(tl.reduce(value, 1, combining.add), 0, combining.add)  # makes one element a scalar
    if not reduction.IS_FIRST:
        value = reduction.COMBINER.PAIR(held[reduction.STATISTIC], value)
    updated = ()  # type: tl.tuple
    for i in tl.static_range(len(held)):
        updated = updated + (value if i == reduction.STATISTIC else held[i],)
    return updated


@triton.jit
def _added(totals: tl.tuple, sums: tl.tuple, values: tl.tuple, at: At, PASS: tl.constexpr) -> tl.tuple:
    """Adds a tile to this pass's running sums. Columns past the end are never stored, so need no mask."""
    added = ()  # type: tl.tuple
    for i in tl.static_range(len(totals)):
        if totals[i].PASS == PASS:
            value = sum_of(values[totals[i].TILE], totals[i].partials.positions[0]).to(sums[i].dtype)
            added = added + (sums[i] + tl.where(at.row_mask, value, 0),)
        else:
            added = added + (sums[i],)
    return added


@triton.jit
def _finish(statistic: Statistic, at: At, value: tl.tensor) -> None:
    if statistic.CHECKS:
        combining.check_index(value, at.row_mask)
    for i in tl.static_range(len(statistic.stores)):
        store(statistic.stores[i], at, value)


@triton.jit
def _store_total(total: Total, space: Space, sums: tl.tensor, program: tl.tensor) -> None:
    column = total.TILE * space.COLUMNS + tl.arange(0, space.COLUMNS)[None, :]
    mask = column < space.columns // space.COLUMN_UNIT * space.COLUMN_UNIT
    at = At(column, (column, program), tl.full([1, 1], 1, tl.int1), mask, ())
    store(total.partials, at, combining.along(sums, 0, combining.add))
