"""Chooses whether a contraction goes to the matrix unit, and in what tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from recurro.engines.cpu.contraction.multipliers import Multiplier, is_shared, multiplier_of, stored_dtype
from recurro.engines.cpu.contraction.schedule import (
    MOST_SHARERS,
    Tiling,
    choose_tiling,
    epilogue_size,
    rows_at_once,
    weight_bytes,
)
from recurro.engines.cpu.contraction.tiles import operand_load
from recurro.engines.cpu.machine.instruction_sets import ROW_BYTES, DotInstruction
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import bounds, ceil_divide, stride_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Product, sums_of
from recurro.lower.offsets import expected, nominal, points
from recurro.lower.scalar import Load, Widened, extent, walk
from recurro.lower.storage import storage_of

#: How many terms of bfloat16 hold a number of each dtype exactly. Any other is a float32 first.
_TERMS = {DType.F32: 3, DType.F16: 2, DType.BF16: 1, DType.I8: 1, DType.U8: 1}
#: Besides that of the first terms, these products of terms reach float32's last bit. Each shares a factor
#: with the one before it.
_CORRECTIONS = ((2, 0), (1, 0), (1, 1), (0, 1), (0, 2))
#: The matrix unit must be this much quicker by estimate, since it also slows the core's clock.
_MARGIN = 1.15
#: The most rows in a block.
_MOST_BLOCK_ROWS = 256
#: The deepest product. A tile's copy of the operand then fills much of L2.
_DEEPEST = 1 << 14
#: The deepest split product. Its sums are not made in parts, so their error grows with the depth.
_DEEPEST_SPLIT = 2048
#: The unit takes as long for one row as for 16. Vector registers are quicker below so many rows, by whether
#: the product is split and the dtype of its sums.
LEAST_ROWS = {(True, DType.F32): 12, (False, DType.F32): 4, (False, DType.I32): 6}
#: What stands for a number of rows that may be any.
_SOME_ROWS = 16
#: From this many tiles, a block gains by asking for the next panel as it goes.
_PREFETCHING_TILES = 2
#: Cycles for a row of an operand's square: to copy it, to transpose it, and to split it.
_COPYING, _TRANSPOSING, _SPLITTING_OPERAND = 3, 24, 20
#: Cycles for a row of a square of weights: to pack it, and to split it.
_PACKING, _SPLITTING_WEIGHTS = 6, 16
#: Cycles for each pass over a vector of sums in memory.
_FINISHING = 1.5
#: So many vectors go through the epilogue side by side.
_INTERLEAVED = 4


@dataclass(frozen=True)
class MatrixProduct:
    """How one product is done: its `instruction`, and the terms of which its factors are made.

    A product that `is_split` takes floats apart into terms of bfloat16. Any other has one term of each.
    """

    instruction: DotInstruction
    #: How the weights are packed for the unit. With a depth of 1 they are still floats, and are split as they
    #: are used. That takes time, but no memory.
    layout: Multiplier
    is_split: bool = False
    operand_terms: int = 1
    weight_terms: int = 1
    #: The factor that passes by while L1 keeps the other, if either fits there.
    passing: Literal["operand", "weights", None] = None

    @property
    def corrections(self) -> list[tuple[int, int]]:
        """The other terms of the operand and of the weights that meet, besides the first of each."""
        return [(a, b) for a, b in _CORRECTIONS if a < self.operand_terms and b < self.weight_terms]

    @property
    def weight_bytes(self) -> int:
        """The size of one packed weight."""
        return self.layout.weights.itemsize * (self.weight_terms if self.layout.depth > 1 else 1)


@dataclass(frozen=True)
class MatrixTiling(Tiling):
    """A tiling for the matrix unit. Its `lanes` are a register's side, and its `height` one or two of those.

    A tile takes its panel's columns a `group` at a time. The `multipliers` are for the rows that vector
    registers do.
    """

    products: tuple[MatrixProduct, ...] = field(kw_only=True)
    group: int = field(kw_only=True)
    #: So many panels are multiplied before any is finished, since the change between the two is slow.
    run: int = field(kw_only=True)
    #: In a call with fewer rows, the products are left to vector registers.
    least_rows: int = field(kw_only=True)

    by_columns: ClassVar[bool] = True

    @property
    def is_split(self) -> bool:
        return self.products[0].is_split

    def __str__(self) -> str:
        what = "float32 in parts" if self.is_split else self.products[0].instruction.weights
        return f"tiles of {self.height} rows by {self.width * self.lanes} units on the matrix unit, {what}"


def matrix_tiling(
    kernel: Contraction, target: Target, rows: int | None = None, threads: int = 1, *, reused: bool = False
) -> MatrixTiling | None:
    """The tiling for the matrix unit, or None unless that is quicker than vector registers are.

    `rows` stands in for a number that is known only at run time, and `threads` share the panels. Weights that
    arrive at run time are packed for just these rows, unless they are `reused` by many steps.
    """
    if not (target.matrix_products and target.choices.matrix_unit):
        return None
    loads = (x for term in kernel.products for x in walk(term.weights.values()) if isinstance(x, Load))
    used_once = not reused and any(x.buffer.role != "constant" for x in loads)
    if not (products := _products(kernel, target, used_once)):
        return None
    size, least = points(kernel.rows), LEAST_ROWS[products[0].is_split, products[0].instruction.sums]
    count = rows_at_once(kernel, rows or expected(size))
    ways = [_in_vectors(term, x, target) for term, x in zip(kernel.products, products, strict=True)]
    if all(ways) and not products[0].is_split and not isinstance(size, int):
        # The next call may have many rows, and one with few loses little. Terms would cost it memory.
        count = max(count, rows_at_once(kernel, _SOME_ROWS))
    if count < least:
        return None
    found = _tiling(kernel, target, products, count, threads, used_once)
    if all(ways):
        found = replace(found, multipliers=tuple(filter(None, ways)), least_rows=least)
    plain = choose_tiling(kernel, target, count, threads=threads)
    return found if _MARGIN * found.product_cycles < plain.product_cycles else None


def cycles_per_weight(operand: DType, rows: int, target: Target) -> float:
    """Roughly, the time in which the matrix unit multiplies so many rows by one weight, or infinity."""
    is_split = operand is DType.F32 and target.choices.split_floats and rows >= LEAST_ROWS[True, operand]
    way, unit = target.matrix_products.get(DType.BF16 if is_split else operand), target.isa.matrix_unit
    if not (way and unit and target.choices.matrix_unit):
        return math.inf
    products = -(-rows // unit.side) * (1 + is_split * len(_CORRECTIONS))
    return products * target.costs.matrix_product_cycles / (unit.side**2 * way.depth)


def _products(kernel: Contraction, target: Target, used_once: bool) -> list[MatrixProduct]:
    """Empty unless the unit can do all the kernel's products, in one way."""
    sums, *others = {x.dtype for x in sums_of(kernel.scalars)}
    depths = [bounds(points(term.axes))[1] for term in kernel.products]
    if others or max(depths) > _DEEPEST:
        return []
    exact = [_exact(term, sums, target) for term in kernel.products]
    if all(exact):
        return list(filter(None, exact))
    halves = target.matrix_products.get(DType.BF16)
    if not (halves and target.choices.split_floats and sums is DType.F32 and max(depths) <= _DEEPEST_SPLIT):
        return []
    return [
        _split(term, halves, target, ahead=not (used_once or is_shared(term))) for term in kernel.products
    ]


