"""Sends large float32 products to tensor cores, which take each factor in two parts to keep its accuracy."""

from dataclasses import replace

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.contraction.bulk.schedule import GROUP_ROWS, BulkShape
from recurro.engines.cuda.contraction.bulk.tile_order import stage_depth
from recurro.engines.cuda.contraction.library import factors_of, stored_directly, suits_library
from recurro.engines.cuda.gpus import GpuCosts, costs_of
from recurro.engines.cuda.implicit.jobs import LEAST_SPLIT_DEPTH, MOST_SPLIT_SUMS, implicit_jobs
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.packing import zero
from recurro.ir.dims import ceil_divide, stride_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Product, Store, sums_of
from recurro.lower.offsets import flat, points
from recurro.lower.precompute import is_constant
from recurro.lower.scalar import Load, Sum, extent, new_axis

#: The depth of a stage. Weights load quickest if their rows start at a multiple of it.
_STAGE = stage_depth(None)


def suits_split(kernel: Contraction, context: CudaContext, is_repeated: bool) -> bool:
    """Whether it is large, and its operands run along the depth. Its weights are packed, which takes many
    rows to pay for, unless they are constant or the kernel `is_repeated` with them.
    """
    gpu, products, sums = costs_of(context.target), kernel.products, sums_of(kernel.scalars)
    if not (context.splits and len(sums) <= MOST_SPLIT_SUMS and all(x.dtype is DType.F32 for x in sums)):
        return False
    if not all(_is_plain(x, context) for x in products):
        return False
    rows, depths = typical(points(kernel.rows)), [typical(points(x.axes)) for x in products]
    weights = typical(extent(kernel.unit)) * sum(
        n * len(x.weights) for n, x in zip(depths, products, strict=True)
    )
    is_free = is_repeated or has_free_weights(kernel)
    if sum(depths) < LEAST_SPLIT_DEPTH or rows < (gpu.split_rows if is_free else gpu.packed_split_rows):
        return False
    work = typical(points(kernel.batch)) * rows * weights
    if suits_library(kernel, context):
        return work >= gpu.split_product and weights >= gpu.split_weights
    return work >= gpu.large_product


def has_free_weights(kernel: Contraction) -> bool:
    """Whether they are constant, and so cost nothing to pack."""
    axes = (*kernel.batch, kernel.unit)
    return all(is_constant(list(x.weights.values()), (*axes, *x.axes)) for x in kernel.products)


def split_cycles(shape: BulkShape, gpu: GpuCosts, processors: int) -> float:
    """About how long such a product takes."""
    work = replace(shape, rows=-(-shape.rows // GROUP_ROWS) * GROUP_ROWS).work / gpu.split_rate
    moved = shape.matrices * shape.rows * shape.units * shape.moved / gpu.split_memory_rate
    return gpu.launch * (1 + gpu.split_launches) + (work + moved) / processors


def split_jobs(kernel: Contraction, context: CudaContext) -> list[Job]:
    plain, packing = as_one_matrix(kernel, context)
    return [*packing, *implicit_jobs(plain, context, split=True)]


def as_one_matrix(kernel: Contraction, context: CudaContext) -> tuple[Contraction, list[Job]]:
    """Sums that are only stored side by side become the columns of one matrix, which is stored in runs.

    It also gives the jobs that put their weights in that order.
    """
    result = stored_directly(kernel, DType.F32) if kernel.stores[1:] else None
    if result is None or result.transposed:
        return kernel, []
    (product,) = kernel.products
    right = factors_of(kernel, product, DType.F32)[1]
    weights, packing = right.copied(
        ceil_divide(points(product.axes), _STAGE) * _STAGE, context, are_weights=True
    )
    column, batch = new_axis("column", extent(kernel.unit) * len(kernel.stores)), flat(kernel.batch)
    along, across = (weights.pitch, 1) if weights.transposed else (1, weights.pitch)
    weight = Load(
        weights.place, batch * weights.batch_stride + column.dim * across + flat(product.axes) * along
    )
    offset = result.offset + batch * result.batch_stride + flat(kernel.rows) * result.pitch + column.dim
    store = Store(result.place, offset, Sum(0, zero(DType.F32)))
    plain = replace(kernel, unit=column, products=(replace(product, weights={0: weight}),), stores=(store,))
    return plain, packing


def _is_plain(product: Product, context: CudaContext) -> bool:
    operand = product.operand
    return (
        isinstance(operand, Load)
        and not product.convolves
        and any(stride_of(operand.offset, axis) == 1 for axis in product.axes)
        and context.multiplied_as(list(product.scalars), DType.F32) is DType.F32
    )
