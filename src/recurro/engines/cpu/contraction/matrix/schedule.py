"""Chooses whether a contraction goes to the matrix unit, and in what tiles."""

from collections.abc import Sequence
from dataclasses import replace

from recurro.engines.cpu.contraction.matrix.products import (
    LEAST_ROWS,
    MatrixProduct,
    in_vectors,
    matrix_products,
)
from recurro.engines.cpu.contraction.matrix.tiling import MatrixTiling, cycles_of, packed_bytes
from recurro.engines.cpu.contraction.schedule import (
    Tiling,
    choose_tiling,
    epilogue_size,
    rows_at_once,
    sharers_among,
)
from recurro.engines.cpu.machine.instruction_sets import ROW_BYTES
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import bounds
from recurro.lower.kernels import Contraction, sums_of
from recurro.lower.offsets import expected, nominal, points
from recurro.lower.scalar import extent

#: The matrix unit must be this much quicker by estimate, since it also slows the core's clock.
_MARGIN = 1.15
#: The most rows in a block.
_MOST_BLOCK_ROWS = 256
#: What stands for a number of rows that may be any.
_SOME_ROWS = 16
#: So many vectors go through the epilogue side by side.
_INTERLEAVED = 4


def best_tiling(kernel: Contraction, target: Target) -> Tiling:
    """For a kernel of its own: on the matrix unit, or else in vector registers."""
    return matrix_tiling(kernel, target) or choose_tiling(kernel, target)


def matrix_tiling(
    kernel: Contraction, target: Target, rows: int | None = None, threads: int = 1, *, reused: bool = False
) -> MatrixTiling | None:
    """The tiling for the matrix unit, or None unless that is quicker than vector registers are.

    `rows` stands in for a number that is known only at run time, and `threads` share the panels. Weights that
    arrive at run time are packed for just these rows, unless they are `reused` by many steps.
    """
    if not (target.matrix_products and target.choices.matrix_unit):
        return None
    used_once = not (reused or all(term.has_stored_weights for term in kernel.products))
    if not (products := matrix_products(kernel, target, used_once)):
        return None
    size, least = points(kernel.rows), LEAST_ROWS[products[0].is_split, products[0].instruction.sums]
    count = rows_at_once(kernel, rows or expected(size))
    ways = [in_vectors(term, x, target) for term, x in zip(kernel.products, products, strict=True)]
    if all(ways) and not products[0].is_split and not isinstance(size, int):
        # The next call may have many rows, and one with few loses little. Terms would cost it memory.
        count = max(count, rows_at_once(kernel, _SOME_ROWS))
    if count < least:
        return None
    found = _tiling(kernel, target, products, count, threads)
    if all(ways):
        found = replace(found, multipliers=tuple(filter(None, ways)), least_rows=least)
    cycles = cycles_of(kernel, found, target, count, threads, used_once=used_once)
    if _MARGIN * cycles >= choose_tiling(kernel, target, count, threads=threads).product_cycles:
        return None
    finishing = epilogue_size(kernel) / target.costs.instructions_per_cycle / found.lanes
    per_point = cycles * threads / (count * nominal(points((*kernel.batch, kernel.unit))))
    return replace(found, product_cycles=cycles, cycles_per_point=per_point + finishing)


def _tiling(
    kernel: Contraction, target: Target, products: Sequence[MatrixProduct], rows: int, threads: int
) -> MatrixTiling:
    """The tiling, without its estimates."""
    unit, size = target.isa.matrix_unit, points(kernel.rows)
    assert unit is not None
    side, sharers = unit.side, -(-threads // nominal(points(kernel.batch)))
    height = side if bounds(size)[1] <= side else 2 * side
    group = unit.registers // 2 // (height // side)
    # A panel has whole groups for each product, unless three columns are nearly one.
    width = next(n for n in (1, 2, 4) if all(n * len(x.weights) % group in (0, 3) for x in kernel.products))
    width = min(width, -(-nominal(extent(kernel.unit)) // (side * sharers)))

    depths = [ROW_BYTES * nominal(x.squares(term)) for term, x in zip(kernel.products, products, strict=True)]
    row_bytes = sum(depth * x.operand_terms for depth, x in zip(depths, products, strict=True))
    most = max(1, min(_MOST_BLOCK_ROWS, target.l2_bytes // 3 // row_bytes) // height)
    blocks = -(-rows // (most * height))
    tiles = -(-rows // (blocks * height))
    sums = width * len(sums_of(kernel.scalars)) * (len(products) if products[0].is_split else 1)
    is_far = packed_bytes(kernel, products) // threads > target.l2_bytes // 2

    def passing(product: MatrixProduct, depth: int) -> MatrixProduct:
        kept = product.operand_terms * height if tiles == 1 else product.weight_terms * group * side
        fits = kept * depth <= target.l1_bytes
        return replace(product, passing=("weights" if tiles == 1 else "operand") if fits else None)

    return MatrixTiling(
        lanes=side,
        height=height,
        width=width,
        shorter=(),
        block=tiles if isinstance(size, int) else most,
        prefetched=(is_far and tiles > 1) * sharers_among(tiles),
        piece=0,
        direct=False,
        interleaved=max(width, _INTERLEAVED),
        multipliers=tuple(x.layout for x in products),
        product_cycles=0,
        cycles_per_point=0,
        products=tuple(map(passing, products, depths)),
        group=group,
        run=max(1, 2 * target.l1_bytes // 3 // (tiles * height * sums * ROW_BYTES)),
        least_rows=0,
    )
