"""The decisions that a user may take in place of the CPU engine's cost models."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Choices:
    """Choices overrule the cost models. The defaults leave every decision to them."""

    #: What the threads of a recurrence share.
    split: Literal["rows", "units"] | None = None
    #: Whether a recurrence of one row may hide its product with the input inside its steps.
    overlap: bool = True
    winograd: bool = True
    matrix_unit: bool = True
    #: Whether it may take float32 in parts. That keeps it so busy that a processor may soon slow it down.
    split_floats: bool = False
    #: Upper bounds, or 0 for none: on a register tile, and on the rows that go through all steps together.
    tile_rows: int = 0
    tile_vectors: int = 0
    block_rows: int = 0

    def allows_tile(self, height: int, width: int) -> bool:
        return height <= (self.tile_rows or height) and width <= (self.tile_vectors or width)
