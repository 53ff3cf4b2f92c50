"""What the writers of a bulk product's kernel have in common."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.contraction.bulk.schedule import BulkBlocking, BulkShape
from recurro.engines.cuda.contraction.bulk.tile_order import Tiled
from recurro.engines.cuda.contraction.matrices import Factor
from recurro.engines.cuda.scalars import Scalars
from recurro.engines.cuda.writer import CudaWriter, type_name
from recurro.ir.dims import Dim
from recurro.lower.kernels import Contraction
from recurro.lower.offsets import points
from recurro.lower.scalar import extent

Side = Literal["operand", "weights"]
SIDES: tuple[Side, ...] = ("operand", "weights")


class BulkTerm(NamedTuple):
    """One product, which adds to the sums of those `numbers`. `factors` are what was packed."""

    numbers: tuple[int, ...]
    operand: Tiled
    weights: Tiled
    factors: tuple[Factor, Factor]


@dataclass(frozen=True)
class BulkProduct:
    """A contraction with its factors in tile order. It is that `step` of a loop, or else 0."""

    kernel: Contraction
    terms: tuple[BulkTerm, ...]
    shape: BulkShape
    step: Dim


class BulkWriter:
    """The text of one kernel. Within the loop over tiles, it has their `first_row` and `first_unit`."""

    def __init__(self, product: BulkProduct, blocking: BulkBlocking, context: CudaContext) -> None:
        self.product, self.kernel, self.shape = product, product.kernel, product.shape
        self.blocking, self.code = blocking, CudaWriter()
        self.scalars = Scalars(self.code, context.checks, namespaces=context.namespaces)
        self.rows, self.units = points(self.kernel.rows), extent(self.kernel.unit)

    def stages(self, term: BulkTerm) -> tuple[str, str]:
        """The block's first stage of a term, and their number."""
        code, parts, stages = self.code, self.blocking.parts, term.operand.order.stages
        if parts == 1:
            return "0", code.index(stages)
        first, end = (f"int((blockIdx.x % {parts} + {n}) * {code.index(stages)} / {parts})" for n in (0, 1))
        return code.let("int", first), code.let("int", f"{end} - {first}")

    def lines(self, term: BulkTerm, side: Side) -> tuple[Tiled, str, int]:
        """A factor, the tile's first line in it, and the number of its lines."""
        if side == "operand":
            return term.operand, "first_row", self.blocking.rows
        gates = len(term.numbers)
        return term.weights, f"i64(first_unit) * {gates}", self.blocking.units * gates

    def new_sums(self, columns: int) -> str:
        return self.code.array(f"Sums<{type_name(self.shape.dtype)}, 1, {columns // 8}>", "sums")
