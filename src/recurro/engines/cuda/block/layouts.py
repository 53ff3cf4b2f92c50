"""Lays out a block's own matrices, so that its accesses along rows and along columns meet no bank twice."""

from dataclasses import dataclass

from recurro.engines.cuda.block.steps import LEAST_SIDE, most
from recurro.ir.dims import Dim
from recurro.lower.scalar import Buffer

#: The rows and columns of a core matrix, which the tensor cores of a group read as a whole.
CORE = 8
#: From one core matrix to the next in its rows. The gap spreads the pieces of one row over the banks.
CORE_PITCH = CORE * (CORE + 1)


@dataclass(frozen=True)
class MatrixLayout:
    """Rows of `width` elements. They are padded to an odd multiple of 8, or cut into core matrices."""

    size: int
    width: int
    in_cores: bool = False

    @staticmethod
    def of(buffer: Buffer, in_cores: bool) -> "MatrixLayout":
        width = buffer.width if isinstance(buffer.width, int) and buffer.width >= LEAST_SIDE else None
        return MatrixLayout(most(buffer.size), width or most(buffer.size), in_cores)

    @property
    def pitch(self) -> int:
        """From one row to the next, or from one row of core matrices to the next."""
        cores = -(-self.width // CORE)
        return cores * CORE_PITCH if self.in_cores else (cores | 1) * CORE

    @property
    def elements(self) -> int:
        rows = -(-self.size // self.width)
        return (-(-rows // CORE) if self.in_cores else rows) * self.pitch

    def place(self, offset: Dim) -> Dim:
        if self.width == self.size:
            return offset
        row, column = offset // self.width, offset % self.width
        if not self.in_cores:
            return row * self.pitch + column
        return row // CORE * self.pitch + column // CORE * CORE_PITCH + row % CORE * CORE + column % CORE
