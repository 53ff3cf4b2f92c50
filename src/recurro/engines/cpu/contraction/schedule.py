"""Chooses the register tile and the loop order of a contraction, from its sizes and the machine."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

from recurro.engines.cpu.contraction.multipliers import (
    Multiplier,
    is_shared,
    lanes_for,
    multiplier_of,
)
from recurro.engines.cpu.kernel.costs import VectorCosts
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import Dim, bounds, ceil_divide, symbols_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Product, loaded, stored, sums_of
from recurro.lower.offsets import expected, nominal, points
from recurro.lower.scalar import Apply, Load, extent, walk

#: Each row of a tile may need a pointer of its own, and x86-64 has 16 registers for those.
_MAX_HEIGHT = 8
#: The most tiles in a block.
MOST_TILES = 64
#: A product of one row waits for its weights, which come fastest in a few long streams.
_MAX_STRIPS = 4
#: At most this many tiles share the prefetching of a panel.
_MOST_SHARERS = 16
_PIECE = 256
_SHALLOW_BYTES = 128
#: The heights of the last tile, where there are often fewer rows than a whole tile has.
_FEW_ROWS = (6, 4, 2, 1)
_MAX_CHUNK = 128
#: An epilogue with more instructions than this over the whole tile is written once, as a loop over its rows.
_MAX_EPILOGUE = 260
_CHEAP = frozenset(
    {"add", "sub", "mul", "min", "max", "neg", "abs", "select", "lt", "le", "eq", "div", "sqrt"}
)

#: What threads share out: tiles of rows, the panels of all the members of the batch, or those of each member.
Split: TypeAlias = Literal["rows", "panels", "units"]


@dataclass(frozen=True)
class Tiling:
    """The schedule of a contraction: the shape of its register tile, and the order of its loops.

    A tile holds every sum for `height` rows and `width` vectors of units. Those units make a panel.

    Where the units or the rows do not divide evenly, the last vector or tile overlaps the one before it. That
    is harmless, and it needs neither masks nor a second body. But if a kernel loads what it stores, its tiles
    do not overlap, and a row's vectors all go through the epilogue together.
    """

    lanes: int
    height: int
    width: int
    #: Lesser heights for the last rows, the tallest first.
    shorter: tuple[int, ...]
    #: How many tiles of rows use a panel before the next panel is read.
    block: int
    #: How many of those tiles share the prefetching of the next panel: a power of two, or 0 for none.
    prefetched: int
    #: If not 0, a block's tiles all take so many steps of the first summed axis before any goes on.
    piece: int
    #: Whether the epilogue takes the sums from the registers, and not row by row from the stack.
    direct: bool
    #: How many vectors go through the epilogue side by side.
    interleaved: int
    #: One for each product.
    multipliers: tuple[Multiplier, ...]
    #: Estimates: of a thread's time for its products, and of the time for all the work at one row and unit.
    product_cycles: float
    cycles_per_point: float

    #: Whether a panel has each column's whole depth together, and not each step's columns.
    by_columns: ClassVar[bool] = False

    def chains(self, product: int, active: int, held: int, depth: int, target: Target) -> int:
        """How many partial sums to keep for each of `active` vectors, so that few still hide the latency."""
        chains, multiplier = 1, self.multipliers[product]
        while (
            multiplier.has_latency
            and active * chains < target.costs.fmas_in_flight
            and depth >= 8 * chains * multiplier.depth
            and held + active * (2 * chains - 1) + 3 <= target.registers
        ):
            chains *= 2
        return chains

    def panels(self, units: Dim) -> Dim:
        return ceil_divide(units, self.width * self.lanes)

    def __str__(self) -> str:
        ways = [*dict.fromkeys(filter(None, map(str, self.multipliers)))]
        ways += ["a piece of the depth at a time"] * bool(self.piece)
        return ", ".join([f"tiles of {self.height} rows by {self.width} vectors of {self.lanes}", *ways])


def choose_tiling(
    kernel: Contraction,
    target: Target,
    likely_rows: int | None = None,
    widths: Iterable[int] = (),
    threads: int = 1,
    heights: Iterable[int] = (),
) -> Tiling:
    """The tiling that the cost model finds quickest.

    `likely_rows` stands in for a number of rows that is known only at run time, and may be small.
    The tile has one of `widths` and `heights`, if any are given. `threads` share the panels.
    """
    sums, rows, units = len(sums_of(kernel.scalars)), points(kernel.rows), extent(kernel.unit)
    lanes = min(target.lanes(x.dtype) for x in sums_of(kernel.scalars))
    count, costs = rows_at_once(kernel, likely_rows), target.costs
    multipliers = multipliers_of(kernel, target, likely_rows)
    if count == 1 and all(x.weights is DType.F16 for x in multipliers):
        lanes = min(lanes, costs.float16_lanes or lanes)
    if isinstance(units, int):
        lanes = lanes_for(max(units, *(x.least_lanes for x in multipliers)), lanes)
    vectors = max(1, -(-nominal(units) // lanes))
    epilogue, batch = epilogue_size(kernel), nominal(points(kernel.batch))
    size = weight_bytes(kernel, target, likely_rows)
    waits_for_strips = count == 1 and any(map(is_shared, kernel.products))
    held, updates = size // -(-threads // batch), updates_in_place(kernel)

    def cycles(height: int, width: int) -> float:
        tiles = -(-count // height)
        tall = count - tiles * (height - 1) if _evens_out(rows, height, updates) else tiles
        runs = ((tall, height), (tiles - tall, height - 1))
        panels = math.ceil(batch * math.ceil(vectors / width) / threads)
        return panels * sum(
            n * _tile_cycles(kernel, multipliers, target, lanes, h, width, tiles, held) for n, h in runs if n
        )

    # A narrow tile of one row has a short epilogue, during which the next tile's loads are already under way.
    shapes = [
        (height, width)
        for height in heights or range(1, min(_MAX_HEIGHT, count) + 1)
        for width in widths or range(1, min(vectors, target.registers) + 1)
        if _registers(kernel, multipliers, sums, height, width) <= target.registers
        and (widths or height > 1 or sums == 1 or width * sums <= max(costs.fmas_in_flight, sums))
        and (widths or not waits_for_strips or width * sums <= max(_MAX_STRIPS, sums))
        and (widths or target.choices.allows_tile(height, width))
        and (not isinstance(rows, int) or height == -(-rows // -(-rows // height)))
    ]
    height, width = min(shapes or [(1, 1)], key=lambda shape: cycles(*shape))

    if isinstance(rows, int):
        shorter: tuple[int, ...] = (height - 1,) * _evens_out(rows, height, updates)
    else:
        shorter = _shorter(rows, height, likely_rows is not None, size > target.l1_bytes // 4)
    tiles, fewest_tiles = -(-count // height), -(-bounds(rows)[0] // height)
    block = _block(kernel, size, target, height) if vectors > width else MOST_TILES
    per_vector = cycles(height, width) * threads / (batch * count * vectors)
    return Tiling(
        lanes=lanes,
        height=height,
        width=width,
        shorter=shorter,
        block=block,
        prefetched=_prefetched(size * batch // threads, target, min(tiles, block), fewest_tiles),
        piece=_piece(kernel, multipliers, target, width * lanes) if min(tiles, block, height) > 1 else 0,
        direct=height == 1
        or height * width * (epilogue + _scattered(kernel, target, lanes)) <= _MAX_EPILOGUE,
        interleaved=width if updates else max(1, target.registers // 4 // sums),
        multipliers=multipliers,
        product_cycles=cycles(height, width),
        cycles_per_point=(per_vector + epilogue / costs.instructions_per_cycle) / lanes,
    )


def choose_split(kernel: Contraction, tiling: Tiling, target: Target, threads: int) -> Split:
    """Chooses whether threads share out the rows or the panels.

    A thread with its own rows reads all the weights, and one with its own panels all the operands.
    """
    batch, rows = nominal(points(kernel.batch)), nominal(points(kernel.rows))
    row_bytes = _row_bytes(kernel)
    weights, operands = batch * weight_bytes(kernel, target), batch * rows * row_bytes
    threads = max(1, min(threads, int(tiling.product_cycles) // target.costs.cycles_per_thread))

    def cycles(parts: int, read: float) -> float:
        return tiling.product_cycles * -(-parts // threads) / max(parts, 1) + read / target.costs.l3_rate

    by_rows = cycles(-(-rows // tiling.height), weights + operands / threads)
    panels = batch * nominal(tiling.panels(extent(kernel.unit)))
    return (
        "rows" if by_rows < cycles(panels, weights / threads + operands / min(batch, threads)) else "panels"
    )


def weight_bytes(kernel: Contraction, target: Target, likely_rows: int | None = None) -> int:
    """The size of the packed weights of one member of the batch."""
    multipliers = multipliers_of(kernel, target, likely_rows)
    return nominal(extent(kernel.unit)) * _bytes_per_unit(kernel, multipliers)


def updates_in_place(kernel: Contraction) -> bool:
    return not set(loaded(kernel)).isdisjoint(stored(kernel))


def rows_at_once(kernel: Contraction, likely_rows: int | None) -> int:
    rows = points(kernel.rows)
    return rows if isinstance(rows, int) else min(likely_rows or 240, bounds(rows)[1])


def multipliers_of(
    kernel: Contraction, target: Target, likely_rows: int | None = None
) -> tuple[Multiplier, ...]:
    rows = rows_at_once(kernel, likely_rows)
    dtypes = {x.number: x.dtype for x in sums_of(kernel.scalars)}
    sums = (next(dtypes[n] for n in term.weights if n in dtypes) for term in kernel.products)
    return tuple(
        multiplier_of(term, next(sums), target, rows, extent(kernel.unit)) for term in kernel.products
    )


def _row_bytes(kernel: Contraction) -> int:
    return sum(term.operand.dtype.itemsize * nominal(extent(term.axes[-1])) for term in kernel.products)


def _bytes_per_unit(kernel: Contraction, multipliers: Sequence[Multiplier]) -> int:
    terms = zip(kernel.products, multipliers, strict=True)
    return sum(_depth(term) * len(term.weights) * x.weights.itemsize for term, x in terms)


def _depth(term: Product) -> int:
    return nominal(points(term.axes))


def _evens_out(rows: Dim, height: int, must: bool) -> bool:
    """Whether tiles of a second height avoid an overlap, as they do if it would waste enough to pay."""
    return isinstance(rows, int) and -rows % height > (0 if must else 0.03 * rows)


def _shorter(rows: Dim, height: int, may_be_few: bool, has_large_weights: bool) -> tuple[int, ...]:
    """The lesser heights for the last rows of a symbolic number. Each costs another copy of the tile."""
    likely = expected(rows)
    if likely == 1:
        heights = {height // 2 * may_be_few, 1}
    elif may_be_few or (likely and likely <= 2 * _MAX_HEIGHT and not _are_often_few(rows)):
        heights = {math.ceil(height * n / 3) for n in (1, 2)}
    else:
        heights = set(_FEW_ROWS) if _are_often_few(rows) and has_large_weights else set()
    return tuple(sorted((n for n in heights if 0 < n < height), reverse=True))


def _are_often_few(rows: Dim) -> bool:
    """Whether the rows are those of a chunk, such as a pool's streams, or those that a mask has picked."""
    (fewest, most), symbols = bounds(rows), symbols_of(rows)
    is_picked = fewest == 0 and any(symbol.low == 0 and symbol.likely is None for symbol in symbols)
    return is_picked or (bool(symbols) and fewest < _MAX_HEIGHT and most <= fewest * _MAX_CHUNK)


