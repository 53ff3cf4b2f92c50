"""Chooses which independent axes of a scan's body become its groups and rows, and which stay in a row.

The first axes of the state always do. So do all others if the body has weights, since rows share those. A
matrix state is cut into rows that suit the engine: as small as they can be, or tiles that fill a cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from recurro.ir.dims import Symbol, total
from recurro.lower.kernels import Map
from recurro.lower.offsets import nominal, points
from recurro.lower.rewrite.sums import dots_of, has_sums
from recurro.lower.scalar import Buffer, Dot
from recurro.lower.translate.block import RowSizes
from recurro.lower.translate.loops.independence import AxisTrace, Body, traces
from recurro.lower.translate.loops.off_cycle import with_partial_sums
from recurro.lower.translate.loops.step_products import changes
from recurro.lower.translate.products.matmul import NARROW

#: If one value of an axis takes under a quarter of a row's bytes, a tile has at least 16. They fill a vector,
#: and make its partial sums few.
_LEAST_SHARE, _LEAST_TILE = 4, 16


@dataclass(frozen=True)
class RowChoice:
    """Cuts a body into rows. `states` has the two buffers of each of its carries."""

    states: Sequence[tuple[Buffer, Buffer]]
    time: Symbol
    sizes: RowSizes

    def in_rows(self, body: Body, leading: int) -> tuple[Body, list[Map]]:
        """Gives the body of one row, and the kernels that must follow its last step.

        The state's first `leading` axes are taken whole, if they are independent.
        """
        may_tile = self.sizes.tiles and not any(self._weighted(body, kernel) for kernel in body.kernels)
        sums = any(map(has_sums, body.kernels))
        while len(body.axes) < leading and (trace := next(traces(body), None)) and self._leads(trace):
            body = trace.taken_out()
        while trace := next(filter(self._leaves_a_unit, traces(body)), None):
            if may_tile and _is_fixed(trace):
                if trace.start.stride == 1 and not sums:
                    break
                if trace.start.stride == 1 or self._has_small_parts(trace):
                    return (tiles.taken_out() if (tiles := self._tiles(trace)) else body), []
            body = trace.taken_out()
        if not sums or self._is_one_vector(body) or self._held(body) <= self.sizes.most_bytes:
            return body, []
        return self._summed_later(body) or (body, [])

    @staticmethod
    def _leads(trace: AxisTrace) -> bool:
        buffer, stride, parts = trace.start
        return stride * parts == trace.body.widths[buffer]

    def _leaves_a_unit(self, trace: AxisTrace) -> bool:
        """Whether the carries, and the products with weights, keep an axis for vectors to run along."""
        body, parts = trace.body, trace.start.parts
        if not isinstance(parts, int):
            return True
        for kernel in body.kernels:
            for dot in self._weighted(body, kernel):
                units = (dot.weight.symbols - dot.operand.symbols).intersection(kernel.axes)
                if trace.holders[kernel].axis in units and nominal(points(units)) < NARROW * parts:
                    return False
        return any(body.widths[current] != parts for current, _ in self.states)

    def _summed_later(self, body: Body) -> tuple[Body, list[Map]] | None:
        """Tiles the longest axis that only the sums for the yields keep from being independent."""
        carried = [buffer for pair in self.states for buffer in pair]
        summed = filter(_is_fixed, traces(body, past_sums=True))
        for trace in sorted(summed, key=lambda x: -nominal(x.start.parts)):
            tiles = self._tiles(trace)
            found = with_partial_sums(tiles, carried, self.time) if tiles and not tiles.misfit else None
            if tiles and found and (own := AxisTrace(found[0], tiles.start)).misfit is None:
                return own.taken_out(), found[1]
        return None

    def _tiles(self, trace: AxisTrace) -> AxisTrace | None:
        """The axis of the largest tiles that fit in a row, or else of the smallest. One tile has none."""
        count, held = nominal(trace.start.parts), self._held(trace.body)
        step = self.sizes.run if trace.start.stride == 1 else 1
        least = _LEAST_TILE if self._has_small_parts(trace) else 1
        options = [*(n for n in range(step, count, step) if n >= least and count % n == 0), count]
        size = max((n for n in options if held * n <= self.sizes.most_bytes * count), default=options[0])
        return trace.in_tiles(size) if size < count else None

    def _has_small_parts(self, trace: AxisTrace) -> bool:
        """Whether one value of the axis is too little for a tile."""
        return _LEAST_SHARE * self._held(trace.body) <= self.sizes.most_bytes * nominal(trace.start.parts)

    def _held(self, body: Body) -> int:
        """The bytes of a row's carries."""
        return nominal(total(body.widths[x] * x.dtype.itemsize for x, _ in self.states))

    def _is_one_vector(self, body: Body) -> bool:
        """Whether a row is one vector for some weights. Cutting it would only repeat their work."""
        dots = ((kernel, dot) for kernel in body.kernels for dot in self._weighted(body, kernel))
        return any(dot.operand.symbols.isdisjoint(kernel.axes) for kernel, dot in dots)

    def _weighted(self, body: Body, kernel: Map) -> list[Dot]:
        return [dot for dot in dots_of(kernel) if not changes(dot.weight, body.widths, self.time)]


def _is_fixed(trace: AxisTrace) -> bool:
    return isinstance(trace.start.parts, int)
