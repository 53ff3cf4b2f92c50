"""Lays out a block's own matrices, so that no access along rows or along columns meets a bank twice."""

from dataclasses import dataclass

from recurro.engines.cuda.block.steps import LEAST_SIDE, most
from recurro.engines.cuda.context import HALVES
from recurro.ir.dims import Dim
from recurro.lower.scalar import Buffer

#: The 16-bit elements in a word of 16 bytes. Tensor cores read such words from eight rows at a time.
CORE = 8
_PANELS = 64, 32, 16
#: The bytes after which the pattern of a swizzle repeats. Other matrices start at a line of the banks.
SWIZZLE_BYTES, _LINE_BYTES = 1024, 128


@dataclass(frozen=True)
class MatrixLayout:
    """Rows of `width` elements, which are padded to an odd multiple of 8.

    A 16-bit matrix is cut into `panel`s of so many columns instead, if it can be. The words of a panel's rows
    are swizzled as a group's tensor cores want them, which also lets copies write whole lines.
    """

    rows: int
    width: int
    itemsize: int
    panel: int | None

    @staticmethod
    def of(buffer: Buffer) -> "MatrixLayout":
        size, width = most(buffer.size), most(buffer.width)
        width = width if LEAST_SIDE <= width < size else size
        rows = -(-size // width)
        panels = (n for n in _PANELS if buffer.dtype in HALVES and width % n == rows % CORE == 0)
        return MatrixLayout(rows, width, buffer.dtype.itemsize, next(panels, None))

    @property
    def pitch(self) -> int:
        return self.panel or (-(-self.width // CORE) | 1) * CORE

    @property
    def bytes(self) -> int:
        unit = SWIZZLE_BYTES if self.panel else _LINE_BYTES
        return -(-self.rows * (self.width if self.panel else self.pitch) * self.itemsize // unit) * unit

    def place(self, offset: Dim) -> Dim:
        """Where an element lies before the swizzle."""
        if self.rows == 1:
            return offset
        row, column = offset // self.width, offset % self.width
        if self.panel is None:
            return row * self.pitch + column
        return (column // self.panel * self.rows + row) * self.panel + column % self.panel
