"""Gives the jobs of a contraction that is done as an implicit product."""

from dataclasses import replace

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.implicit.costs import choose_blocking
from recurro.engines.cuda.implicit.emit import generate_implicit
from recurro.engines.cuda.implicit.factors import ImplicitProduct, implicit_product
from recurro.engines.cuda.implicit.schedule import Blocking
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.maps.long_folds import map_jobs
from recurro.engines.cuda.packing import zero
from recurro.ir.dims import MAX_SIZE, minimum, provably_nonnegative
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Map, Store, sums_of
from recurro.lower.offsets import flat, points
from recurro.lower.rewrite.sums import stores_with
from recurro.lower.scalar import Buffer, Fold, Load, Sum, new_axis
from recurro.runtime.cuda.commands import BySize

#: A tile wastes most of its work on fewer rows than this.
_FEWEST_ROWS = 8
#: With fewer multiply-adds than this, a warp or a thread for each result is as quick.
_FEWEST_PRODUCTS = 1 << 19


def suits_implicit(kernel: Contraction, context: CudaContext) -> bool:
    """Whether it is a convolution of floats that is large enough for tiles."""
    if not any(x.convolves for x in kernel.products) or any(store.indices for store in kernel.stores):
        return False
    results = typical(points((*kernel.batch, *kernel.rows, kernel.unit)))
    depth = sum(typical(points(x.axes)) * len(x.weights) for x in kernel.products)
    return (
        all(total.dtype is DType.F32 for total in sums_of(kernel.scalars))
        and typical(points(kernel.rows)) >= _FEWEST_ROWS
        and results * depth >= _FEWEST_PRODUCTS
    )


def implicit_jobs(kernel: Contraction, context: CudaContext) -> list[Job]:
    product, packing = implicit_product(kernel, context)
    results = points((*kernel.batch, *kernel.rows, kernel.unit))
    blocking, most = choose_blocking(product, context.target, may_cut=True), 2 * typical(results)
    jobs = _jobs(product, blocking, most, context)
    if blocking.parts == 1 or provably_nonnegative(most - results):
        return [*packing, *jobs]
    # With more results than that the GPU is full, and their parts would only take memory.
    whole = _jobs(product, choose_blocking(product, context.target, may_cut=False), most, context)
    return [*packing, BySize(results, ((most, jobs), (MAX_SIZE, whole)))]


def _jobs(product: ImplicitProduct, blocking: Blocking, most: int, context: CudaContext) -> list[Job]:
    """If the depth is cut, for up to `most` results, a map adds the parts in an order that never changes."""
    kernel, part = product.kernel, new_axis("part", blocking.parts)
    if blocking.parts == 1:
        return [generate_implicit(product, blocking, part, context)]
    axes = (*kernel.batch, *kernel.rows, kernel.unit)
    place, size = flat((part, *axes)), blocking.parts * minimum(points(axes), most)
    shares = {number: Buffer(DType.F32, size) for number in product.gates}
    stores = tuple(Store(buffer, place, Sum(number, zero(DType.F32))) for number, buffer in shares.items())
    terms = {number: [Fold("add", (part,), Load(buffer, place))] for number, buffer in shares.items()}
    summing = generate_implicit(
        replace(product, kernel=replace(kernel, stores=stores)), blocking, part, context
    )
    return [summing, *map_jobs(Map(axes, stores_with(kernel, terms)), context)]
