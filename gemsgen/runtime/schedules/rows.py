"""The schedule in which a program has whole rows, so that it can reduce them and go on with the results.

A *row* is all the terms of one element of a statistic, whichever dimensions they lie along. A program makes
several *passes* over its rows. Each runs a body, and can read the statistics that earlier passes have left in
registers. If a tile holds the rows whole, the passes load the same addresses and Triton merges those loads,
so the rows stay in registers too. Wider rows are streamed, a tile at a time.

`planning/row_launch.py` makes the named tuples below. Their fields in capitals are compile-time constants.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..arithmetic import functions as fn
from ..lang import tl, triton
from . import combining
from .access import At, compute, store, sum_of
from .pointwise import divide


class Rows(NamedTuple):
    """The rows of a launch. They come in batches, and no program has rows of two batches."""

    count: Any  # of one batch
    programs: Any  # for one batch; if there are totals, each takes every `programs`-th tile
    ROWS: Any  # of a tile
    STAGES: Any  # how many tiles' loads are in flight at once


class Space(NamedTuple):
    """A body with its arguments, and the shape over which it runs. All spaces have the same rows."""

    BODY: Any
    arguments: Any
    columns: Any
    column_divisors: Any  # a `Divisor` for each dimension that makes up the columns, except the slowest
    row_divisors: Any  # the same for the rows
    COLUMNS: Any  # of a tile
    COLUMN_UNIT: Any  # the fastest of those dimensions is a multiple of this
    ROW_UNIT: Any
    STAGES: Any  # if above 0, the rows are streamed, with this many tiles' loads in flight


class Reduce(NamedTuple):
    """Says that a pass reduces some of its body's values along the rows."""

    STATISTIC: Any  # its position in `At.statistics`
    POSITIONS: Any  # of the values, which are added up to give a term
    COMBINER: Any
    IS_FIRST: Any  # no earlier reduction has contributed to the statistic
    # For "sum_exp" of `x - peak`, where the same pass finds the peak. The body then reads the peak as 0, and
    # the sum is kept relative to the running maximum of `x`.
    ONLINE: Any


class Pass(NamedTuple):
    outputs: Any  # the operands that it writes element by element
    reductions: Any
    SPACE: Any  # a position in `spaces`
    REVERSED: Any  # a streamed pass starts at the end, where the pass before it has left the cache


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
    DTYPE: Any


@triton.jit
def rows(spaces: tl.tuple, passes: tl.tuple, statistics: tl.tuple, totals: tl.tuple, grid: Rows) -> None:
    program = tl.program_id(0).to(grid.count.dtype)
    batch = program // grid.programs
    first = program - batch * grid.programs
    sums = ()  # type: tl.tuple
    for i in tl.static_range(len(totals)):
        sums = sums + (tl.full([grid.ROWS, spaces[totals[i].SPACE].COLUMNS], 0, totals[i].DTYPE),)
    if len(totals) == 0:
        _all_passes(spaces, passes, statistics, totals, grid, batch, first, sums)
    else:
        tiles = (grid.count + (grid.ROWS - 1)) // grid.ROWS
        for tile in tl.range(first, tiles, grid.programs, num_stages=grid.STAGES):
            sums = _all_passes(spaces, passes, statistics, totals, grid, batch, tile, sums)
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
    sums: tl.tuple,
) -> tl.tuple:
    """Does all the work on one tile of rows, and returns the new running sums of `totals`."""
    row = tile * grid.ROWS + tl.arange(0, grid.ROWS)
    held = ()  # type: tl.tuple
    for i in tl.static_range(len(statistics)):
        held = held + (tl.full([grid.ROWS, 1], 0, statistics[i].DTYPE),)
    for p in tl.static_range(len(passes)):
        at = _rows_at(spaces[passes[p].SPACE], grid, batch, row, held)
        if spaces[passes[p].SPACE].STAGES > 0:
            results = _streamed(spaces[passes[p].SPACE], passes[p], at)
        else:
            at = _columns_at(spaces[passes[p].SPACE], at, 0)
            values = compute(
                spaces[passes[p].SPACE].BODY, spaces[passes[p].SPACE].arguments, passes[p].outputs, at
            )
            results = _terms(passes[p].reductions, values, at)
            sums = _added(totals, sums, values, at, p)
        for i in tl.static_range(len(passes[p].reductions)):
            held = _updated(held, passes[p].reductions[i], results[i])
    for i in tl.static_range(len(statistics)):
        _finish(statistics[i], _rows_at(spaces[statistics[i].SPACE], grid, batch, row, held), held[i])
    return sums


@triton.jit
def _streamed(space: Space, this: Pass, rows_at: At) -> tl.tuple:
    """Makes a pass over rows that are wider than a tile. Returns a tile of partial results for each reduction."""
    ROWS: tl.constexpr = rows_at.row_mask.shape[0]
    results = ()  # type: tl.tuple
    peaks = ()  # type: tl.tuple
    for i in tl.static_range(len(this.reductions)):
        like = rows_at.statistics[this.reductions[i].STATISTIC]
        results = results + (
            combining.identity(ROWS, space.COLUMNS, like.dtype, this.reductions[i].COMBINER),
        )
        peaks = peaks + (tl.full([ROWS, 1], float("-inf") if this.reductions[i].ONLINE else 0, like.dtype),)
    steps = (space.columns + (space.COLUMNS - 1)) // space.COLUMNS
    for step in tl.range(steps, num_stages=space.STAGES):
        at = _columns_at(space, rows_at, (steps - 1 - step if this.REVERSED else step) * space.COLUMNS)
        values = compute(space.BODY, space.arguments, this.outputs, at)
        results, peaks = _accumulated(this.reductions, results, peaks, values, at)
    finished = ()  # type: tl.tuple
    for i in tl.static_range(len(this.reductions)):
        if this.reductions[i].ONLINE:  # as inf - inf is NaN, so is the sum of a row with an infinite peak
            finished = finished + (results[i] + (peaks[i] - peaks[i]),)
        else:
            finished = finished + (results[i],)
    return finished


