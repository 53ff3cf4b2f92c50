"""Finds the points of a contraction that a tile covers: its rows, and its vectors of units."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from recurro.engines.cpu.contraction.schedule import Tiling
from recurro.engines.cpu.kernel.accesses import Accesses
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.llvm.indexes import greater, lesser, quotient
from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.ir.dims import Symbol
from recurro.lower.kernels import Contraction
from recurro.lower.offsets import points, unravel
from recurro.lower.scalar import extent, new_axis


class TilePlaces:
    """Maps the numbers of tiles and panels to points. Rows count in row-major order of the row axes."""

    def __init__(self, frame: Frame, kernel: Contraction, tiling: Tiling) -> None:
        self._code, self._accesses, self._kernel, self._tiling = frame.code, Accesses(frame), kernel, tiling
        self._frame = frame

    @property
    def row_count(self) -> Index:
        return self._frame.index(points(self._kernel.rows))

    @property
    def tiles_overlap(self) -> bool:
        """Whether the last tile steps back into the one before it."""
        rows = self.row_count
        return isinstance(rows, int) and rows % self._tiling.height != 0 and not self._tiling.shorter

    @property
    def repeated_lanes(self) -> int:
        """How many lanes of the last panel's vectors lie in the panel before it."""
        units, lanes = self._frame.index(extent(self._kernel.unit)), self._tiling.lanes
        if not isinstance(units, int) or units < self._tiling.width * lanes:
            return 0
        rest = units % (self._tiling.width * lanes)
        return lanes - rest if 0 < rest < lanes else 0

    def tiles(self, start: Index, stop: Index | None) -> Iterator[tuple[Index, Index, int]]:
        """Yields a tile's number, first row and height inside loops that together take the tiles from `start`
        to `stop`, or just the one at `start`."""
        code, height, shorter, rows = self._code, self._tiling.height, self._tiling.shorter, self.row_count
        if not shorter and stop is None:
            yield start, self._first_row(start), height
            return
        stop = start + 1 if stop is None else stop
        if not shorter:
            with code.loop(start, stop, nonempty=True) as each:
                yield each.index, self._first_row(each.index), height
        elif isinstance(rows, int):
            tall = rows - -(-rows // height) * (height - 1)
            with code.loop(start, lesser(code, stop, tall)) as each:
                yield each.index, each.index * height, height
            with code.loop(greater(code, start, tall), stop) as each:
                yield each.index, each.index * (height - 1) + tall, height - 1
        else:
            tall_tiles = quotient(code, rows + (height - 1 - shorter[0]), height)
            with code.loop(start, lesser(code, stop, tall_tiles)) as each:
                yield each.index, each.index * height, height
            left = rows - tall_tiles * height
            for most, fewer in zip(shorter, (*shorter[1:], 0), strict=True):
                with code.when((code.value(stop) > tall_tiles) & (left <= most) & (left > fewer)):
                    yield tall_tiles, tall_tiles * height, most

    def rows(self, place: Point, first: Index, height: int) -> list[Point]:
        """Rows that would lie past the last one repeat it."""
        code, axes, count = self._code, self._kernel.rows, self.row_count
        if len(axes) <= 1 or (isinstance(first, int) and isinstance(count, int)):
            later = (
                first + n if isinstance(count, int) else lesser(code, first + n, count - 1)
                for n in range(1, height)
            )
            return [self.at(place, axes, row) for row in (first, *later)]
        rows, finest = [self.at(place, axes, first)], extent(axes[-1])
        if isinstance(finest, int) and finest % height == 0 and not self._tiling.shorter:
            return [rows[0].bind({axes[-1]: rows[0].indices[axes[-1]] + n}) for n in range(height)]
        for n in range(1, height):
            more = code.constant(1) if isinstance(count, int) else code.select(count > first + n, 1, 0)
            rows.append(self._advanced(rows[-1], more))
        return rows

    def vectors(self, row: Point, panel: Index) -> list[Point]:
        """The vectors of units that a panel covers in a row, as `panels_of` lays them out."""
        code, unit, lanes, width = self._code, self._kernel.unit, self._tiling.lanes, self._tiling.width
        units, vectors = self._frame.index(extent(unit)), []
        for n in range(width):
            first, tail = panel * (width * lanes) + n * lanes, None
            if isinstance(units, LlvmValue):
                first = lesser(code, first, (units - 1) & -lanes)
                tail = code.first_lanes(lesser(code, units - first, lanes), lanes)
            elif units < lanes:
                tail = code.first_lanes(units, lanes)
            elif ((units - 1) // (width * lanes) * width + n + 1) * lanes > units:
                first = lesser(code, first, units - lanes)
            vectors.append(row.along(unit, first, lanes, tail))
        return vectors

    def at(self, point: Point, axes: Sequence[Symbol], flat: Index) -> Point:
        """`point`, at position `flat` in the row-major order of `axes`."""
        position = new_axis("position", points(axes))
        there = point.bind({position: flat})
        index = unravel(position.dim, [extent(axis) for axis in axes])
        return point.bind({axis: self._accesses.index(n, there) for axis, n in zip(axes, index, strict=True)})

    def _first_row(self, tile: Index) -> Index:
        rows, height = self.row_count, self._tiling.height
        fits = isinstance(rows, LlvmValue) or rows % height == 0
        return tile * height if fits else lesser(self._code, tile * height, rows - height)

    def _advanced(self, row: Point, carry: LlvmValue) -> Point:
        """The row that lies `carry` rows on, which is 0 or 1. Counting saves a division for each axis."""
        code, (coarsest, *finer), indices = self._code, self._kernel.rows, {}
        for axis in reversed(finer):
            index = carry + row.indices[axis]
            wraps = index.equals(self._frame.index(extent(axis)))
            indices[axis], carry = code.select(wraps, 0, index), code.select(wraps, 1, 0)
        return row.bind({**indices, coarsest: carry + row.indices[coarsest]})
