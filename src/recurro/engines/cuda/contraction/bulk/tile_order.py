"""Describes tile order, in which any tile of a factor is one run of memory for each stage."""

from dataclasses import dataclass

from recurro.engines.cuda.implicit.factors import LINE, TF32_NUDGE
from recurro.engines.cuda.maps.runs import WIDEST
from recurro.ir.dims import Dim, ceil_divide
from recurro.ir.dtype import DType
from recurro.lower.scalar import Apply, Buffer, Load, Number, Scalar
from recurro.lower.views import converted

#: Tensor cores read 16 bytes of this many lines together.
EIGHT = 8
#: Weights are ordered so that a thread has this many neighbouring units, and four threads a group of them.
WIDTH, UNIT_GROUP = 4, 16
#: The elements in a stage of a split factor, whose line has their high parts and then their low parts.
SPLIT_DEPTH = 32


@dataclass(frozen=True)
class TileOrder:
    """A matrix that goes by stages, then by eight lines, then by chunks of 16 bytes, and then by lines."""

    lines: Dim
    stages: Dim
    dtype: DType

    @staticmethod
    def of(rows: Dim, depth: Dim, dtype: DType) -> "TileOrder":
        return TileOrder(ceil_divide(rows, EIGHT) * EIGHT, ceil_divide(depth, LINE // dtype.itemsize), dtype)

    @property
    def depth(self) -> Dim:
        return self.stages * (LINE // self.dtype.itemsize)

    @property
    def size(self) -> Dim:
        return self.lines * self.depth

    def offset(self, line: Dim, k: Dim) -> Dim:
        depth, chunk = LINE // self.dtype.itemsize, WIDEST // self.dtype.itemsize
        eights = k // depth * self.lines + line // EIGHT * EIGHT
        return eights * depth + (k % depth // chunk * EIGHT + line % EIGHT) * chunk + k % chunk


@dataclass(frozen=True)
class Tiled:
    """A factor in tile order, with zeros past its depth, from `start` on in a buffer.

    A split one also has `scales`, which is the load of that of its first line.
    """

    buffer: Buffer
    start: Dim
    order: TileOrder
    scales: Load | None = None


def held_as(value: Scalar, dtype: DType) -> Scalar:
    """What to store so that tensor cores multiply `value`, rounded. They take float32 as tf32."""
    value = converted(value, dtype.computed_as)
    return Apply("mul", (value, Number(TF32_NUDGE, dtype))) if dtype is DType.F32 else value
