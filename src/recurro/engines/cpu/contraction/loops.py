"""Writes the loops that take a contraction over its batch, blocks of rows and panels, and its epilogue."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple, TypeAlias

from recurro.engines.cpu.contraction.schedule import Split, Tiling, updates_in_place
from recurro.engines.cpu.contraction.tile_places import TilePlaces
from recurro.engines.cpu.contraction.tiles import TileProduct
from recurro.engines.cpu.contraction.weights.tile_weights import TileWeights
from recurro.engines.cpu.contraction.weights.unpacked import Unpacked
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.kernel.scalars import ScalarEmitter, Skip
from recurro.engines.cpu.llvm.indexes import greater, lesser, quotient
from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.ir.dims import bounds, ceil_divide, provably_nonnegative
from recurro.lower.kernels import Contraction, sums_of
from recurro.lower.offsets import points
from recurro.lower.scalar import Sum, extent

#: Given a turn of the loop over panels, opens a tile of another kernel to be computed alongside it.
Companion: TypeAlias = Callable[[Index], AbstractContextManager[TileProduct | None]]


class PanelRange(NamedTuple):
    """A thread's panels. Where `backwards` holds, it takes them in reverse."""

    first: Index
    end: Index
    nonempty: bool
    backwards: LlvmValue | None
    #: Whether it looks for an interrupt as it goes.
    polls: bool

    def at(self, turn: Index) -> Index:
        """The panel that it takes in a turn. Turns count from `first` too."""
        if self.backwards is None or isinstance(turn, int):
            return turn
        return turn.code.select(self.backwards, self.first + self.end - 1 - turn, turn)


class TileBlock(NamedTuple):
    """The tiles of rows from `first` to `stop`, or just the first, in the member of the batch at `place`."""

    place: Point
    first: Index
    stop: Index | None


class ContractionWriter(ABC):
    """Writes one contraction into a frame, with a given tiling. Making it packs the weights, but for those
    that stay `unpacked` and for the `near` products. A subclass does the products of a block with a panel.

    It loops over those batch axes that the frame does not bind.
    """

    def __init__(
        self,
        frame: Frame,
        kernel: Contraction,
        tiling: Tiling,
        unpacked: Sequence[Unpacked | None],
        near: Container[int] = (),
    ) -> None:
        self._frame, self._code, self._kernel, self._tiling = frame, frame.code, kernel, tiling
        self._scalars, self._places = ScalarEmitter(frame, fused=True), TilePlaces(frame, kernel, tiling)
        self._batch = [axis for axis in kernel.batch if not frame.binds(axis)]
        self._sums, self._unpacked = sums_of(kernel.scalars), unpacked
        #: The lanes that the last panel leaves out, since the panel before it stores them.
        self._repeated_lanes = 0
        ways = enumerate(zip(kernel.products, tiling.multipliers, unpacked, strict=True))
        self._weights = {
            n: TileWeights(frame, kernel, term, tiling, multiplier, way)
            for n, (term, multiplier, way) in ways
            if n not in near and (not way or way.by_panels or not way.is_certain)
        }
        self._block_tiles = min(tiling.block, -(-bounds(points(kernel.rows))[1] // tiling.height))

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(map(str, filter(None, (self._tiling, *self._unpacked)))))

    @property
    def members(self) -> Index:
        return self._frame.index(points(self._batch))

    @property
    def panels(self) -> Index:
        return self._frame.index(self._tiling.panels(extent(self._kernel.unit)))

    def write(
        self,
        split: Split = "panels",
        *,
        polls: bool = False,
        backwards: LlvmValue | None = None,
        companion: Companion = lambda _: nullcontext(),
    ) -> None:
        """Writes the loops over this thread's part of the work.

        Where `backwards` holds, they take the panels in reverse, to meet those that are still cached.
        """
        code, tiling, places = self._code, self._tiling, self._places
        shared = split if isinstance(self._frame.threads, LlvmValue) else None
        # Another thread may have the panel before the last, and sums that are added in place count only once.
        may_repeat = shared in (None, "rows") and not updates_in_place(self._kernel)
        self._repeated_lanes = 0 if may_repeat else places.repeated_lanes
        tiles = ceil_divide(points(self._kernel.rows), tiling.height)
        first_tile, end_tile = (
            self._frame.share(self._frame.index(tiles), places.tiles_overlap)
            if shared == "rows"
            else (0, self._frame.index(tiles))
        )
        some_tiles = shared != "rows" and provably_nonnegative(tiles - 1)
        some_panels = shared in (None, "rows") and provably_nonnegative(self._kernel.unit.high)
        with (
            self._members(shared) as (member, first_panel, end_panel),
            code.loop(first_tile, end_tile, tiling.block, nonempty=some_tiles) as start,
        ):
            stop = None if tiling.block == 1 else lesser(code, start.index + tiling.block, end_tile)
            block = TileBlock(places.at(Point(), self._batch, member), start.index, stop)
            self._block(block, PanelRange(first_panel, end_panel, some_panels, backwards, polls), companion)

    @abstractmethod
    def _block(self, block: TileBlock, panels: PanelRange, companion: Companion) -> None:
        """Multiplies a block by this thread's panels, and finishes its sums."""

    def _prepare(self, block: TileBlock, panel: Index) -> None:
        for weights in self._weights.values():
            weights.prepare(block.place, panel)

    @contextmanager
    def _members(self, shared: Split | None) -> Iterator[tuple[Index, Index, Index]]:
        """Loops over the batch. With a member come the start and the stop of this thread's panels of it."""
        code, panels = self._code, self.panels
        if shared != "panels" or not self._batch:
            start, stop = (0, panels) if shared in (None, "rows") else self._frame.share(panels)
            with code.loop(0, self.members, nonempty=provably_nonnegative(points(self._batch) - 1)) as each:
                yield each.index, start, stop
        else:
            (start, stop), length = self._frame.share(self.members * panels), greater(code, panels, 1)
            with code.loop(quotient(code, start, length), quotient(code, stop + length - 1, length)) as each:
                before = each.index * panels
                yield each.index, greater(code, start - before, 0), lesser(code, stop - before, panels)

    def _vectors(self, rows: Sequence[Point], panel: Index) -> list[Point]:
        return [vector for row in rows for vector in self._places.vectors(row, panel)]

    def _starts(self, total: Sum, vectors: Sequence[Point]) -> list[LlvmValue]:
        return [self._code.splat(x, self._tiling.lanes) for x in self._scalars.values(total.start, vectors)]

    def _finish(self, vectors: Sequence[Point], panel: Index, totals: dict[Sum, list[LlvmValue]]) -> None:
        for x, values in totals.items():
            for vector, value in zip(vectors, values, strict=True):
                vector.known[x] = value
        lanes = self._repeated_lanes
        skip = Skip(self._code.value(panel).equals(self.panels - 1), lanes) if lanes else None
        for n in range(0, len(vectors), self._tiling.interleaved):
            self._scalars.store(self._kernel.stores, vectors[n : n + self._tiling.interleaved], skip)
