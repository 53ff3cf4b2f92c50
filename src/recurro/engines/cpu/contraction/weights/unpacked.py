"""Decides when weights that arrive at run time are not packed before their product.

That costs as much as dozens of rows' products, in every call. So it pays only if enough rows follow.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from recurro.engines.cpu.contraction.multipliers import Dotted, Multiplier
from recurro.engines.cpu.contraction.schedule import MOST_TILES, Tiling
from recurro.engines.cpu.contraction.tiles import PART, operand_load
from recurro.engines.cpu.contraction.weights.matrices import FedMatrix, is_cached, matrix_of
from recurro.engines.cpu.contraction.weights.panels import repacked_matrix
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.llvm.writer import LlvmValue
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import Dim, Symbol, bounds, maximum, minimum, stride_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Map, Product
from recurro.lower.offsets import nominal, points
from recurro.lower.scalar import Buffer, extent, new_axis

#: A matrix with fewer elements is handled so quickly that a second way is not worth the time to compile it.
LEAST_FOR_TWO_WAYS = 1 << 14
#: The share of its time that a tile loses on weights that are not packed.
_SLOWDOWN = 0.25
#: The instructions that round a vector, which each tile does again to weights that are not packed.
_ROUNDING = 6
#: Weights of up to so many times the size of L2 come in time, and prefetching them only costs loads.
_NEAR = 3.5
#: The lines of far weights that are read side by side, each from its own page.
_FAR_LINES = 32


@dataclass(frozen=True)
class Uses:
    """How many `rows` meet a kernel's weights in one call, and about how many do so `at_once`. Beyond `most`,
    the weights must be packed beforehand."""

    rows: Dim
    at_once: int
    most: int = 1 << 30


@dataclass(frozen=True)
class Unpacked:
    """The way in which a product does without packed weights, in the calls in which `slack` is not
    negative."""

    matrix: FedMatrix
    #: Whether each panel is packed just before its tiles read it, and so never leaves the cache. If not, the
    #: tiles read the matrix itself.
    by_panels: bool
    prefetched: bool
    #: The most rows for which it applies.
    most: int
    slack: Dim
    #: What multiplies two steps of the depth at once, if both factors are bfloat16.
    pairs: Dotted | None

    @property
    def is_certain(self) -> bool:
        return bounds(self.slack)[0] >= 0

    @property
    def lines(self) -> int:
        """How many lines of a matrix that lies along its units all the tiles take before any goes on."""
        return _FAR_LINES if self.prefetched else PART

    def applies(self, frame: Frame) -> LlvmValue:
        return frame.code.flag(True) if self.is_certain else frame.code.value(frame.index(self.slack)) >= 0

    def otherwise(self, packing: Map) -> Map:
        """The packing, for just the other calls."""
        return replace(packing, axes=(once_if("packs", -1 - self.slack), *packing.axes))

    def __str__(self) -> str:
        way = "weights packed a panel at a time" if self.by_panels else "weights read where they lie"
        return way + " in short calls" * (not self.is_certain)


def once_if(name: str, slack: Dim) -> Symbol:
    """An axis with one value where `slack` is not negative, and else none."""
    return new_axis(name, minimum(maximum(slack + 1, 0), 1))


def choose_unpacked(
    kernel: Contraction,
    term: Product,
    tiling: Tiling,
    target: Target,
    uses: Uses | None,
    is_steady: Callable[[Buffer], bool],
    *,
    in_place: bool = True,
) -> Unpacked | None:
    """None if the weights are always packed beforehand, as they are if they are constant or `is_steady`.

    Tiles that cannot read them `in_place` can still have them packed a panel at a time.
    """
    if uses is None or term.valid or any(map(is_steady, term.weight_buffers)):
        return None
    if (matrix := matrix_of(kernel, term, tiling.lanes)) is None:
        return None
    multiplier, costs = tiling.multipliers[kernel.products.index(term)], target.costs
    pairs, stored = _pairs(term, matrix, multiplier, tiling.lanes), matrix.load.buffer.dtype
    size = nominal(points((*kernel.batch, kernel.unit, *term.axes))) * len(term.weights)
    is_far = size * stored.itemsize > _NEAR * target.l2_bytes

    # In cycles for one vector of weights: to pack it beforehand, and what each row loses in the other ways.
    rate = costs.loads_per_cycle * target.vector_bytes if is_cached(term, target) else costs.l3_rate
    reading, writing = (tiling.lanes * x.itemsize / rate for x in (stored, multiplier.weights))
    arranging = (
        matrix.along_depth * costs.transposed_vector / multiplier.depth + matrix.is_rounded * _ROUNDING
    )
    arranging /= costs.instructions_per_cycle
    lost = {}
    if in_place and (not matrix.along_depth or stride_of(operand_load(term).offset, term.axes[-1]) in (0, 1)):
        lost[False] = _slowdown(term, matrix, multiplier, tiling, bool(pairs)) / costs.fmas_per_cycle
    if size * stored.itemsize > target.l2_bytes and repacked_matrix(kernel, term, tiling, multiplier):
        lost[True] = (reading + arranging) / min(
            uses.at_once, (MOST_TILES if in_place else tiling.block) * tiling.height
        )
    if not lost:
        return None
    by_panels = min(lost, key=lost.__getitem__)
    most = min(int((reading + arranging + (2 + 2 * is_far) * writing) / lost[by_panels]), uses.most)
    found = Unpacked(matrix, by_panels, is_far, most, most - uses.rows, pairs)
    return found if found.is_certain or (bounds(found.slack)[1] >= 0 and size >= LEAST_FOR_TWO_WAYS) else None


def _pairs(term: Product, matrix: FedMatrix, multiplier: Multiplier, lanes: int) -> Dotted | None:
    depth = nominal(extent(term.axes[-1]))
    lacks_runs = matrix.along_depth and (matrix.load.buffer.dtype is not DType.BF16 or depth < 2 * lanes)
    return multiplier if isinstance(multiplier, Dotted) and depth % 2 == 0 and not lacks_runs else None


def _slowdown(
    term: Product, matrix: FedMatrix, multiplier: Multiplier, tiling: Tiling, is_paired: bool
) -> float:
    """What a tile loses on a vector of weights that it reads where it lies, in multiply-adds for each row."""
    # Packed weights may let one instruction do the work of two.
    saved = max(0, 1 - multiplier.operations(tiling.height, 1) / (tiling.height * multiplier.depth))
    lost = _SLOWDOWN / (1 + matrix.along_depth) if is_paired else _SLOWDOWN + saved
    # A sum along the depth ends with two shuffles and an addition.
    lost += matrix.along_depth * 4 * tiling.lanes / nominal(points(term.axes))
    return lost + matrix.is_rounded * _ROUNDING / tiling.height
