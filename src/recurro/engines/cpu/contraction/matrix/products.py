"""Finds the instruction with which the matrix unit can do a product, and the terms of its factors."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from recurro.engines.cpu.contraction.multipliers import (
    Multiplier,
    is_shared,
    multiplier_of,
    packed_dtype,
    stored_dtype,
)
from recurro.engines.cpu.machine.instruction_sets import ROW_BYTES, DotInstruction
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import Dim, bounds, ceil_divide
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Product, sums_of
from recurro.lower.offsets import points
from recurro.lower.scalar import Widened, extent
from recurro.lower.storage import storage_of

#: How many terms of bfloat16 hold a number of each dtype exactly. Any other is a float32 first.
_TERMS = {DType.F32: 3, DType.F16: 2, DType.BF16: 1, DType.I8: 1, DType.U8: 1}
#: Besides that of the first terms, these products of terms reach float32's last bit. Each shares a factor
#: with the one before it.
_CORRECTIONS = ((2, 0), (1, 0), (1, 1), (0, 1), (0, 2))
#: The deepest product. A tile's copy of the operand then fills much of L2.
_DEEPEST = 1 << 14
#: The deepest split product. Its sums are not made in parts, so their error grows with the depth.
_DEEPEST_SPLIT = 2048
#: The unit takes as long for one row as for 16. Vector registers are quicker below so many rows, by whether
#: the product is split and the dtype of its sums.
LEAST_ROWS = {(True, DType.F32): 12, (False, DType.F32): 4, (False, DType.I32): 6}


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
        return self.layout.weights.itemsize * (1 if self.is_split_in_use else self.weight_terms)

    @property
    def is_split_in_use(self) -> bool:
        return self.layout.depth == 1

    def run(self, term: Product) -> Dim:
        """The elements that each tap takes up. A last step that has moved back meets some of them twice."""
        return ceil_divide(extent(term.axes[-1]), self.layout.depth) * self.layout.depth

    def squares(self, term: Product) -> Dim:
        """How many squares the taps take up, when they lie end to end."""
        return ceil_divide(
            points(term.axes[:-1]) * self.run(term), ROW_BYTES // self.instruction.operand.itemsize
        )


def matrix_products(kernel: Contraction, target: Target, used_once: bool) -> list[MatrixProduct]:
    """Empty unless the unit can do all the kernel's products, in one way."""
    sums, *others = {x.dtype for x in sums_of(kernel.scalars)}
    least, depths = zip(*(bounds(points(term.axes)) for term in kernel.products), strict=True)
    if others or min(least) < 1 or max(depths) > _DEEPEST or extent(kernel.unit) == 0:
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


def in_vectors(term: Product, product: MatrixProduct, target: Target) -> Multiplier | None:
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
    return Multiplier(stored_dtype(term.operand), packed_dtype(term, DType.F32, target), DType.F32)


def cycles_per_weight(operand: DType, rows: int, target: Target) -> float:
    """Roughly, the time in which the matrix unit multiplies so many rows by one weight, or infinity."""
    is_split = operand is DType.F32 and target.choices.split_floats and rows >= LEAST_ROWS[True, operand]
    way, unit = target.matrix_products.get(DType.BF16 if is_split else operand), target.isa.matrix_unit
    if not (way and unit and target.choices.matrix_unit):
        return math.inf
    products = -(-rows // unit.side) * (1 + is_split * len(_CORRECTIONS))
    return products * target.costs.matrix_product_cycles / (unit.side**2 * way.depth)
