"""Moves a kernel's accesses of global memory into copies, which are wide, and can be under way early."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from recurro.engines.cuda.block.spread import spread_of
from recurro.engines.cuda.block.steps import (
    Copy,
    coarsest_first,
    in_rows,
    is_chunk_loop,
    most_points,
    rewritten,
    tile_for,
)
from recurro.engines.cuda.block.streaming import LARGEST_TILE
from recurro.engines.cuda.packing import zero
from recurro.ir.dims import Dim, Symbol, provably_nonnegative, stride_of, substitute, symbols_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import (
    Contraction,
    Kernel,
    Loop,
    Map,
    Recurrence,
    Step,
    Store,
    all_kernels,
    all_steps,
    relocated,
    stored,
)
from recurro.lower.rewrite.axes import coalesced
from recurro.lower.scalar import (
    Buffer,
    Choose,
    Fold,
    Let,
    Load,
    Rewriter,
    Scalar,
    choose,
    extent,
    moving,
    new_axis,
)


def with_copies(steps: Sequence[Step], outer: Collection[Buffer], threads: int) -> list[Step]:
    """The `outer` buffers are those in global memory. A copy in comes just before the first kernel that needs
    it. Maps that run once beside a loop over chunks are left as they are.
    """
    return _Transfers(steps, outer, threads).changed(steps, copies=not any(map(is_chunk_loop, steps)))


class _Transfers:
    def __init__(self, steps: Sequence[Step], outer: Collection[Buffer], threads: int) -> None:
        self._outer, self._threads = outer, threads
        self._writes = [buffer for kernel in all_kernels(steps) for buffer in stored(kernel)]
        self._counters = {x.counter for x in all_steps(steps) if isinstance(x, Loop) and not is_chunk_loop(x)}
        #: The tile that each copy so far fills, by its plain form.
        self._tiles: dict[tuple[object, ...], Buffer] = {}
        #: The tile that stands for a buffer that was only a copy of it.
        self._aliases: dict[Buffer, Buffer] = {}
        self._before: list[Step] = []

    def changed(self, steps: Sequence[Step], copies: bool) -> list[Step]:
        result: list[Step] = []
        for step in steps:
            if isinstance(step, Loop):
                around, self._tiles = self._tiles, {}
                result.append(replace(step, steps=tuple(self.changed(step.steps, copies=True))))
                self._tiles = around
                continue
            assert isinstance(step, Kernel)
            kernel = relocated(step, lambda buffer, offset: (self._aliases.get(buffer, buffer), offset))
            if copies or isinstance(kernel, Contraction):
                kernel = self._fetching(kernel)
                result += [*self._before, *([] if self._is_alias(kernel) else self._leaving(kernel))]
                self._before = []
            else:
                result.append(kernel)
        return result

    def _fetching(self, kernel: Kernel) -> Kernel:
        """The kernel with tiles in place of its loads of global memory."""
        done: dict[tuple[object, ...], Scalar] = {}

        def fetched(x: Scalar, axes: tuple[Symbol, ...], conditions: tuple[Dim, ...]) -> Scalar:
            if (key := (x, axes, conditions)) in done:
                return done[key]
            match x:
                case Load():
                    new = self._tile(x, axes, conditions)
                case Choose(tests, inside, outside):
                    within = fetched(inside, axes, (*conditions, *tests))
                    # A tile that is copied under these conditions has the zeros already.
                    is_filled = within is not inside and outside is zero(inside.dtype) and not conditions
                    is_filled = is_filled and isinstance(inside, Load) and _needed(inside, tests) == tests
                    new = within if is_filled else Choose(tests, within, outside)
                case Let():
                    new = x
                case _:
                    inner = (*axes, *x.axes) if isinstance(x, Fold) else axes
                    new = Rewriter(given={c: fetched(c, inner, conditions) for c in x.children})(x)
            done[key] = new
            return new

        return rewritten(
            kernel, Rewriter(given={x: fetched(x, _axes_of(kernel), ()) for x in kernel.scalars})
        )

    def _tile(self, load: Load, axes: Sequence[Symbol], conditions: tuple[Dim, ...]) -> Scalar:
        """The load from a tile that stands for this one, if it can be copied ahead."""
        buffer, conditions = load.buffer, _needed(load, conditions)
        is_mask = buffer.role == "constant" and buffer.dtype is DType.BOOL and load.symbols <= set(axes)
        if buffer in self._writes or buffer not in self._outer:
            return load
        own = coarsest_first((axis for axis in axes if axis in load.symbols), load.offset)
        others = set(axes).difference(own) | self._counters
        if is_mask or any(not others.isdisjoint(symbols_of(x)) for x in (load.offset, *conditions)):
            return load
        if most_points(own) * buffer.dtype.itemsize > LARGEST_TILE and not conditions:
            return load
        tile = tile_for(own, buffer.dtype)
        value = choose(conditions, load, zero(load.dtype))
        copy = Copy(own, (Store(tile.buffer, tile.offset, value),))
        if (key := _plain(copy)) not in self._tiles:
            self._tiles[key] = tile.buffer
            self._before.append(in_rows(coalesced(copy)))
        return Load(self._tiles[key], tile.offset)

    def _is_alias(self, kernel: Kernel) -> bool:
        """Whether it only copies a whole tile, which then takes the place of its buffer."""
        match kernel:
            case Map(axes, (Store(buffer, offset, Load(tile, source), ()),)) if (
                tile in self._tiles.values()
                and buffer not in self._outer
                and self._writes.count(buffer) == 1
                and (buffer.dtype, buffer.size, offset, most_points(axes))
                == (tile.dtype, tile.size, source, tile.size)
            ):
                self._aliases[buffer] = tile
                return True
        return False

    def _leaving(self, kernel: Kernel) -> Iterator[Step]:
        """The kernel, and the copies of those results that it would store in pieces smaller than a sector."""
        if isinstance(kernel, Recurrence) or all(store.buffer not in self._outer for store in kernel.stores):
            yield kernel
            return
        spread, copies = spread_of(kernel, self._threads), list[Step]()

        def kept(store: Store) -> Store:
            if store.buffer not in self._outer or spread.sides is None or store.indices:
                return store
            last = spread.sides[1].axes[-1]
            if store.buffer.dtype.itemsize >= DType.F32.itemsize and stride_of(store.offset, last) == 1:
                return store
            axes = coarsest_first(spread.places, store.offset)
            tile = store.value
            if not (isinstance(tile, Load) and self._can_leave(tile, store, axes[-1])):
                tile = tile_for(axes, store.buffer.dtype)
            copies.append(Copy(axes, (Store(store.buffer, store.offset, tile),)))
            return Store(tile.buffer, tile.offset, store.value)

        stores = [x for x in map(kept, kernel.stores) if x.value is not Load(x.buffer, x.offset)]
        if stores:
            yield replace(kernel, stores=tuple(stores))
        yield from copies

    def _can_leave(self, load: Load, store: Store, last: Symbol) -> bool:
        """Whether what a store takes from the block's own buffer can be copied from there as it is."""
        is_alike = load.buffer.dtype is store.buffer.dtype and stride_of(load.offset, last) == 1
        return is_alike and load.buffer not in self._outer


def _axes_of(kernel: Kernel) -> tuple[Symbol, ...]:
    if isinstance(kernel, Map):
        return kernel.axes
    if isinstance(kernel, Recurrence):
        return moving(kernel.time, kernel.group, kernel.row, kernel.stages[0].unit)
    depths = dict.fromkeys(axis for product in kernel.products for axis in product.axes)
    return moving(*kernel.batch, *kernel.rows, kernel.unit, *depths)


def _needed(load: Load, conditions: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """The conditions of a load, unless it is within its buffer without them."""
    is_safe = provably_nonnegative(load.offset) and provably_nonnegative(load.buffer.size - 1 - load.offset)
    return () if is_safe else conditions


def _plain(copy: Copy) -> tuple[object, ...]:
    """What two copies have in common if they differ only in how their axes are named and split."""
    joined = coalesced(copy)
    assert isinstance(joined, Copy)
    names = {x: new_axis(f"copied{n}", extent(x)).dim for n, x in enumerate(joined.axes)}
    indices = (substitute(x, names) for x in (joined.source.offset, *joined.conditions))
    return (joined.source.buffer, *names.values(), *indices)