def _registers(
    kernel: Contraction, multipliers: Sequence[Multiplier], sums: int, height: int, width: int
) -> int:
    """A tile's registers: its sums, and a step's weights with one operand, or operands with one weight."""
    return height * width * sums + max(
        (1 if x.reloads else min(height, width * len(term.weights))) + 1 + x.spare_registers
        for term, x in zip(kernel.products, multipliers, strict=True)
    )


def _tile_cycles(
    kernel: Contraction,
    multipliers: Sequence[Multiplier],
    target: Target,
    lanes: int,
    height: int,
    width: int,
    tiles: int,
    held: int,
) -> float:
    """The time of one tile: its arithmetic, its loads, and its weights from the cache that holds them."""
    costs = target.costs
    total, panel = costs.tile_cycles, width * lanes * _bytes_per_unit(kernel, multipliers)
    in_l1 = held < target.l1_bytes if tiles == 1 else panel <= target.l1_bytes // 2
    for term, multiplier in zip(kernel.products, multipliers, strict=True):
        columns, vector_bytes = (
            width * len(term.weights),
            lanes * multiplier.depth * multiplier.weights.itemsize,
        )
        fmas, loads = height * columns, multiplier.loads(height, columns)
        fetch = 0 if in_l1 else columns * vector_bytes / (costs.fetch_rate + target.vector_bytes / 4)
        arithmetic = multiplier.operations(height, columns) / costs.fmas_per_cycle
        limits = (arithmetic, loads / costs.loads_per_cycle, fetch)
        # No limit is ever met exactly, so among tiles that tie, the one with the most slack wins.
        step = max(limits) + costs.contention * (sum(limits) - max(limits))
        step += costs.stall_cycles * max(0, costs.fmas_in_flight + 2 - fmas) * (tiles > 1)
        if target.vector_bytes == 64 and height * tiles > 1:
            # Loads cost time long before they reach their limit: 6 by 2 is a fifth slower than 6 by 4.
            step += costs.wide_load_cycles * (loads - costs.wide_loads_per_fma * fmas)
        total += costs.product_cycles + step * _depth(term) / multiplier.depth
    return total


