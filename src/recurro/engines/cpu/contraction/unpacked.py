"""Decides when a product reads weights that arrive at run time where they lie, and not from packed panels.

Packing costs as much as dozens of rows' products, in every call. So it pays only if enough rows follow.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from recurro.engines.cpu.contraction.multipliers import DottedHalves
from recurro.engines.cpu.contraction.schedule import Tiling
from recurro.engines.cpu.contraction.tiles import operand_load
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import Dim, Symbol, bounds, maximum, minimum, stride_of, symbols_of, total
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Map, Product, sums_of
from recurro.lower.offsets import nominal, points, strides
from recurro.lower.scalar import Buffer, Choose, Convert, Load, Scalar, extent, new_axis, walk

#: A matrix with fewer elements is handled so quickly that a second way is not worth the time to compile it.
LEAST_FOR_TWO_WAYS = 1 << 14
#: The share of its time that a tile loses on weights that are not packed.
_SLOWDOWN = 0.25
#: The instructions that round a vector, which each tile does again to weights that are not packed.
_ROUNDING = 6
#: Weights of up to so many times the size of L2 come in time, and prefetching them only costs loads.
_NEAR = 3.5


@dataclass(frozen=True)
class Uses:
    """How many `rows` meet a kernel's weights in one call. Beyond `most`, the weights must be packed."""

    rows: Dim
    most: int = 1 << 30


@dataclass(frozen=True)
class Unpacked:
    """The way in which a product reads its weights where they lie, in the calls in which `slack` is not
    negative.

    Every sum's weight is `form`: a load from `matrix`, perhaps converted, where that buffer stands for the
    address of the sum's own first element.
    """

    form: Scalar
    matrix: Buffer
    #: Whether neighbours in memory belong to one unit, and else to one step of the depth.
    along_depth: bool
    prefetched: bool
    slack: Dim
    #: What multiplies two steps of the depth at once, if both factors are bfloat16.
    pairs: DottedHalves | None

    @property
    def is_certain(self) -> bool:
        return bounds(self.slack)[0] >= 0

    def otherwise(self, packing: Map) -> Map:
        """The packing, for just the other calls."""
        return replace(packing, axes=(once_if("packs", -1 - self.slack), *packing.axes))

    def __str__(self) -> str:
        return "weights read where they lie" + " in short calls" * (not self.is_certain)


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
) -> Unpacked | None:
    """None if the weights are always packed, as they are if they are constant or `is_steady`."""
    loads = [x for x in walk(term.weights.values()) if isinstance(x, Load)]
    units, depth, lanes = extent(kernel.unit), points(term.axes), tiling.lanes
    if (
        uses is None
        or not loads
        or term.valid
        or any(x.buffer.role == "constant" or is_steady(x.buffer) for x in loads)
        or not all(
            x.dtype.is_float and x.dtype is loads[0].dtype for x in (*sums_of(kernel.scalars), term.operand)
        )
        or not (isinstance(units, int) and isinstance(depth, int) and units >= lanes > 1)
    ):
        return None
    matrix, axes = Buffer(loads[0].buffer.dtype, loads[0].buffer.size), (*term.axes, kernel.unit)
    form, *others = {_form(weight, axes, matrix) for weight in term.weights.values()}
    if form is None or others:
        return None
    depth_step, unit_step = (stride_of(loads[0].offset, axis) for axis in axes[-2:])
    along_depth = unit_step != 1
    operand_step = stride_of(operand_load(term).offset, term.axes[-1])
    if along_depth and not (len(term.axes) == 1 == depth_step and operand_step in (0, 1) and depth >= lanes):
        return None

    multiplier = tiling.multipliers[kernel.products.index(term)]
    is_rounded = isinstance(form, Convert) and form.type.itemsize < matrix.dtype.itemsize
    is_paired = extent(term.axes[-1]) % 2 == 0 and not (
        along_depth and (matrix.dtype is not DType.BF16 or depth < 2 * lanes)
    )
    pairs = multiplier if isinstance(multiplier, DottedHalves) and is_paired else None

    # In cycles for one vector of weights. A sum along the depth ends with two shuffles and an addition.
    costs = target.costs
    moved = (
        target.vector_bytes
        * (matrix.dtype.itemsize + 2 * multiplier.weights.itemsize)
        / loads[0].dtype.itemsize
    )
    packing = (
        moved / costs.l3_rate
        + along_depth * costs.transposed_vector
        + is_rounded * _ROUNDING / costs.fmas_per_cycle
    )
    # Packed weights may let one instruction do the work of two.
    saved = max(0, 1 - multiplier.operations(tiling.height, 1) / (tiling.height * multiplier.depth))
    lost = (_SLOWDOWN / (1 + along_depth) if pairs else _SLOWDOWN + saved) + along_depth * 4 * lanes / depth
    lost += is_rounded * _ROUNDING / tiling.height
    most = min(int(packing * costs.fmas_per_cycle / lost), uses.most)
    size = units * depth * len(term.weights) * nominal(points(kernel.batch))
    is_far = size * matrix.dtype.itemsize > _NEAR * target.l2_bytes
    found = Unpacked(form, matrix, along_depth, is_far, most - uses.rows, pairs)
    return found if found.is_certain or (bounds(found.slack)[1] >= 0 and size >= LEAST_FOR_TWO_WAYS) else None


def _form(weight: Scalar, axes: tuple[Symbol, ...], matrix: Buffer) -> Scalar | None:
    """The weight as a load from `matrix`, if it only chooses among matrices that lie alike."""
    match weight:
        case Load(buffer, offset) if buffer.dtype is matrix.dtype and (steps := strides(offset, axes)):
            return Load(matrix, total(step * axis.dim for step, axis in zip(steps, axes, strict=True)))
        case Convert(operand, dtype) if inner := _form(operand, axes, matrix):
            return Convert(inner, dtype)
        case Choose(conditions, inside, outside) if all(symbols_of(x).isdisjoint(axes) for x in conditions):
            first, second = (_form(side, axes, matrix) for side in (inside, outside))
            return first if first is second else None
    return None
