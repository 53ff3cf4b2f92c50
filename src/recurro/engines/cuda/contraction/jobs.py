"""Sends each contraction to an implicit product, to cuBLASLt, to a tiled kernel, or if small, to a map."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.contraction.large import large_jobs, suits_bulk
from recurro.engines.cuda.contraction.library import library_jobs, suits_library
from recurro.engines.cuda.contraction.split import split_jobs, suits_split
from recurro.engines.cuda.contraction.tiles import choose_tiling, generate_tiles
from recurro.engines.cuda.gpus import costs_of
from recurro.engines.cuda.implicit.jobs import implicit_jobs, suits_implicit
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.maps.long_folds import map_jobs
from recurro.engines.cuda.packing import pack, zero
from recurro.ir.dims import Dim, Symbol
from recurro.lower.kernels import Contraction, Map, Product, sums_of
from recurro.lower.offsets import flat, points
from recurro.lower.precompute import is_constant
from recurro.lower.rewrite.sums import stores_with
from recurro.lower.scalar import Apply, Fold, Load, Scalar, choose
from recurro.lower.views import converted

#: A tile wastes most of its work on fewer rows, or on a shallower product, than this.
_THIN = 4


def needed(products: Iterable[Product], scalars: Iterable[Scalar]) -> tuple[Product, ...]:
    """The products, less what adds nothing to a sum among `scalars`."""
    numbers = {total.number for total in sums_of(scalars)}
    pruned = (replace(p, weights={n: w for n, w in p.weights.items() if n in numbers}) for p in products)
    return tuple(product for product in pruned if product.weights and points(product.axes) != 0)


def contraction_jobs(kernel: Contraction, context: CudaContext, step: Dim | None = None) -> list[Job]:
    """With a `step`, it is the step of that number in a loop, ahead of which its weights are packed."""
    kernel = replace(kernel, products=needed(kernel.products, kernel.scalars))
    if suits_implicit(kernel, context):
        return implicit_jobs(kernel, context)
    if suits_bulk(kernel, context, step is not None):
        return large_jobs(kernel, context, step)
    if suits_split(kernel, context, step is not None):
        return split_jobs(kernel, context)
    if suits_library(kernel, context):
        return library_jobs(kernel, context)
    rows, results = typical(points(kernel.rows)), typical(points((*kernel.batch, *kernel.rows, kernel.unit)))
    depth = sum(typical(points(product.axes)) for product in kernel.products)
    is_small = results <= costs_of(context.target).few_results or min(rows, depth) <= _THIN
    products = tuple(_packed(kernel, product, is_small, context) for product in kernel.products)
    kernel = replace(kernel, products=products)
    if is_small:
        return map_jobs(as_folds(kernel), context)
    return [generate_tiles(kernel, choose_tiling(kernel, context.target), context)]


def _packed(kernel: Contraction, product: Product, depth_last: bool, context: CudaContext) -> Product:
    """Constant weights are laid out along the axis that neighbouring threads take."""
    order = (kernel.unit, *product.axes) if depth_last else (*product.axes, kernel.unit)

    def packed(weight: Scalar) -> Scalar:
        axes: Sequence[Symbol] = [axis for axis in (*kernel.batch, *order) if axis in weight.symbols]
        if not axes or not is_constant([weight], axes):
            return weight
        dtype = replace(context, precision=None).multiplied_as([weight], weight.dtype)
        return Load(pack(axes, {flat(axes): weight}, dtype, points(axes), context)[0], flat(axes))

    return replace(product, weights={number: packed(weight) for number, weight in product.weights.items()})


def as_folds(kernel: Contraction) -> Map:
    dtypes = {total.number: total.dtype for total in sums_of(kernel.scalars)}
    terms: dict[int, list[Scalar]] = {number: [] for number in dtypes}
    for product in kernel.products:
        for number, weight in product.weights.items():
            dtype = dtypes[number]
            operand = choose(product.valid, converted(product.operand, dtype), zero(dtype))
            terms[number].append(Fold("add", product.axes, Apply("mul", (operand, converted(weight, dtype)))))
    return Map((*kernel.batch, *kernel.rows, kernel.unit), stores_with(kernel, terms))