def _narrow(term: Product) -> Product:
    """Weights that vector registers would rather have wide stay narrow here."""
    return replace(
        term, weights={n: x.operand if isinstance(x, Widened) else x for n, x in term.weights.items()}
    )


def _weights_dtype(term: Product, sums: DType) -> DType:
    return storage_of(_narrow(term).weights.values(), sums)


def _in_vectors(term: Product, product: MatrixProduct, target: Target) -> Multiplier | None:
    """How vector registers do some rows, if they can. Unless it is split, they must read the same weights."""
    if product.is_split:
        return _in_floats(term, target)
    layout = product.layout
    way = multiplier_of(_narrow(term), layout.sums, target, 1, target.lanes(layout.sums))
    return way if (way.weights, way.depth) == (layout.weights, layout.depth) and not way.reloads else None


def _paired(instruction: DotInstruction) -> Multiplier:
    return Multiplier(instruction.operand, instruction.weights, instruction.sums, instruction.depth)


def _exact(term: Product, sums: DType, target: Target) -> MatrixProduct | None:
    found = target.matrix_products.get(stored_dtype(term.operand))
    if not found or (found.weights, found.sums) != (_weights_dtype(term, sums), sums):
        return None
    return MatrixProduct(found, _paired(found))


def _split(term: Product, halves: DotInstruction, target: Target, *, ahead: bool) -> MatrixProduct:
    ours, theirs = (_TERMS.get(x, 3) for x in (stored_dtype(term.operand), _weights_dtype(term, DType.F32)))
    return MatrixProduct(halves, _paired(halves) if ahead else _in_floats(term, target), True, ours, theirs)


def _in_floats(term: Product, target: Target) -> Multiplier:
    weights = storage_of(term.weights.values(), DType.F32)
    is_slow = weights is DType.F16 and not target.converts_float16
    return Multiplier(stored_dtype(term.operand), DType.F32 if is_slow else weights, DType.F32)


