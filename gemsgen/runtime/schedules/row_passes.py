"""One pass of the schedule in `rows.py` over a tile of rows: at once, or streamed a few columns at a time."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..arithmetic import functions as fn
from ..lang import tl, triton
from . import combining
from .access import At, check, compute, evaluate, store_all, sum_of
from .pointwise import coordinates


class Space(NamedTuple):
    """A body with its arguments, and the shape over which it runs. All spaces have the same rows."""

    BODY: Any
    arguments: Any
    # The inputs that are the same at each step of a loop, and so are loaded before it: those of a row if the
    # rows are streamed, and those of a column if a program takes several tiles. They follow the statistics in
    # `At.held`.
    steady: Any
    columns: Any
    column_divisors: Any  # a `Divisor` for each dimension that makes up the columns, except the slowest
    row_divisors: Any  # the same for the rows
    edge: Any  # an `Edge` if the rows do not start and end with whole vectors
    ROWS: Any  # of a tile; the same in all spaces
    COLUMNS: Any
    TILES: Any  # how many tiles side by side hold the rows, unless those are streamed
    COLUMN_UNIT: Any  # the elements of a vector along the columns
    ROW_UNIT: Any
    GROUP: Any  # how many columns a thread combines first, if a tile has one row
    STAGES: Any  # if above 0, the rows are streamed, with this many tiles' loads in flight


class Edge(NamedTuple):
    """The few elements of a streamed row that come before its first aligned vector and after its last."""

    space: Any  # the same space without vectors, and with a column for each group of the other's columns
    strides: Any  # these and `start` give the offset of a row in a tensor whose vectors are to be aligned
    start: Any
    SEALED: Any = 0  # see `launch/arguments.py`


class Reduce(NamedTuple):
    """Says that a pass reduces some of its body's values along the rows."""

    STATISTIC: Any  # its position in `At.held`
    POSITIONS: Any  # of the values, which are added up to give a term
    COMBINER: Any
    IS_FIRST: Any  # no earlier reduction has contributed to the statistic
    # For "sum_exp" of `x - peak`, where the same pass finds the peak. The body then reads the peak as 0, and
    # the sum is kept relative to the running maximum of `x`.
    ONLINE: Any


class Pass(NamedTuple):
    outputs: Any  # the operands that it writes element by element
    edge_outputs: Any  # the same for the space's edge
    reductions: Any
    SPACE: Any  # a position in `spaces`
    REVERSED: Any  # a streamed pass starts at the end, where the pass before it has left the cache
    CHECKS: Any  # it is its space's last pass, so all the body's indices are final


@triton.jit
def rows_at(space: Space, count: tl.tensor, batch: tl.tensor, tile: tl.tensor, held: tl.tuple) -> At:
    """A tile's rows, without columns. An operand's coordinates are those of the rows, then of the columns."""
    always = tl.full([], 1, tl.int1)
    if space.ROWS == 1:  # all that belongs to the row is then a scalar, which a thread handles once
        row, mask = tile, always
    else:
        row = (tile * space.ROWS + tl.arange(0, space.ROWS))[:, None]
        # Rounding down changes nothing, but shows Triton that a mask holds for whole vectors.
        mask = row < count // space.ROW_UNIT * space.ROW_UNIT
    return At(row, coordinates(batch * count + row, space.row_divisors, 0), mask, always, held)


