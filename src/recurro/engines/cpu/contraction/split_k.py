"""Rewrites a deep product whose operand is transposed as a loop over slices of its depth: split-K.

A weight's gradient is such a product. Taken whole, neither a panel nor a tile's operands stay in a cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from recurro.engines.cpu.contraction.emit import emit_tiled
from recurro.engines.cpu.contraction.multipliers import stored_dtype
from recurro.engines.cpu.contraction.schedule import MOST_SHARERS, Tiling, choose_tiling
from recurro.engines.cpu.contraction.turning import SHALLOW, turned
from recurro.engines.cpu.contraction.unpacked import LEAST_FOR_TWO_WAYS, once_if
from recurro.engines.cpu.contraction.widening import with_wide_operands
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import Dim, Symbol, bounds, ceil_divide, minimum
from recurro.ir.dtype import DType
from recurro.lower.kernels import Chunk, Contraction, Loop, Map, Product, Step, Store, stored, sums_of
from recurro.lower.offsets import flat, locate, nominal, points, ravel, step_along
from recurro.lower.scalar import (
    Buffer,
    Load,
    Rewriter,
    Scalar,
    Sum,
    added,
    choose,
    extent,
    moving,
    new_axis,
    position,
    walk,
)
from recurro.lower.storage import storage_of
from recurro.lower.views import number
from recurro.runtime.abi import LINE

_SLICE = 256
#: With fewer rows or units, an element serves too few results to pay for its copy.
_LEAST_SIDE = 32
#: With this many rows it pays even so, since a tile would find each of its terms in another page.
_MANY_ROWS = 256
#: Only the copies let bfloat16 be multiplied in pairs, so for it they pay beyond this depth.
_SHALLOW_PAIRS = 48


@dataclass(frozen=True, eq=False)
class PartialProduct(Contraction):
    """The product over one slice of the depth, which it adds to the sums in place.

    So no tiles may overlap: its rows and units are whole tiles of `tiling`.
    """

    tiling: Tiling = field(kw_only=True)


def emit_partial_product(frame: Frame, kernel: PartialProduct) -> str:
    frame.changing.update(stored(kernel))
    return emit_tiled(frame, kernel, kernel.tiling)


def split_deep_products(steps: Sequence[Step], target: Target) -> Iterator[Step]:
    for step in steps:
        yield from _by_depth(step, target) if isinstance(step, Contraction) else [step]


def _by_depth(kernel: Contraction, target: Target) -> list[Step]:
    """A shallow product is `turned` instead. One whose depth is known only at run time may get both forms."""
    shallow = _SHALLOW_PAIRS if _is_paired(kernel, target) else SHALLOW
    slack, other = (
        shallow - points(kernel.products[0].axes),
        _widened(turned(kernel, target), target, shallow),
    )
    if other and bounds(slack)[0] >= 0:
        return other
    if not _gains(kernel, shallow):
        return _widened([kernel], target)
    steps = _SplitK(kernel, target).steps()
    if not other or bounds(slack)[1] < 0 or nominal(points((*kernel.rows, kernel.unit))) < LEAST_FOR_TWO_WAYS:
        return steps
    ways = (("shallow", slack, other, "at most"), ("deep", -1 - slack, steps, "more than"))
    return [
        Loop(
            once_if(name, left),
            None,
            tuple(inner),
            "by_depth",
            f"it runs for {words} {shallow} terms",
            kernel.sources,
        )
        for name, left, inner, words in ways
    ]


def _widened(steps: Sequence[Step], target: Target, deepest: int | None = None) -> list[Step]:
    def room(rows: Dim, depth: Dim) -> Buffer:
        return Buffer(DType.F32, rows * (minimum(depth, deepest) if deepest else depth))

    return with_wide_operands(steps, target, room)


def _is_paired(kernel: Contraction, target: Target) -> bool:
    term = kernel.products[0]
    factors = {stored_dtype(term.operand), storage_of(term.weights.values(), DType.F32)}
    return target.dots_bfloat16 and factors == {DType.BF16}


def _gains(kernel: Contraction, shallow: int) -> bool:
    (term, *others), sums = kernel.products, sums_of(kernel.scalars)
    rows, units = points(kernel.rows), extent(kernel.unit)
    return (
        not (others or term.valid or sums[1:])
        and sums[0].dtype.is_float
        and isinstance(term.operand, Load)
        and step_along(term.operand.offset, term.axes[-1]) > 1
        and any(isinstance(x, Load) and x.buffer.role != "constant" for x in walk(term.weights.values()))
        and bounds(points(term.axes))[1] > shallow
        and isinstance(rows, int)
        and isinstance(units, int)
        and (min(rows, units) >= _LEAST_SIDE or (rows >= _MANY_ROWS and units > 1))
    )


class _SplitK:
    """Makes the steps that take the place of one deep product.

    A slice's operands are copied, and the sums lie, in the order in which tiles take them. A block of tiles,
    whose copies stay in L2, meets every panel before the next block starts.
    Rows past the last hold anything, and their sums are never read. Where bfloat16 is multiplied in pairs,
    the two terms of a pair lie side by side in the copies, and an odd slice ends with a zero.
    """

    def __init__(self, kernel: Contraction, target: Target) -> None:
        (self._term,), (self._total,) = kernel.products, sums_of(kernel.scalars)
        self._kernel, self._rows = kernel, nominal(points(kernel.rows))
        dtype, depth, units = self._total.dtype, points(self._term.axes), nominal(extent(kernel.unit))
        self._counter = new_axis("slice", ceil_divide(depth, _SLICE))
        first, count = Symbol("first_of_slice", 0), Symbol("slice_depth", 1, _SLICE, likely=_SLICE)
        self._chunk = Chunk(depth, _SLICE, first, count, independent=False)
        is_paired = _is_paired(kernel, target)
        copied_as, self._count = DType.BF16 if is_paired else dtype, count.dim
        self._half = new_axis("half", 1 + is_paired)
        self._k = new_axis("k", ceil_divide(count.dim, extent(self._half)))
        self._axes, self._first = (self._k, *moving(self._half)), first.dim

        # Whole vectors keep a panel within the units, so that the last one can step back.
        whole = new_axis("unit", units - units % target.lanes(dtype) or units)
        copied = Product(self._axes, Load(Buffer(copied_as, _SLICE), flat(self._axes)), self._term.weights)
        self._tiling = tiling = _tiling(replace(kernel, unit=whole, products=(copied,)), target)
        width, tiles = min(tiling.width * tiling.lanes, units), -(-self._rows // tiling.height)
        # The extra line keeps the tiles' copies from falling in the same cache sets.
        self._pitch = _SLICE * tiling.height + LINE // copied_as.itemsize
        most_tiles = max(1, target.l2_bytes // 2 // (self._pitch * copied_as.itemsize))
        self._block = new_axis("block", ceil_divide(tiles, most_tiles))
        self._tile = new_axis("tile", ceil_divide(tiles, extent(self._block)))
        self._row, self._unit = new_axis("row", tiling.height), new_axis("unit", width)
        self._panel = new_axis("slice_panel", -(-units // width))
        self._in_panel = {kernel.unit: minimum(position(self._panel) * width, units - width) + self._unit.dim}

        self._copies = Buffer(copied_as, points((*kernel.batch, self._block, self._tile)) * self._pitch)
        self._batch = (*kernel.batch, self._block, self._panel)
        self._sums = Buffer(dtype, points((*self._batch, self._tile, self._row, self._unit)))

    def steps(self) -> list[Step]:
        height, sources = self._tiling.height, self._kernel.sources
        whole, rest = divmod(self._rows, height)
        copying = [self._copying(0, whole, height), *([self._copying(whole, 1, rest)] if rest else [])]
        reason = f"it sums {_SLICE} terms at a time"
        loop = Loop(self._counter, None, (*copying, self._adding()), "split_k", reason, sources, self._chunk)
        size = nominal(points((self._tile, self._row)))
        starts = enumerate(range(0, self._rows, size))
        # The last panel has stepped back, and stores only the units that the others lack.
        width = nominal(extent(self._unit))
        panels, fresh = divmod(nominal(extent(self._kernel.unit)), width)
        parts = [(0, panels, 0), *([(panels, 1, width - fresh)] if fresh else [])]
        return [
            loop,
            *(
                self._finishing(n, start, min(size, self._rows - start), *part)
                for n, start in starts
                for part in parts
            ),
        ]

    def _copying(self, first_tile: int, tiles: int, rows: int) -> Map:
        kernel, tile, row = self._kernel, new_axis("tile", tiles), new_axis("row", rows)
        which = first_tile + position(tile)
        in_rows = locate(which * self._tiling.height + position(row), kernel.rows)
        operand, at = Rewriter(in_rows)(self._term.operand), self._copy_at(which, position(row))
        halves = range(nominal(extent(self._half)))
        stores = tuple(Store(self._copies, at + half, self._in_slice(operand, half)) for half in halves)
        return Map(moving(*kernel.batch, self._k, tile, row), stores, kernel.sources)

    def _in_slice(self, factor: Scalar, half: Dim) -> Scalar:
        k = self._k.dim * extent(self._half) + half
        there = Rewriter(locate(self._first + k, self._term.axes))(factor)
        return there if half == 0 else choose([self._count - 1 - k], there, number(0, there.dtype))

    def _adding(self) -> PartialProduct:
        rows, zero = (self._tile, self._row), number(0, self._total.dtype)
        copy, half = self._copy_at(flat((self._block, self._tile)), position(self._row)), position(self._half)
        operand = Load(self._copies, copy + half)
        weight = self._in_slice(Rewriter(self._in_panel)(self._term.weights[self._total.number]), half)
        at = self._sum_at(position(self._block), flat(rows))
        before = choose([self._counter.dim - 1], Load(self._sums, at), zero)
        tiles = nominal(extent(self._tile))
        sharers = min(1 << tiles.bit_length() - 1, MOST_SHARERS)
        return PartialProduct(
            moving(*self._batch),
            moving(*rows),
            self._unit,
            (Product(self._axes, operand, {0: weight}),),
            (Store(self._sums, at, added([Sum(0, zero), before])),),
            self._kernel.sources,
            tiling=replace(self._tiling, shorter=(), block=tiles, prefetched=sharers, piece=0, direct=True),
        )

    def _finishing(
        self, block: int, first_row: int, rows: int, first_panel: int, panels: int, skipped: int
    ) -> Map:
        kernel, total, row = self._kernel, self._total, new_axis("row", rows)
        panel, unit = new_axis("done_panel", panels), new_axis("done_unit", extent(self._unit) - skipped)
        within = Rewriter({self._panel: first_panel + position(panel), self._unit: skipped + position(unit)})
        last = Load(self._sums, self._sum_at(block, position(row)))
        value = added([total.start, choose([self._counter.high], last, number(0, total.dtype))])
        finish = Rewriter(given={total: value})
        place = Rewriter(self._in_panel | locate(first_row + position(row), kernel.rows))
        stores = tuple(store.rewritten(finish).rewritten(place).rewritten(within) for store in kernel.stores)
        inner = sorted((row, unit), key=lambda axis: -step_along(stores[0].offset, axis))
        return Map(moving(*kernel.batch, panel, *inner), stores, kernel.sources)

    def _copy_at(self, tile: Dim, row: Dim) -> Dim:
        tile += flat(self._kernel.batch) * points((self._block, self._tile))
        return tile * self._pitch + (self._k.dim * self._tiling.height + row) * extent(self._half)

    def _sum_at(self, block: Dim, row: Dim) -> Dim:
        index = (flat(self._kernel.batch), block, position(self._panel), row, self._unit.dim)
        rows = points((self._tile, self._row))
        return ravel(index, (1, extent(self._block), extent(self._panel), rows, extent(self._unit)))


def _tiling(kernel: Contraction, target: Target) -> Tiling:
    """Panels that divide the units are worth a little, since the weights may then need no packing."""
    best = choose_tiling(kernel, target)
    vectors = -(-nominal(extent(kernel.unit)) // best.lanes)
    even = choose_tiling(kernel, target, widths=[n for n in range(1, target.registers) if vectors % n == 0])
    is_close = even.product_cycles < 1.04 * best.product_cycles
    return even if is_close and target.choices.allows_tile(even.height, even.width) else best
