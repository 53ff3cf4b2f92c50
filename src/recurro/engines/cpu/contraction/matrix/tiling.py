"""The schedule of a contraction on the matrix unit, and an estimate of its time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from recurro.engines.cpu.contraction.matrix.products import MatrixProduct
from recurro.engines.cpu.contraction.schedule import (
    Tiling,
    weight_bytes,
)
from recurro.engines.cpu.contraction.tiles import operand_load
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import stride_of
from recurro.lower.kernels import Contraction, Product, sums_of
from recurro.lower.offsets import nominal, points
from recurro.lower.scalar import extent

#: Cycles for a row of an operand's square: to copy it, to transpose it, and to split it.
_COPYING, _TRANSPOSING, _SPLITTING_OPERAND = 3, 14, 20
#: Cycles for a row of a square of weights: to pack it, and to split it.
_PACKING, _SPLITTING_WEIGHTS = 6, 16
#: Cycles for each pass over a vector of sums in memory.
_FINISHING = 1.5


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


def packed_bytes(kernel: Contraction, products: Sequence[MatrixProduct]) -> int:
    """The size of the weights that the unit reads, for all the members of the batch."""
    terms = zip(kernel.products, products, strict=True)
    for_unit = sum(nominal(points(term.axes)) * len(term.weights) * x.weight_bytes for term, x in terms)
    return nominal(points((*kernel.batch, kernel.unit))) * for_unit


def cycles_of(
    kernel: Contraction, tiling: MatrixTiling, target: Target, rows: int, threads: int, *, used_once: bool
) -> float:
    """The time of one of the `threads` that share the panels. Weights that are `used_once` are packed too.

    As for vector tiles, the weights count as coming from L2, however large they are.
    """
    costs, batch = target.costs, nominal(points(kernel.batch))
    panels = -(-batch * nominal(tiling.panels(extent(kernel.unit))) // threads)
    blocks, strips = -(-rows // (tiling.block * tiling.height)), -(-rows // tiling.lanes)
    cycles: float = blocks * -(-panels // tiling.run) * costs.matrix_switch_cycles
    cycles += panels * tiling.width * len(sums_of(kernel.scalars)) * rows * _FINISHING * (1 + tiling.is_split)
    for term, product in zip(kernel.products, tiling.products, strict=True):
        columns, squares = panels * tiling.width * len(term.weights), nominal(product.squares(term))
        multiplying = squares * (1 + len(product.corrections)) * costs.matrix_product_cycles
        cycles += columns * strips * (multiplying + costs.matrix_store_cycles)
        for_line = used_once * _PACKING
        if product.is_split_in_use:
            for_line = 2 * for_line + _SPLITTING_WEIGHTS
        cycles += blocks * columns * squares * tiling.lanes * for_line
        cycles += -(-batch // threads) * rows * _staging_cycles(term, product)
    if tiling.is_split:
        # But terms take half as much room again as floats, which may be too much for L2.
        held = max(weight_bytes(kernel, target) * batch // threads, 3 * target.l2_bytes // 4)
        cycles += blocks * max(0, packed_bytes(kernel, tiling.products) // threads - held) / costs.l3_rate
    return cycles


def _staging_cycles(term: Product, product: MatrixProduct) -> int:
    """The time to copy one row of the operand. Each tap has a vector of its own, and one for an odd end."""
    is_run = stride_of(operand_load(term).offset, term.axes[-1]) == 1
    taps = nominal(points(term.axes[:-1])) * (1 + (extent(term.axes[-1]) % product.layout.depth != 0))
    each = _COPYING + (not is_run) * _TRANSPOSING + product.is_split * _SPLITTING_OPERAND
    return nominal(product.squares(term)) * each + taps // 2 * _COPYING