def _squares(term: Product, product: MatrixProduct, side: int) -> int:
    step = product.layout.depth
    elements = points(term.axes[:-1]) * ceil_divide(extent(term.axes[-1]), step) * step
    return -(-nominal(elements) // (side * product.instruction.depth))


def _staging_cycles(term: Product, product: MatrixProduct, squares: int) -> int:
    """The time to copy one row of the operand. Each tap has a vector of its own, and one for an odd end."""
    is_run = stride_of(operand_load(term).offset, term.axes[-1]) == 1
    taps = nominal(points(term.axes[:-1])) * (1 + (extent(term.axes[-1]) % product.layout.depth != 0))
    return (squares + taps // 2) * (
        _COPYING + (not is_run) * _TRANSPOSING + product.is_split * _SPLITTING_OPERAND
    )


def _tiling(
    kernel: Contraction,
    target: Target,
    products: Sequence[MatrixProduct],
    rows: int,
    threads: int,
    used_once: bool,
) -> MatrixTiling:
    unit, costs = target.isa.matrix_unit, target.costs
    assert unit is not None
    side, sums, batch = unit.side, len(sums_of(kernel.scalars)), nominal(points(kernel.batch))
    vectors = -(-nominal(extent(kernel.unit)) // side)
    height = side if bounds(points(kernel.rows))[1] <= side else 2 * side
    group = unit.registers // 2 // (height // side)
    # A panel has whole groups for each product, unless three columns are nearly one.
    width = next(n for n in (1, 2, 4) if all(n * len(x.weights) % group in (0, 3) for x in kernel.products))
    width = min(width, -(-vectors // -(-threads // batch)))
    panels = -(-batch * -(-vectors // width) // threads)

    terms = [(term, x, _squares(term, x, side)) for term, x in zip(kernel.products, products, strict=True)]
    row_bytes = ROW_BYTES * sum(count * x.operand_terms for _, x, count in terms)
    most = max(1, min(_MOST_BLOCK_ROWS, target.l2_bytes // 3 // row_bytes) // height)
    blocks = -(-rows // (most * height))
    tiles = -(-rows // (blocks * height))
    block = tiles if isinstance(points(kernel.rows), int) else most
    apart = len(products) if products[0].is_split else 1
    run = max(1, 2 * target.l1_bytes // 3 // (tiles * height * width * sums * apart * ROW_BYTES))
    size = (
        panels
        * width
        * side
        * sum(nominal(points(t.axes)) * len(t.weights) * x.weight_bytes for t, x, _ in terms)
    )

    def passing(product: MatrixProduct, count: int) -> MatrixProduct:
        kept = product.operand_terms * height if tiles == 1 else product.weight_terms * group * side
        fits = kept * count * ROW_BYTES <= target.l1_bytes
        return replace(product, passing=("weights" if tiles == 1 else "operand") if fits else None)

    # As for vector tiles, the weights count as coming from L2, however large they are.
    multiplying = 0.0
    arranging: float = blocks * -(-panels // run) * costs.matrix_switch_cycles
    arranging += panels * width * sums * rows * _FINISHING * (1 + products[0].is_split)
    for term, product, count in terms:
        columns, is_split_in_use = panels * width * len(term.weights), product.layout.depth == 1
        each = (
            count * (1 + len(product.corrections)) * costs.matrix_product_cycles + costs.matrix_store_cycles
        )
        multiplying += columns * -(-rows // side) * each
        for_line = is_split_in_use * _SPLITTING_WEIGHTS + used_once * _PACKING * (1 + is_split_in_use)
        arranging += columns * count * side * blocks * for_line
        arranging += -(-batch // threads) * rows * _staging_cycles(term, product, count)
    cycles = multiplying + arranging
    if products[
        0
    ].is_split:  # But terms take half as much room again as floats, which may be too much for L2.
        plain = weight_bytes(kernel, target) * batch // threads
        cycles += blocks * max(0, size - max(plain, 3 * target.l2_bytes // 4)) / costs.l3_rate
    per_vector = cycles * threads / (batch * rows * vectors)
    is_prefetched = size > target.l2_bytes // 2 and tiles >= _PREFETCHING_TILES
    return MatrixTiling(
        lanes=side,
        height=height,
        width=width,
        shorter=(),
        block=block,
        prefetched=is_prefetched * min(1 << tiles.bit_length() - 1, MOST_SHARERS),
        piece=0,
        direct=False,
        interleaved=max(width, _INTERLEAVED),
        multipliers=tuple(x.layout for x in products),
        product_cycles=cycles,
        cycles_per_point=(per_vector + epilogue_size(kernel) / costs.instructions_per_cycle) / side,
        products=tuple(passing(x, count) for _, x, count in terms),
        group=group,
        run=run,
        least_rows=0,
    )
