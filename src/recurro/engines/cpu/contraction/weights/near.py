"""Finds the weights that tiles read where they lie, as quickly as from panels.

They are small matrices that an earlier kernel has just left in the cache.
"""

from collections.abc import Callable, Sequence

from recurro.engines.cpu.contraction.multipliers import Multiplier
from recurro.engines.cpu.contraction.schedule import Tiling
from recurro.engines.cpu.contraction.tiles import WeightReader
from recurro.engines.cpu.contraction.weights.matrices import address_of_weight, is_cached
from recurro.engines.cpu.contraction.weights.unpacked import Uses
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import bounds
from recurro.lower.kernels import Contraction, Product
from recurro.lower.offsets import strides
from recurro.lower.scalar import Buffer, Load, extent

#: More rows than this pay for a panel, which takes less of L1.
_MOST_ROWS = 256
#: Lines that lie further apart fall in too few of the cache's sets.
_MOST_PITCH = 1024


def near_pitch(
    kernel: Contraction,
    term: Product,
    tiling: Tiling,
    target: Target,
    uses: Uses | None,
    is_steady: Callable[[Buffer], bool],
) -> int | None:
    """The bytes from one step's weights to the next's, or None unless they are near."""
    (*taps, axis), units = term.axes, extent(kernel.unit)
    multiplier, pitches = tiling.multipliers[kernel.products.index(term)], set()
    if taps or multiplier.depth > 1 or uses is None or bounds(uses.rows)[1] > _MOST_ROWS:
        return None
    if not is_cached(term, target) or any(map(is_steady, term.weight_buffers)):
        return None
    for weight in term.weights.values():
        if not isinstance(weight, Load) or weight.buffer.dtype is not multiplier.weights:
            return None
        match strides(weight.offset, (axis, kernel.unit)):
            case [int(pitch), 1]:
                pitches.add(pitch * multiplier.weights.itemsize)
            case _:
                return None
    pitch, *others = pitches
    has_whole_vectors = isinstance(units, int) and units >= tiling.lanes
    return pitch if has_whole_vectors and not others and 0 < pitch <= _MOST_PITCH else None


def near_reader(
    frame: Frame, term: Product, multiplier: Multiplier, pitch: int, vectors: Sequence[Point]
) -> WeightReader:
    """For the tile that has these vectors of units in each row."""
    firsts = (Point(x.indices).bind(dict.fromkeys(term.axes, 0)) for x in vectors)
    columns = [address_of_weight(frame, weight, x) for x in firsts for weight in term.weights.values()]
    return WeightReader(columns, multiplier, pitch=pitch)