@triton.jit
def columns_at(space: Space, rows: At, start: tl.tensor, count: tl.tensor, head: tl.tensor) -> At:
    """The tile from `start` on, of the `count` columns that follow the first `head`."""
    left = count // space.COLUMN_UNIT * space.COLUMN_UNIT - start  # which Triton can see is whole vectors
    places = tl.arange(0, space.COLUMNS).to(space.columns.dtype)[None, :]
    coords = rows.coords + coordinates(head + start + places, space.column_divisors, 0)
    firsts = tl.arange(0, space.COLUMNS // space.COLUMN_UNIT).to(places.dtype)[None, :] * space.COLUMN_UNIT
    first_coords = rows.coords + coordinates(head + start + firsts, space.column_divisors, 0)
    vectors = At(0, first_coords, rows.row_mask, firsts < left, ())
    return At(0, coords, rows.row_mask, places < left, rows.held, 0, vectors)


@triton.jit
def tile_at(space: Space, rows: At, held: tl.tuple, TILE: tl.constexpr) -> At:
    """One of the tiles that hold the rows whole. Only the last can have columns to spare."""
    count = space.columns if TILE == space.TILES - 1 else tl.full([], 2**30, space.columns.dtype)
    rows = At(rows.index, rows.coords, rows.row_mask, rows.column_mask, rows.held + held)
    return columns_at(space, rows, TILE * space.COLUMNS, count, 0)


@triton.jit
def whole(space: Space, this: Pass, rows: At, steady: tl.tuple) -> tl.tuple:
    """Makes a pass over rows in registers. Returns each tile's values, and the terms of each reduction."""
    tiles = ()  # type: tl.tuple
    for i in tl.static_range(space.TILES):
        tiles = tiles + (evaluate(space.BODY, space.arguments, tile_at(space, rows, steady[i], i)),)
    terms = ()  # type: tl.tuple
    for i in tl.static_range(space.TILES):  # the stores come last, as Triton merges no loads across a store
        at = tile_at(space, rows, steady[i], i)
        store_all(this.outputs, at, tiles[i])
        if this.CHECKS:
            check(space.BODY, space.arguments, at)
        own = _terms(space, this.reductions, tiles[i], at)
        terms = own if i == 0 else _paired(this.reductions, terms, own)
    return tiles, terms


@triton.jit
def streamed(space: Space, this: Pass, rows: At, steady: tl.tuple) -> tl.tuple:
    """Makes a pass over rows that are wider than a tile. Returns partial results for each reduction."""
    rows = At(rows.index, rows.coords, rows.row_mask, rows.column_mask, rows.held + steady[0])
    results = ()  # type: tl.tuple
    peaks = ()  # type: tl.tuple
    for i in tl.static_range(len(this.reductions)):
        like = rows.held[this.reductions[i].STATISTIC]
        start = combining.identity(
            space.ROWS, space.COLUMNS // space.GROUP, like.dtype, this.reductions[i].COMBINER
        )
        results = results + (start,)
        peaks = peaks + (tl.full(start.shape, float("-inf") if this.reductions[i].ONLINE else 0, like.dtype),)
    head = tl.full([], 0, space.columns.dtype)
    if len(space.edge) > 0:
        head, edge = _edge_at(space, rows)
        few = compute(space.BODY, space.edge.space.arguments, this.edge_outputs, edge, this.CHECKS)
        results, peaks = _accumulated(space.edge.space, this.reductions, results, peaks, few, edge)
    steps = (space.columns - head + (space.COLUMNS - 1)) // space.COLUMNS
    for step in tl.range(steps, num_stages=space.STAGES):
        first = (steps - 1 - step if this.REVERSED else step) * space.COLUMNS
        at = columns_at(space, rows, first, space.columns - head, head)
        values = compute(space.BODY, space.arguments, this.outputs, at, this.CHECKS)
        results, peaks = _accumulated(space, this.reductions, results, peaks, values, at)
    finished = ()  # type: tl.tuple
    for i in tl.static_range(len(this.reductions)):
        if this.reductions[i].ONLINE:
            peak = combining.along(peaks[i], 1, fn.maximum)
            finished = finished + (results[i] * combining.small_exp(peaks[i] - peak),)
        else:
            finished = finished + (results[i],)
    return finished


@triton.jit
def _edge_at(space: Space, rows: At) -> tl.tuple:
    """The number of elements before the row's first aligned vector, and the tile of the row's edge."""
    offset = space.edge.start
    for dim in tl.static_range(len(rows.coords)):
        offset = offset + rows.coords[dim] * space.edge.strides[dim]
    head = (0 - offset) & (space.COLUMN_UNIT - 1)
    inner = (space.columns - head) // space.COLUMN_UNIT * space.COLUMN_UNIT
    places = tl.arange(0, space.edge.space.COLUMNS).to(space.columns.dtype)[None, :]
    column = tl.where(places < head, places, places + inner)
    return head, At(0, rows.coords + (column,), rows.row_mask, places < space.columns - inner, rows.held)


@triton.jit
def _paired(reductions: tl.tuple, terms: tl.tuple, others: tl.tuple) -> tl.tuple:
    paired = ()  # type: tl.tuple
    for i in tl.static_range(len(reductions)):
        paired = paired + (reductions[i].COMBINER.PAIR(terms[i], others[i]),)
    return paired


@triton.jit
def _accumulated(
    space: Space, reductions: tl.tuple, results: tl.tuple, peaks: tl.tuple, values: tl.tuple, at: At
) -> tl.tuple:
    """Adds one tile of a streamed pass to the partial results."""
    terms = _terms(space, reductions, values, at)
    new_results = ()  # type: tl.tuple
    new_peaks = ()  # type: tl.tuple
    for i in tl.static_range(len(reductions)):
        if reductions[i].ONLINE:
            result, peak = _online(space, values[reductions[i].POSITIONS[0]], results[i], peaks[i], at)
        else:
            result, peak = reductions[i].COMBINER.PAIR(results[i], terms[i]), peaks[i]
        new_results, new_peaks = new_results + (result,), new_peaks + (peak,)
    return new_results, new_peaks


@triton.jit
def _online(space: Space, x: tl.tensor, sums: tl.tensor, peaks: tl.tensor, at: At) -> tl.tuple:
    """Adds to sums of `exp(x - peak)`, each of which has its own running peak, so that no thread waits."""
    x = _grouped(space, x.to(sums.dtype), at, float("-inf"))
    new_peaks = fn.maximum(peaks, _folded(space, x, at, fn.maximum, float("-inf")))
    shift = tl.where(new_peaks == float("-inf"), 0, new_peaks)
    spread = shift if space.GROUP == 1 else tl.expand_dims(shift, 2 if space.COLUMN_UNIT > 1 else 1)
    added = _folded(space, combining.small_exp(x - spread), at, combining.add, 0)
    return tl.fma(sums, combining.small_exp(peaks - shift), added), new_peaks


@triton.jit
def _terms(space: Space, reductions: tl.tuple, values: tl.tuple, at: At) -> tl.tuple:
    """For each reduction, a tile with one term for each group of columns."""
    terms = ()  # type: tl.tuple
    for i in tl.static_range(len(reductions)):
        value = sum_of(values, reductions[i].POSITIONS).to(at.held[reductions[i].STATISTIC].dtype)
        if reductions[i].COMBINER.EXPONENTIATES:
            value = combining.small_exp(value)
        identity = combining.identity(1, 1, value.dtype, reductions[i].COMBINER)
        grouped = _grouped(space, value, at, identity)
        terms = terms + (_folded(space, grouped, at, reductions[i].COMBINER.PAIR, identity),)
    return terms


# A thread first combines each group of its own columns. That leaves fewer running results to keep, and a
# vector of columns needs only one test of whether it exists. Between them, the next two functions put the
# identity wherever the tile has no element.


@triton.jit
def _grouped(space: Space, value: tl.tensor, at: At, identity: tl.tensor) -> tl.tensor:
    tile = tl.broadcast(value, tl.full([space.ROWS, space.COLUMNS], 0, tl.int1))[0]
    if space.GROUP == 1:
        return tl.where(at.column_mask, tile, identity)
    elif space.COLUMN_UNIT > 1:
        return tl.reshape(tile, [1, space.COLUMNS // space.GROUP, space.GROUP])
    else:  # without vectors, neighbouring columns are in different threads
        return tl.reshape(
            tl.where(at.column_mask, tile, identity), [1, space.GROUP, space.COLUMNS // space.GROUP]
        )


@triton.jit
def _folded(space: Space, grouped: tl.tensor, at: At, PAIR: tl.constexpr, identity: tl.tensor) -> tl.tensor:
    if space.GROUP == 1:
        return grouped
    elif space.COLUMN_UNIT > 1:
        return tl.where(at.vectors.column_mask, combining.along(grouped, 2, PAIR, False), identity)
    else:
        return combining.along(grouped, 1, PAIR, False)
