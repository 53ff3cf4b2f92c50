"""Writes the loops that take a contraction's tile over its batch, rows and panels, and its epilogue."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from recurro.engines.cpu.frame import Frame
from recurro.engines.cpu.indexes import greater, lesser, quotient
from recurro.engines.cpu.panels import panels_of
from recurro.engines.cpu.points import Point
from recurro.engines.cpu.scalars import ScalarEmitter
from recurro.engines.cpu.schedule_tiles import Tiling, choose_tiling
from recurro.engines.cpu.tiles import ProductWriter, zeros_for
from recurro.engines.cpu.writer import Index, Passes, Value
from recurro.ir.dims import Dim, Symbol, ceil_divide, provably_nonnegative
from recurro.lower.kernels import Contraction, sums_of
from recurro.lower.offsets import nominal, points, unravel
from recurro.lower.scalar import Sum, extent, new_axis

#: A kernel that takes longer than this looks for an interrupt after each panel.
_POLLED_CYCLES = 50_000_000


def emit_contraction(frame: Frame, kernel: Contraction) -> str:
    tiling = choose_tiling(kernel, frame.target)
    size = points((*kernel.batch, *kernel.rows, kernel.unit))
    parts = {
        "batch": points(kernel.batch),
        "rows": ceil_divide(points(kernel.rows), tiling.height),
        "panels": tiling.panels(extent(kernel.unit)),
    }
    frame.spread(parts[tiling.split], size * max(1, int(16 * tiling.cycles_per_point)) // 16)
    polls = not isinstance(size, int) or size * tiling.cycles_per_point > _POLLED_CYCLES
    ContractionWriter(frame, kernel, tiling).write(
        kernel.batch, shared=True, polls=polls and tiling.block > 1
    )
    return str(tiling)


class ContractionWriter:
    """Making one packs the weights."""

    def __init__(self, frame: Frame, kernel: Contraction, tiling: Tiling) -> None:
        self._frame, self._code, self._kernel, self._tiling = frame, frame.code, kernel, tiling
        self._scalars = ScalarEmitter(frame, fused=True)
        self._sums = sums_of(kernel.scalars)
        self._panels = [panels_of(kernel, term, tiling) for term in kernel.products]
        self._weights = [frame.packed(panels.packing) for panels in self._panels]
        self._zeros = [zeros_for(frame, term) for term in kernel.products]

    def write(
        self, batch: Sequence[Symbol], *, shared: bool, polls: bool = False, backwards: Value | None = None
    ) -> None:
        """Loops over `batch`; the frame binds the kernel's other batch axes. If `shared`, this thread does
        only its part. Where `backwards` holds it takes the panels in reverse, to meet those still cached."""
        code, tiling, rows = self._code, self._tiling, points(self._kernel.rows)

        def part(name: str, count: Dim) -> tuple[Index, Index, bool]:
            if shared and tiling.split == name and isinstance(self._frame.threads, Value):
                return (*self._frame.share(self._index(count)), False)
            return 0, self._index(count), provably_nonnegative(count - 1)

        first_member, end_member, some_members = part("batch", points(batch))
        first_tile, end_tile, some_tiles = part("rows", ceil_divide(rows, tiling.height))
        first_panel, end_panel, some_panels = part("panels", tiling.panels(extent(self._kernel.unit)))
        block = tiling.block if isinstance(end_panel, Value) or end_panel > 1 else 1 << 40
        with (
            code.loop(first_member, end_member, nonempty=some_members) as member,
            code.loop(first_tile, end_tile, block, nonempty=some_tiles) as tiles,
            code.loop(first_panel, end_panel, nonempty=some_panels) as each,
        ):
            panel = each.index
            if backwards is not None and isinstance(panel, Value):
                panel = code.select(backwards, first_panel + end_panel - 1 - panel, panel)
            place = self._unravelled(Point(), batch, member.index)
            stop = None if block == 1 else lesser(code, tiles.index + block, end_tile)
            for first_row, height in self._row_tiles(tiles.index, stop):
                self._tile(place, panel, first_row, height)
            if polls:
                self._frame.poll()

    def _row_tiles(self, start: Index, stop: Index | None) -> Iterator[tuple[Index, int]]:
        """Yields a first row and a height inside loops that together take the tiles from `start` to `stop`,
        or just the one at `start`."""
        code, height, shorter = self._code, self._tiling.height, self._tiling.shorter
        rows = self._index(points(self._kernel.rows))
        if not shorter:
            with (
                nullcontext(Passes([], start))
                if stop is None
                else code.loop(start, stop, nonempty=True) as each
            ):
                fits = isinstance(rows, Value) or rows % height == 0
                yield (
                    each.index * height if fits else lesser(code, each.index * height, rows - height),
                    height,
                )
            return
        stop = start + 1 if stop is None else stop
        if isinstance(rows, int):
            tall = rows - -(-rows // height) * (height - 1)
            with code.loop(start, lesser(code, stop, tall)) as each:
                yield each.index * height, height
            with code.loop(greater(code, start, tall), stop) as each:
                yield each.index * (height - 1) + tall, height - 1
        else:
            tall_tiles = quotient(code, rows + (height - 1 - shorter[0]), height)
            with code.loop(start, lesser(code, stop, tall_tiles)) as each:
                yield each.index * height, height
            left = rows - tall_tiles * height
            for most, fewer in zip(shorter, (*shorter[1:], 0), strict=True):
                with code.when((code.value(stop) > tall_tiles) & (left <= most) & (left > fewer)):
                    yield tall_tiles * height, most

    def _tile(self, place: Point, panel: Index, first_row: Index, height: int) -> None:
        code, tiling = self._code, self._tiling
        rows = self._rows(place, first_row, height)
        vectors = [vector for row in rows for vector in self._vectors(row, panel)]
        totals = {
            x: [code.splat(v, tiling.lanes) for v in self._scalars.values(x.start, vectors)]
            for x in self._sums
        }
        numbered = {x.number: totals[x] for x in self._sums}
        for term, panels, weights, zeros in zip(
            self._kernel.products, self._panels, self._weights, self._zeros, strict=True
        ):
            cells = [(number, n) for n in range(len(vectors)) for number in term.weights]
            chains = tiling.chains(len(cells), len(vectors) * len(self._sums), nominal(points(term.axes)))
            start = self._scalars.accesses.address(
                self._frame.pointer(weights), weights.dtype, panels.start, place.bind({panels.panel: panel})
            )
            results = ProductWriter(self._frame, term, zeros, chains).add(
                rows, start, [numbered[s][n] for s, n in cells]
            )
            for (number, n), result in zip(cells, results, strict=True):
                numbered[number][n] = result
        if tiling.direct:
            self._finish(vectors, totals)
        else:
            self._finish_by_rows(place, panel, first_row, height, totals)

    def _finish(self, vectors: Sequence[Point], totals: dict[Sum, list[Value]]) -> None:
        for x, values in totals.items():
            for vector, value in zip(vectors, values, strict=True):
                vector.known[x] = value
        for n in range(0, len(vectors), self._tiling.interleaved):
            self._scalars.store(self._kernel.stores, vectors[n : n + self._tiling.interleaved])

    def _finish_by_rows(
        self, place: Point, panel: Index, first_row: Index, height: int, totals: dict[Sum, list[Value]]
    ) -> None:
        code, lanes, width = self._code, self._tiling.lanes, self._tiling.width
        spilled = {x: code.stack(x.dtype, height * width * lanes) for x in totals}
        for x, values in totals.items():
            for n, value in enumerate(values):
                code.store(value, code.at(spilled[x], n * lanes, x.dtype))
        rows = self._index(points(self._kernel.rows))
        count = height if isinstance(rows, int) else lesser(code, rows - first_row, height)
        with code.loop(0, count, nonempty=True) as each:
            row = self._unravelled(place, self._kernel.rows, first_row + each.index)
            lines = {x: code.at(spilled[x], each.index * (width * lanes), x.dtype) for x in totals}
            reloaded = {
                x: [code.load(code.at(lines[x], n * lanes, x.dtype), x.dtype, lanes) for n in range(width)]
                for x in totals
            }
            self._finish(self._vectors(row, panel), reloaded)

    def _rows(self, place: Point, first: Index, height: int) -> list[Point]:
        """Rows that would lie past the last one repeat it."""
        code, axes = self._code, self._kernel.rows
        count = points(axes)
        if len(axes) <= 1:
            last = None if isinstance(count, int) else self._index(count - 1)
            indices = (
                first + n if last is None or n == 0 else lesser(code, first + n, last) for n in range(height)
            )
            return [self._unravelled(place, axes, index) for index in indices]
        rows = [self._unravelled(place, axes, first)]
        finest = extent(axes[-1])
        for n in range(1, height):
            if isinstance(first, int) and isinstance(count, int):
                rows.append(self._unravelled(place, axes, first + n))
            elif (
                isinstance(count, int)
                and isinstance(finest, int)
                and finest % height == 0
                and not self._tiling.shorter
            ):
                rows.append(rows[0].bind({axes[-1]: rows[0].indices[axes[-1]] + n}))
            else:
                more = (
                    code.constant(1)
                    if isinstance(count, int)
                    else code.select(code.value(first + n) < self._index(count), 1, 0)
                )
                rows.append(self._advanced(rows[-1], more))
        return rows

    def _advanced(self, row: Point, carry: Value) -> Point:
        """The row that lies `carry` rows on, which is 0 or 1. Counting saves a division for each axis."""
        code, indices = self._code, {}
        for axis in reversed(self._kernel.rows[1:]):
            index = carry + row.indices[axis]
            wraps = index.equals(self._index(extent(axis)))
            indices[axis], carry = code.select(wraps, 0, index), code.select(wraps, 1, 0)
        return row.bind({**indices, self._kernel.rows[0]: carry + row.indices[self._kernel.rows[0]]})

    def _vectors(self, row: Point, panel: Index) -> list[Point]:
        """As `panels_of` lays them out."""
        code, unit, lanes, width = self._code, self._kernel.unit, self._tiling.lanes, self._tiling.width
        units, vectors = self._index(extent(unit)), []
        for n in range(width):
            first, tail = panel * (width * lanes) + n * lanes, None
            if isinstance(units, Value):
                first = lesser(code, first, (units - 1) & -lanes)
                tail = code.first_lanes(lesser(code, units - first, lanes), lanes)
            elif units < lanes:
                tail = code.first_lanes(units, lanes)
            elif ((units - 1) // (width * lanes) * width + n + 1) * lanes > units:
                first = lesser(code, first, units - lanes)
            vectors.append(row.along(unit, first, lanes, tail))
        return vectors

    def _unravelled(self, point: Point, axes: Sequence[Symbol], flat: Index) -> Point:
        position = new_axis("position", points(axes))
        at = point.bind({position: flat})
        index = unravel(position.dim, [extent(axis) for axis in axes])
        return point.bind(
            {axis: self._scalars.accesses.index(n, at) for axis, n in zip(axes, index, strict=True)}
        )

    def _index(self, dim: Dim) -> Index:
        return self._scalars.accesses.index(dim, Point())
