"""Rewrites a deep product whose operand is transposed as a loop over slices of its depth: split-K.

A weight's gradient is such a product. Taken whole, neither a panel nor a tile's operands stay in a cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from recurro.engines.cpu.contraction.emit import emit_tiled
from recurro.engines.cpu.contraction.matrix.schedule import matrix_tiling
from recurro.engines.cpu.contraction.rewrite.pairs import TermRange, is_paired
from recurro.engines.cpu.contraction.rewrite.turning import SHALLOW, turned
from recurro.engines.cpu.contraction.rewrite.widening import with_wide_operands
from recurro.engines.cpu.contraction.schedule import Tiling, choose_tiling, sharers_among
from recurro.engines.cpu.contraction.weights.unpacked import LEAST_FOR_TWO_WAYS, once_if
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import Dim, Symbol, bounds, ceil_divide, minimum, stride_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Chunk, Contraction, Loop, Map, Product, Step, Store, sums_of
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
)
from recurro.lower.views import number
from recurro.runtime.abi import LINE

#: The terms in a slice. A matrix unit needs more, or its time would be that of adding to the sums.
_SLICE, _MATRIX_SLICE = 256, 1024
#: An operand is not copied for so few panels, if its terms come in long runs, at most so many bytes apart.
_FEW_PANELS, _LEAST_RUN, _CLOSE_BYTES = 2, 8, 512
#: With fewer rows or units, an element serves too few results to pay for its copy.
_LEAST_SIDE = 32
#: With this many rows it pays even so, since a tile would find each of its terms in another page.
_MANY_ROWS = 256
#: Only the copies let bfloat16 be multiplied in pairs, so for it they pay beyond this depth.
_SHALLOW_PAIRS = 48


@dataclass(frozen=True, eq=False)
class PartialProduct(Contraction):
    """The product over one slice of the depth, which it adds to the sums in place.

    So no tiles may overlap: in vector registers, its rows and units are whole tiles of `tiling`.
    """

    tiling: Tiling = field(kw_only=True)


def emit_partial_product(frame: Frame, kernel: PartialProduct) -> str:
    return emit_tiled(frame, kernel, kernel.tiling)


def split_deep_products(steps: Sequence[Step], target: Target) -> Iterator[Step]:
    for step in steps:
        yield from _by_depth(step, target) if isinstance(step, Contraction) else [step]


def _by_depth(kernel: Contraction, target: Target) -> list[Step]:
    """A shallow product is `turned` instead. One whose depth is known only at run time may get both forms."""
    slack, other = (
        SHALLOW - points(kernel.products[0].axes),
        _widened(turned(kernel, target), target, SHALLOW),
    )
    if other and bounds(slack)[0] >= 0:
        return other
    if not _gains(kernel, _SHALLOW_PAIRS if is_paired(kernel.products[0], target) else SHALLOW):
        return _widened([kernel], target)
    steps = _on_matrix_unit(kernel, target) or _SplitK(kernel, target).steps()
    if not other or bounds(slack)[1] < 0 or nominal(points((*kernel.rows, kernel.unit))) < LEAST_FOR_TWO_WAYS:
        return steps
    ways = (("shallow", slack, other, "at most"), ("deep", -1 - slack, steps, "more than"))
    return [
        Loop(
            once_if(name, left),
            None,
            tuple(inner),
            "by_depth",
            f"it runs for {words} {SHALLOW} terms",
            kernel.sources,
        )
        for name, left, inner, words in ways
    ]


def _widened(steps: Sequence[Step], target: Target, deepest: int | None = None) -> list[Step]:
    def room(rows: Dim, depth: Dim) -> Buffer:
        return Buffer(DType.F32, rows * (minimum(depth, deepest) if deepest else depth))

    return with_wide_operands(steps, target, room, lambda step: matrix_tiling(step, target))


def _gains(kernel: Contraction, shallow: int) -> bool:
    (term, *others), sums = kernel.products, sums_of(kernel.scalars)
    rows, units = points(kernel.rows), extent(kernel.unit)
    return (
        not (others or term.valid or sums[1:])
        and sums[0].dtype.is_float
        and isinstance(term.operand, Load)
        and step_along(term.operand.offset, term.axes[-1]) > 1
        and not term.has_stored_weights
        and bounds(points(term.axes))[1] > shallow
        and isinstance(rows, int)
        and isinstance(units, int)
        and (min(rows, units) >= _LEAST_SIDE or (rows >= _MANY_ROWS and units > 1))
    )


def _slice_depth(most: int) -> Symbol:
    return Symbol("slice_depth", 1, most, likely=most)


def _slices(summed: Sequence[Symbol], most: int) -> tuple[Symbol, Chunk]:
    """The counter of the loop over slices of at most so many terms, and its chunk."""
    chunk = Chunk(points(summed), most, Symbol("first_of_slice", 0), _slice_depth(most), independent=False)
    return new_axis("slice", ceil_divide(points(summed), most)), chunk


def _finished(kernel: Contraction, counter: Symbol, last: Load) -> tuple[Store, ...]:
    """The kernel's stores, given what the last slice has left of its sum."""
    (total,) = sums_of(kernel.scalars)
    value = added([total.start, choose([counter.high], last, number(0, total.dtype))])
    return tuple(store.rewritten(Rewriter(given={total: value})) for store in kernel.stores)


