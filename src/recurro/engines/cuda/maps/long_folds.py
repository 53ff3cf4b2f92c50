"""Cuts in pieces the folds that are too long, and too few, to fill the GPU: sums down columns above all.

One map folds each piece, and another folds the pieces. The order is fixed, so every run gives the same bits.
"""

from dataclasses import replace

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.gpus import costs_of
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.maps.emit import generate_map
from recurro.engines.cuda.scalars import unconditional
from recurro.ir.dims import MAX_SIZE, ceil_divide, minimum, provably_nonnegative, stride_of
from recurro.lower.kernels import Map, Store
from recurro.lower.offsets import flat, locate, points
from recurro.lower.scalar import Buffer, Fold, Load, Number, Rewriter, Scalar, choose, moving, new_axis, walk
from recurro.ops.primitives.reductions import identity
from recurro.runtime.cuda.commands import BySize, GpuTarget

#: No thread takes fewer elements than this.
_SHORTEST = 16
#: The threads of a block that share one fold along a row.
_TEAM = 256


def map_jobs(kernel: Map, context: CudaContext) -> list[Job]:
    results = points(kernel.axes)
    most = max(typical(results), context.target.processors * costs_of(context.target).busy_threads)
    parts = _in_pieces(kernel, most, context.target)
    jobs: list[Job] = [generate_map(part, context) for part in parts]
    if len(parts) == 1 or provably_nonnegative(most - results):
        return jobs
    # With more results than that the GPU is full, and their pieces would only take memory.
    return [BySize(results, ((most, jobs), (MAX_SIZE, [generate_map(kernel, context)])))]


def _in_pieces(kernel: Map, most: int, target: GpuTarget) -> list[Map]:
    """The maps that compute the kernel with its long folds in pieces, for up to `most` results."""
    if kernel.ordered or any(store.indices for store in kernel.stores):
        return [kernel]
    folds = [x for x in unconditional(kernel.scalars, lambda x: isinstance(x, Fold)) if isinstance(x, Fold)]
    maps: list[Map] = []
    given: dict[Scalar, Scalar] = {}
    for axes in dict.fromkeys(fold.axes for fold in folds):
        alike = [fold for fold in folds if fold.axes == axes]
        count, down_columns = _pieces(kernel, alike, target)
        if count < 4:
            continue
        piece, within = new_axis("piece", count), new_axis("within", ceil_divide(points(axes), count))
        order = (piece, *kernel.axes) if down_columns else (*kernel.axes, piece)
        at = flat((within, piece) if down_columns else (piece, within))
        stores = []
        for fold in alike:
            nothing = Number(identity(fold.function, fold.dtype), fold.dtype)
            term = choose([points(axes) - 1 - at], Rewriter(locate(at, axes))(fold.body), nothing)
            partial = Buffer(fold.dtype, minimum(points(kernel.axes), most) * count)
            stores.append(Store(partial, flat(order), Fold(fold.function, (within,), term)))
            given[fold] = Fold(fold.function, (piece,), Load(partial, flat(order)))
        maps.append(Map(order, tuple(stores)))
    rewrite = Rewriter(given=given)
    stores = [store.rewritten(rewrite) for store in kernel.stores]
    return [*maps, replace(kernel, stores=tuple(stores))] if maps else [kernel]


def _pieces(kernel: Map, folds: list[Fold], target: GpuTarget) -> tuple[int, bool]:
    """How many pieces the folds should have, and whether neighbouring points load neighbouring elements."""
    inner = walk(fold.body for fold in folds)
    results, length = typical(points(kernel.axes)), typical(points(folds[0].axes))
    if results * length < costs_of(target).long_fold or any(isinstance(x, Fold) for x in inner):
        return 1, False
    loads = [x for x in inner if isinstance(x, Load)]
    down_columns = any(stride_of(x.offset, axis) == 1 for x in loads for axis in moving(*kernel.axes)[-1:])
    threads = min(target.processors * costs_of(target).busy_threads // results, length // _SHORTEST)
    return threads // (1 if down_columns else _TEAM), down_columns
