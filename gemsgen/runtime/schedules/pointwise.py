"""The schedules that visit each element once. Each is a kernel that runs an op's body on a tile.

`planning/pointwise/layout.py` chooses a schedule and fills in its last argument, `grid`, which is one of the
named tuples below. Their fields in capitals are compile-time constants.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..lang import tl, triton
from .access import At, compute


class Divisor(NamedTuple):
    """A size, and the constants that divide a number below 2**31 by it with a multiply and a shift."""

    size: Any
    multiplier: Any
    shift: Any


class Linear(NamedTuple):
    """Elements in order, as tiles of ROWS vectors of WIDTH elements each."""

    count: Any  # the number of elements; its type, int32 or int64, is that of every index
    head: Any  # elements before the first vector
    vectors: Any
    divisors: Any  # a `Divisor` for each dimension but the slowest
    ROWS: Any
    WIDTH: Any
    WHOLE: Any  # no vector crosses the end of the fastest dimension
    EDGES: Any  # there can be elements before the first vector or after the last


class Tiled(NamedTuple):
    """Tiles over two dimensions: the output's fastest as columns, and another as rows."""

    columns: Any
    rows: Any
    batch: Any  # the sizes of the other dimensions, except the slowest
    COLUMNS: Any
    ROWS: Any
    COLUMN_UNIT: Any  # `columns` is a multiple of this
    ROW_UNIT: Any


class Listed(NamedTuple):
    """For NAME_foreach: the elements of many dense tensors, each in order, as tiles of ROWS vectors."""

    table: Any  # a row for each item of the lists: its element count, first program, and addresses
    owners: Any  # for each program, the item that it works on
    PITCH: Any  # the length of a row of the table
    ROWS: Any
    WIDTH: Any


@triton.jit
def linear(BODY: tl.constexpr, arguments: tl.tuple, outputs: tl.tuple, grid: Linear) -> None:
    compute(BODY, arguments, outputs, _vectors(grid, tl.program_id(0)))
    if grid.EDGES:
        if tl.program_id(0) == 0:
            compute(BODY, arguments, outputs, _edges(grid))


@triton.jit
def tiled(BODY: tl.constexpr, arguments: tl.tuple, outputs: tl.tuple, grid: Tiled) -> None:
    # Rounding down changes nothing, but shows Triton that the masks hold for whole vectors.
    columns = grid.columns // grid.COLUMN_UNIT * grid.COLUMN_UNIT
    rows = grid.rows // grid.ROW_UNIT * grid.ROW_UNIT
    across = (columns + (grid.COLUMNS - 1)) // grid.COLUMNS
    down = (rows + (grid.ROWS - 1)) // grid.ROWS
    tile = tl.program_id(0).to(columns.dtype)
    rest = tile // (across * down)
    tile -= rest * (across * down)
    # A tile with few rows reads only part of each memory sector. The tiles below it read the rest, so they
    # run next, while the sector is still in the cache. Picked rows are then also read a strip at a time, and
    # a strip of a table stays in the cache where the whole table would not.
    if grid.ROWS < 16:
        right, below = tile // down, tile % down
    else:
        right, below = tile % across, tile // across
    column = (right * grid.COLUMNS + tl.arange(0, grid.COLUMNS))[None, :]
    row = (below * grid.ROWS + tl.arange(0, grid.ROWS))[:, None]
    coords = (column, row)  # type: tl.tuple
    for dim in tl.static_range(len(grid.batch)):
        coords = coords + (rest % grid.batch[dim],)
        rest = rest // grid.batch[dim]
    compute(BODY, arguments, outputs, At(tile, coords + (rest,), row < rows, column < columns, ()))


@triton.jit
def listed(BODY: tl.constexpr, arguments: tl.tuple, outputs: tl.tuple, grid: Listed) -> None:
    item = tl.load(grid.owners + tl.program_id(0))
    row = grid.table + item * grid.PITCH
    count, block = tl.load(row), tl.program_id(0) - tl.load(row + 1)
    vector = (block * grid.ROWS + tl.arange(0, grid.ROWS))[:, None]
    index = vector * grid.WIDTH + tl.arange(0, grid.WIDTH)[None, :]
    columns = tl.full([1, grid.WIDTH], 1, tl.int1)
    compute(BODY, arguments, outputs, At(index, (row + 2,), vector < count // grid.WIDTH, columns, (), item))
    if grid.WIDTH > 1:
        if (block == 0) & (count % grid.WIDTH != 0):
            rest = (count // grid.WIDTH * grid.WIDTH + tl.arange(0, grid.WIDTH))[:, None]
            edge = At(rest, (row + 2,), rest < count, tl.full([1, 1], 1, tl.int1), (), item)
            compute(BODY, arguments, outputs, edge)


@triton.jit
def _vectors(grid: Linear, block: tl.tensor) -> At:
    vector = (block.to(grid.count.dtype) * grid.ROWS + tl.arange(0, grid.ROWS))[:, None]
    lane = tl.arange(0, grid.WIDTH)[None, :]
    start = grid.head + vector * grid.WIDTH
    if grid.WHOLE:
        coords = coordinates(start, grid.divisors, lane)
    else:
        coords = coordinates(start + lane, grid.divisors, 0)
    return At(start + lane, coords, vector < grid.vectors, tl.full([1, grid.WIDTH], 1, tl.int1), ())


@triton.jit
def _edges(grid: Linear) -> At:
    """The tile of the few elements before the first vector and after the last.

    With these handled separately, each vector needs only one mask bit.
    """
    place = tl.arange(0, 2 * grid.WIDTH)[:, None]
    index = tl.where(place < grid.head, place, place + grid.vectors * grid.WIDTH)
    coords = coordinates(index, grid.divisors, 0)
    return At(index, coords, index < grid.count, tl.full([1, 1], 1, tl.int1), ())


@triton.jit
def coordinates(index: tl.tensor, divisors: tl.tuple, lane: tl.tensor) -> tl.tuple:
    """The coordinates of `index`, with `lane` added to the fastest."""
    coords = ()  # type: tl.tuple
    for dim in tl.static_range(len(divisors)):
        quotient = _divide(index, divisors[dim])
        coords = coords + (index - quotient * divisors[dim].size + (lane if dim == 0 else 0),)
        index = quotient
    return coords + (index + (lane if len(divisors) == 0 else 0),)


@triton.jit
def _divide(index: tl.tensor, divisor: Divisor) -> tl.tensor:
    if index.dtype.is_int64():
        return index // divisor.size
    else:
        return (tl.umulhi(index.to(tl.uint32), divisor.multiplier) >> divisor.shift).to(tl.int32)
