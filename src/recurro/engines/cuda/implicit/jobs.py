"""Gives the jobs of a contraction that is done as an implicit product."""

from dataclasses import replace

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.implicit.costs import choose_blocking
from recurro.engines.cuda.implicit.emit import generate_implicit
from recurro.engines.cuda.implicit.factors import implicit_product
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.library import stores_with
from recurro.engines.cuda.long_folds import map_jobs
from recurro.engines.cuda.packing import zero
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Map, Store, sums_of
from recurro.lower.offsets import flat, points
from recurro.lower.scalar import Buffer, Fold, Load, Sum, new_axis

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
    """If the depth is cut in parts, a map adds their sums in order, so every run gives the same bits."""
    product, jobs = implicit_product(kernel, context)
    blocking = choose_blocking(product, context.target)
    part, axes = new_axis("part", blocking.parts), (*kernel.batch, *kernel.rows, kernel.unit)
    if blocking.parts == 1:
        return [*jobs, generate_implicit(product, blocking, part, context)]
    place = flat((part, *axes))
    shares = {number: Buffer(DType.F32, points((part, *axes))) for number in product.gates}
    stores = tuple(Store(buffer, place, Sum(number, zero(DType.F32))) for number, buffer in shares.items())
    product = replace(product, kernel=replace(product.kernel, stores=stores))
    terms = {number: [Fold("add", (part,), Load(buffer, place))] for number, buffer in shares.items()}
    adding = map_jobs(Map(axes, stores_with(kernel, terms)), context)
    return [*jobs, generate_implicit(product, blocking, part, context), *adding]