def _block(kernel: Contraction, size: int, target: Target, height: int) -> int:
    """How many tiles make a block: one if all weights stay in L1, or else as many as L2 has operands for."""
    row_bytes = _row_bytes(kernel)
    # The time of a shallow product is that of its stores, which had better run along whole rows.
    if size <= (target.l2_bytes // 4 if row_bytes <= _SHALLOW_BYTES else target.l1_bytes // 2):
        return 1
    return min(max(target.l2_bytes // 2 // (height * row_bytes), 8), MOST_TILES)


def _prefetched(size: int, target: Target, tiles: int, fewest_tiles: int) -> int:
    """How many tiles share the prefetching of the next panel, or 0 if it is cached anyway.

    The first tile of a panel would otherwise wait for weights while the others leave the memory idle.
    Weights that fill most of L2 lose lines to the operands, which matters where L3 is slow. A share is
    lost if a call has too few rows for its tile.
    """
    cached = size <= target.l2_bytes // (1 if target.costs.has_quick_l3 else 2)
    return 0 if cached or tiles == 1 else sharers_among(min(tiles, max(4, fewest_tiles)))


def sharers_among(tiles: int) -> int:
    """How many of so many tiles can share the prefetching of a panel. It is a power of two."""
    return 1 << min(tiles, _MOST_SHARERS).bit_length() - 1


def _piece(kernel: Contraction, multipliers: Sequence[Multiplier], target: Target, units: int) -> int:
    """The steps in a piece, or 0 unless a whole panel and the next would push the operands out of L2."""
    term, *others = kernel.products
    inner = points(term.axes[1:])
    if others or term.valid or multipliers[0].depth > 1 or not isinstance(inner, int):
        return 0
    return _PIECE // inner if units * _bytes_per_unit(kernel, multipliers) > target.l2_bytes // 8 else 0


def _scattered(kernel: Contraction, target: Target, lanes: int) -> int:
    """The further instructions for one vector, where the epilogue loads or stores it a lane at a time."""
    costs, values = VectorCosts((), target), walk(store.value for store in kernel.stores)
    accesses = [(x.offset, False) for x in values if isinstance(x, Load)]
    accesses += [(store.offset, True) for store in kernel.stores]
    return sum(costs.access(offset, kernel.unit, lanes, set(), store) - 1 for offset, store in accesses)


def epilogue_size(kernel: Contraction) -> int:
    """Roughly, the instructions for one vector."""
    scalars = walk(store.value for store in kernel.stores)
    costly = sum(isinstance(x, Apply) and x.function not in _CHEAP for x in scalars)
    return len(scalars) + len(kernel.stores) + 16 * costly