def _adding_to(sums: Load, counter: Symbol) -> Store:
    zero = number(0, sums.dtype)
    return Store(sums.buffer, sums.offset, added([Sum(0, zero), choose([counter.dim - 1], sums, zero)]))


def _on_matrix_unit(kernel: Contraction, target: Target) -> list[Step]:
    """The steps for a matrix unit, or none if it is no quicker. Its tiles copy their operands themselves."""
    (term,), (total,) = kernel.products, sums_of(kernel.scalars)
    axes, run = (*kernel.batch, *kernel.rows, kernel.unit), extent(term.axes[-1])
    # An operand must be linear in its last axis, so that stays whole unless the axes lie end to end.
    is_dense = TermRange(term.axes, 0, points(term.axes), paired=False).product(term) is not None
    keeps_run = not is_dense and isinstance(run, int) and run <= _MATRIX_SLICE
    cut, most = (term.axes[:-1], _MATRIX_SLICE // nominal(run)) if keeps_run else (term.axes, _MATRIX_SLICE)
    counter, chunk = _slices(cut, most)
    terms = TermRange(cut, chunk.first.dim, chunk.rows.dim, paired=False)
    if (part := terms.product(replace(term, weights={0: term.weights[total.number]}))) is None:
        return []
    sums = Load(Buffer(total.dtype, points(axes)), flat(axes))
    adding = replace(kernel, products=(part,), stores=(_adding_to(sums, counter),))
    if (tiling := matrix_tiling(adding, target)) is None:
        return []
    inner = (PartialProduct(**vars(adding), tiling=tiling),)
    reason, stores = f"it sums {nominal(points(part.axes))} terms at a time", _finished(kernel, counter, sums)
    ordered = sorted(moving(*axes), key=lambda axis: -step_along(stores[0].offset, axis))
    return [
        Loop(counter, None, inner, "split_k", reason, kernel.sources, chunk),
        Map(tuple(ordered), stores, kernel.sources),
    ]


def _is_read_in_place(term: Product, dtype: DType, panels: int) -> bool:
    """Whether a copy of the operand would serve too few panels, and its terms lie close as they are."""
    assert isinstance(term.operand, Load)
    stride, run = stride_of(term.operand.offset, term.axes[-1]), extent(term.axes[-1])
    return (
        term.operand.buffer.dtype is dtype
        and panels <= _FEW_PANELS
        and isinstance(stride, int)
        and stride * dtype.itemsize <= _CLOSE_BYTES
        and (len(term.axes) == 1 or (isinstance(run, int) and _LEAST_RUN <= run <= _SLICE))
    )


class _SplitK:
    """Makes the steps that take the place of one deep product.

    The sums lie in the order in which tiles take them, and so does the copy of a slice's operands, if that
    pays. A block of tiles, whose operands stay in L2, meets every panel before the next block starts.
    Rows past the last hold anything, and their sums are never read.
    """

    def __init__(self, kernel: Contraction, target: Target) -> None:
        (self._term,), (self._total,) = kernel.products, sums_of(kernel.scalars)
        self._kernel, self._rows = kernel, nominal(points(kernel.rows))
        dtype, units, paired = self._total.dtype, nominal(extent(kernel.unit)), is_paired(self._term, target)
        copied_as, last = DType.BF16 if paired else dtype, self._term.axes[-1]

        # Whole vectors keep a panel within the units, so that the last one can step back.
        whole = new_axis("unit", units - units % target.lanes(dtype) or units)
        steps = TermRange((), 0, _slice_depth(_SLICE).dim, paired=paired).axes
        copied = Product(steps, Load(Buffer(copied_as, _SLICE), flat(steps)), self._term.weights)
        self._tiling = tiling = _tiling(replace(kernel, unit=whole, products=(copied,)), target)

        self._is_copied = paired or not _is_read_in_place(self._term, dtype, nominal(tiling.panels(units)))
        # An operand must be linear in its last axis, so one that is not copied keeps that axis whole.
        kept = () if self._is_copied or self._term.axes == (last,) else (last,)
        cut, most = self._term.axes[: len(self._term.axes) - len(kept)], _SLICE // nominal(points(kept))
        self._counter, self._chunk = _slices(cut, most)
        self._terms = TermRange(cut, self._chunk.first.dim, self._chunk.rows.dim, paired=paired)
        self._axes = (*self._terms.axes, *kept)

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
        copying *= self._is_copied
        reason = f"it sums {nominal(points(self._axes))} terms at a time"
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
        halves = range(self._terms.width)
        stores = tuple(Store(self._copies, at + half, self._terms.of(operand, half)) for half in halves)
        return Map(moving(*kernel.batch, self._terms.k, tile, row), stores, kernel.sources)

    def _adding(self) -> PartialProduct:
        rows = (self._tile, self._row)
        tile, half = flat((self._block, self._tile)), position(self._terms.half)
        operand: Scalar = Load(self._copies, self._copy_at(tile, position(self._row)) + half)
        if not self._is_copied:
            row = minimum(tile * self._tiling.height + position(self._row), self._rows - 1)
            operand = self._terms.of(Rewriter(locate(row, self._kernel.rows))(self._term.operand), 0)
        weight = self._terms.of(Rewriter(self._in_panel)(self._term.weights[self._total.number]), half)
        sums = Load(self._sums, self._sum_at(position(self._block), flat(rows)))
        tiles = nominal(extent(self._tile))
        sharers = sharers_among(tiles)
        return PartialProduct(
            moving(*self._batch),
            moving(*rows),
            self._unit,
            (Product(self._axes, operand, {0: weight}),),
            (_adding_to(sums, self._counter),),
            self._kernel.sources,
            tiling=replace(self._tiling, shorter=(), block=tiles, prefetched=sharers, piece=0, direct=True),
        )

    def _finishing(
        self, block: int, first_row: int, rows: int, first_panel: int, panels: int, skipped: int
    ) -> Map:
        kernel, row = self._kernel, new_axis("row", rows)
        panel, unit = new_axis("done_panel", panels), new_axis("done_unit", extent(self._unit) - skipped)
        within = Rewriter({self._panel: first_panel + position(panel), self._unit: skipped + position(unit)})
        last = Load(self._sums, self._sum_at(block, position(row)))
        place = Rewriter(self._in_panel | locate(first_row + position(row), kernel.rows))
        stores = tuple(x.rewritten(place).rewritten(within) for x in _finished(kernel, self._counter, last))
        inner = sorted((row, unit), key=lambda axis: -step_along(stores[0].offset, axis))
        return Map(moving(*kernel.batch, panel, *inner), stores, kernel.sources)

    def _copy_at(self, tile: Dim, row: Dim) -> Dim:
        tile += flat(self._kernel.batch) * points((self._block, self._tile))
        return tile * self._pitch + (self._terms.k.dim * self._tiling.height + row) * self._terms.width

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
