"""Sends a contraction to a bulk product if it is so large that packing its factors for that pays."""

from dataclasses import replace

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.contraction.bulk.costs import least_cycles
from recurro.engines.cuda.contraction.bulk.jobs import bulk_jobs, fits_bulk, shape_of
from recurro.engines.cuda.contraction.bulk.packing import within
from recurro.engines.cuda.contraction.bulk.schedule import BulkShape
from recurro.engines.cuda.contraction.bulk.tile_order import stage_depth
from recurro.engines.cuda.contraction.library import factors_of, stored_directly
from recurro.engines.cuda.contraction.split import as_one_matrix, has_free_weights, split_cycles, suits_split
from recurro.engines.cuda.gpus import GpuCosts, costs_of
from recurro.engines.cuda.implicit.factors import LINE
from recurro.engines.cuda.implicit.jobs import LEAST_SPLIT_DEPTH, added_in_parts
from recurro.engines.cuda.jobs import Job
from recurro.ir.dims import MAX_SIZE, Dim, ceil_divide, minimum
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Product, sums_of
from recurro.lower.offsets import flat, locate, points
from recurro.lower.scalar import Rewriter, new_axis

#: The rows and the columns of a large tile, and the least depth that is worth one.
_TILE, _SHORTEST_PIECE = 128, 1024


def suits_bulk(kernel: Contraction, context: CudaContext, is_repeated: bool) -> bool:
    """If it `is_repeated`, the jobs that pack its weights run once for many of the others."""
    gpu, processors = costs_of(context.target), context.target.processors
    dtypes = {
        context.multiplied_as(list(x.scalars), y.dtype)
        for x in kernel.products
        for y in sums_of(kernel.scalars)
    }
    if len(dtypes) != 1 or any(x.convolves for x in kernel.products):
        return False
    dtype, cores = dtypes.pop(), _cores(kernel, context)
    if cores is None:
        depth = sum(typical(points(x.axes)) for x in kernel.products)
        if not (context.splits and dtype is DType.F32 and depth >= LEAST_SPLIT_DEPTH):
            return False
    elif stored_directly(kernel, dtype):
        return False
    shape = shape_of(kernel, cores)
    if shape.work < gpu.bulk_product or not fits_bulk(kernel, context.target, shape.split):
        return False
    is_free = is_repeated or has_free_weights(kernel)
    if not is_free and shape.work < 2 * gpu.bulk_product:
        return False

    own = least_cycles(shape_of(_in_pieces(kernel, context) or kernel, cores), context.target)
    for product, (numbers, stages) in zip(kernel.products, shape.terms, strict=True):
        lines = (shape.rows, shape.units * len(numbers))[: 1 if is_free else 2]
        for factor, count in zip(factors_of(kernel, product, dtype), lines, strict=False):
            own += packing_cycles(shape.matrices * count * stages, factor.lies_transposed, gpu, processors)
    if suits_split(kernel, context, is_repeated):
        return own < split_cycles(shape, gpu, processors)
    return own < library_cycles(shape, stored_directly(kernel, dtype) is None, gpu, processors)


def packing_cycles(lines: int, is_transposed: bool, gpu: GpuCosts, processors: int) -> float:
    """The cycles to pack so many lines of stages. A transposed factor takes twice as long."""
    return 2 * gpu.launch + lines * LINE * (2 + 2 * is_transposed) / (gpu.memory_rate * processors)


def large_jobs(kernel: Contraction, context: CudaContext, step: Dim | None) -> list[Job]:
    cores = _cores(kernel, context)
    kernel, packing = (kernel, []) if cores else as_one_matrix(kernel, context)
    if (pieces := _in_pieces(kernel, context)) is None:
        return [*packing, *bulk_jobs(kernel, cores, context, step)]
    stores, adding = added_in_parts(kernel, pieces.batch[0], MAX_SIZE, context)
    return [*packing, *bulk_jobs(replace(pieces, stores=stores), cores, context, step), *adding]


def _cores(kernel: Contraction, context: CudaContext) -> DType | None:
    """The type in which tensor cores take its factors whole."""
    dtype = context.multiplied_as(list(kernel.products[0].scalars), sums_of(kernel.scalars)[0].dtype)
    is_narrow = dtype is DType.I8 or (dtype.is_float and dtype.itemsize == 2)
    return dtype if is_narrow or (dtype is DType.F32 and context.precision == "tf32") else None


def library_cycles(shape: BulkShape, has_map: bool, gpu: GpuCosts, processors: int) -> float:
    """A map after cuBLASLt takes the sums through memory."""
    rate = gpu.plain_rate if shape.split else gpu.narrow_rate * 2 / shape.dtype.itemsize
    mapped = shape.matrices * shape.rows * shape.units * (shape.moved + 4 * shape.sums) / gpu.memory_rate
    product = max(shape.work / rate, shape.weight_lines * LINE / gpu.memory_rate)
    return gpu.launch * (len(shape.terms) * 3 + has_map) + (product + mapped * has_map) / processors


def _in_pieces(kernel: Contraction, context: CudaContext) -> Contraction | None:
    """For a weight's gradient of few tiles, the kernel with a first batch axis for pieces of its depth."""
    shape, (product, *others) = shape_of(kernel, None), kernel.products
    tiles = shape.matrices * -(-shape.rows // _TILE) * -(-shape.units * shape.sums // _TILE)
    depth = points(product.axes)
    count = min(2 * context.target.processors // tiles, typical(depth) // _SHORTEST_PIECE)
    if others or count < 2 or not factors_of(kernel, product, DType.F32)[0].lies_transposed:
        return None
    stage = stage_depth(None)
    piece, along = new_axis("piece", count), new_axis("along", ceil_divide(depth, count * stage) * stage)
    k = flat((piece, along))
    part = product.rewritten(Rewriter(locate(minimum(k, depth - 1), product.axes)))
    weights = {number: within(k, depth, x) for number, x in part.weights.items()}
    part = Product((along,), within(k, depth, part.operand), weights, part.valid)
    return replace(kernel, batch=(piece, *kernel.batch), products=(part,))