@triton.jit
def _accumulated(
    reductions: tl.tuple, results: tl.tuple, peaks: tl.tuple, values: tl.tuple, at: At
) -> tl.tuple:
    """Adds one tile of a streamed pass to the partial results."""
    terms = _terms(reductions, values, at)
    new_results = ()  # type: tl.tuple
    new_peaks = ()  # type: tl.tuple
    for i in tl.static_range(len(reductions)):
        if reductions[i].ONLINE:
            x = values[reductions[i].POSITIONS[0]].to(results[i].dtype)
            x = tl.where(at.row_mask & at.column_mask, x, float("-inf"))
            peak = fn.maximum(peaks[i], combining.along(x, 1, fn.maximum))
            shift = tl.where(peak == float("-inf"), 0, peak)
            shrink = tl.broadcast_to(combining.small_exp(peaks[i] - shift), x.shape)
            result = tl.fma(results[i], shrink, combining.small_exp(x - shift))
        else:
            peak, result = peaks[i], reductions[i].COMBINER.PAIR(results[i], terms[i])
        new_results, new_peaks = new_results + (result,), new_peaks + (peak,)
    return new_results, new_peaks


@triton.jit
def _terms(reductions: tl.tuple, values: tl.tuple, at: At) -> tl.tuple:
    terms = ()  # type: tl.tuple
    for i in tl.static_range(len(reductions)):
        value, like = sum_of(values, reductions[i].POSITIONS), at.statistics[reductions[i].STATISTIC]
        mask = at.row_mask & at.column_mask
        terms = terms + (combining.terms_of(value, mask, like.dtype, reductions[i].COMBINER),)
    return terms


@triton.jit
def _updated(held: tl.tuple, reduction: Reduce, terms: tl.tensor) -> tl.tuple:
    """The statistics, after a tile of terms has been reduced into one of them."""
    value = combining.along(terms, 1, reduction.COMBINER.PAIR)
    if not reduction.IS_FIRST:
        value = reduction.COMBINER.PAIR(held[reduction.STATISTIC], value)
    updated = ()  # type: tl.tuple
    for i in tl.static_range(len(held)):
        updated = updated + (value if i == reduction.STATISTIC else held[i],)
    return updated


@triton.jit
def _added(totals: tl.tuple, sums: tl.tuple, values: tl.tuple, at: At, PASS: tl.constexpr) -> tl.tuple:
    """Adds a tile to this pass's running sums. A column that does not exist is never stored, so needs no mask."""
    added = ()  # type: tl.tuple
    for i in tl.static_range(len(totals)):
        if totals[i].PASS == PASS:
            value = sum_of(values, totals[i].partials.positions[0]).to(sums[i].dtype)
            added = added + (sums[i] + (value if sums[i].shape[0] == 1 else tl.where(at.row_mask, value, 0)),)
        else:
            added = added + (sums[i],)
    return added


@triton.jit
def _finish(statistic: Statistic, at: At, value: tl.tensor) -> None:
    if statistic.CHECKS:
        tl.device_assert(value >= 0, "an index of one_hot or gather is out of range")
    for i in tl.static_range(len(statistic.stores)):
        store(statistic.stores[i], at, value)


@triton.jit
def _store_total(total: Total, space: Space, sums: tl.tensor, program: tl.tensor) -> None:
    column = tl.arange(0, space.COLUMNS)[None, :]
    mask = column < space.columns // space.COLUMN_UNIT * space.COLUMN_UNIT
    at = At(column, (column, program), tl.full([1, 1], 1, tl.int1), mask, ())
    store(total.partials, at, combining.along(sums, 0, combining.add))


@triton.jit
def _rows_at(space: Space, grid: Rows, batch: tl.tensor, row: tl.tensor, held: tl.tuple) -> At:
    """The tile of one column. An operand's coordinates are those of the rows, and then those of the columns."""
    coords = _coordinates(batch * grid.count + row, space.row_divisors, space.ROW_UNIT, 1)
    # Rounding down changes nothing, but shows Triton that a mask holds for whole vectors.
    mask = row[:, None] < grid.count // space.ROW_UNIT * space.ROW_UNIT
    return At(row, coords, mask, tl.full([1, 1], 1, tl.int1), held)


@triton.jit
def _columns_at(space: Space, at: At, start: tl.tensor) -> At:
    column = start + tl.arange(0, space.COLUMNS).to(space.columns.dtype)
    coords = at.coords + _coordinates(column, space.column_divisors, space.COLUMN_UNIT, 0)
    mask = column[None, :] < space.columns // space.COLUMN_UNIT * space.COLUMN_UNIT
    return At(at.index, coords, at.row_mask, mask, at.statistics)


@triton.jit
def _coordinates(
    index: tl.tensor, divisors: tl.tuple, UNIT: tl.constexpr, NEW_AXIS: tl.constexpr
) -> tl.tuple:
    """The coordinates of consecutive indices, fastest first. Runs of UNIT of them differ only in the first."""
    coords = ()  # type: tl.tuple
    for dim in tl.static_range(len(divisors)):
        quotient = tl.max_constancy(divide(index, divisors[dim]), UNIT)
        coords = coords + (tl.expand_dims(index - quotient * divisors[dim].size, NEW_AXIS),)
        index = quotient
    return coords + (tl.expand_dims(index, NEW_AXIS),)
