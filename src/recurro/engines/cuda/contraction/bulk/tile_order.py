"""Describes tile order, in which any tile of a factor is one run of memory for each stage."""

from dataclasses import dataclass

from recurro.engines.cuda.implicit.factors import LINE, TF32_NUDGE
from recurro.engines.cuda.maps.runs import WIDEST
from recurro.engines.cuda.splitting import parts_of
from recurro.ir.dims import Dim, ceil_divide
from recurro.ir.dtype import DType
from recurro.lower.scalar import Apply, Buffer, Load, Number, Scalar
from recurro.lower.views import converted

#: Tensor cores read 16 bytes of this many lines together.
EIGHT = 8
#: Weights are ordered so that a thread has this many neighbouring units, and four threads a group of them.
WIDTH, UNIT_GROUP = 4, 16
#: The last bit of a low part at the scale 1.
_LEAST_KEPT = 2.0**-49


@dataclass(frozen=True)
class TileOrder:
    """A matrix that goes by stages, then by eight lines, then by chunks of 16 bytes, and then by lines.

    Tensor cores take it as `cores`, or without that as the parts of split float32. Zeros follow its `depth`.
    """

    lines: Dim
    depth: Dim
    cores: DType | None

    @property
    def dtype(self) -> DType:
        return self.cores or DType.F16

    @property
    def stages(self) -> Dim:
        return ceil_divide(self.depth, stage_depth(self.cores))

    @property
    def size(self) -> Dim:
        return self.lines * self.stages * (LINE // self.dtype.itemsize)

    def offsets(self, line: Dim, k: Dim) -> list[Dim]:
        """Those of an element's parts. In a stage, a split line has its high parts and then its low parts."""
        depth, itemsize = stage_depth(self.cores), self.dtype.itemsize
        chunk, whole = WIDEST // itemsize, LINE // itemsize
        eights = k // depth * self.lines + line // EIGHT * EIGHT
        first = eights * whole + (k % depth // chunk * EIGHT + line % EIGHT) * chunk + k % chunk
        return [first + n * EIGHT for n in range(0, whole, depth)]


@dataclass(frozen=True)
class Tiled:
    """A factor in tile order, from `start` on in a buffer.

    A split one has `scales`, which is the load of that of its first line, unless `held_as` has split it.
    """

    buffer: Buffer
    start: Dim
    order: TileOrder
    scales: Load | None = None


def stage_depth(cores: DType | None) -> int:
    return LINE // (cores or DType.F32).itemsize


def held_as(value: Scalar, cores: DType | None) -> tuple[Scalar, ...]:
    """What to store so that tensor cores multiply `value`, rounded. They take float32 as tf32.

    If it is split, its scale is 1. Only a zero then has parts that are zero, as `Scales` expects.
    """
    value = converted(value, (cores or DType.F32).computed_as)
    if cores:
        return (Apply("mul", (value, Number(TF32_NUDGE, cores))) if cores is DType.F32 else value,)
    nothing, least, one = (Number(x, DType.F32) for x in (0.0, _LEAST_KEPT, 1.0))
    size = Apply("abs", (value,))
    is_lost = Apply("and", (Apply("lt", (nothing, size)), Apply("lt", (size, least))))
    return parts_of(Apply("select", (is_lost, least, value)), one, 0)
