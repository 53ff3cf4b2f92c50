"""Gives the jobs of a contraction that is done as an implicit product."""

from dataclasses import replace

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.implicit.costs import choose_blocking, expected_cycles, least_cycles
from recurro.engines.cuda.implicit.emit import generate_implicit
from recurro.engines.cuda.implicit.factors import ImplicitProduct, implicit_product
from recurro.engines.cuda.implicit.schedule import Blocking
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.maps.long_folds import map_jobs
from recurro.engines.cuda.packing import zero
from recurro.ir.dims import MAX_SIZE, Symbol, bounds, minimum, provably_nonnegative
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Map, Store, sums_of
from recurro.lower.offsets import flat, points
from recurro.lower.rewrite.sums import stores_with
from recurro.lower.scalar import Buffer, Fold, Load, Sum, extent, new_axis
from recurro.runtime.cuda.commands import BySize, GpuTarget

#: A tile wastes most of its work on fewer rows than this.
_FEWEST_ROWS = 8
#: With fewer multiply-adds than this, a warp or a thread for each result is as quick.
_FEWEST_PRODUCTS = 1 << 19
#: Another blocking takes time to compile, so a split product gets it only if it is this much quicker.
_WORTHWHILE = 1.3
#: A shallower sum of multiply-adds is more accurate than the parts of a split product are.
LEAST_SPLIT_DEPTH = 64
#: A thread has the registers for a split tile of this many sums of each unit.
MOST_SPLIT_SUMS = 4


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


def implicit_jobs(kernel: Contraction, context: CudaContext, split: bool = False) -> list[Job]:
    """Each call takes the last of some blockings that is meant for as many results as it has.

    The first takes any number. It does not cut the depth, since a full GPU has no use for parts.
    """
    (product, packing), target = implicit_product(kernel, context, split), context.target
    if not product.is_on_cores and context.splits and _pays_to_split(product, target):
        return implicit_jobs(kernel, context, split=True)
    results, rows = points((*kernel.batch, *kernel.rows, kernel.unit)), product.sizes[1]
    counts = [rows] if any(x.convolves for x in kernel.products) else _row_counts(product)
    choices = [(MAX_SIZE, choose_blocking(replace(product, likely_rows=counts[0]), target, may_cut=False))]
    for count in counts:
        likely, most = replace(product, likely_rows=count), 2 * typical(results) * count // rows
        best = choose_blocking(likely, target, may_cut=True)
        new, old = (expected_cycles(likely, x, target) for x in (best, choices[-1][1]))
        if provably_nonnegative(most - results):
            choices = [(most, best)]
        elif best != choices[-1][1] and (not split or new * _WORTHWHILE < old):
            choices.append((most, best))
    jobs = [(most, _jobs(product, blocking, most, context)) for most, blocking in reversed(choices)]
    return [*packing, *(jobs[0][1] if len(jobs) == 1 else [BySize(results, tuple(jobs))])]


def _pays_to_split(product: ImplicitProduct, target: GpuTarget) -> bool:
    depth = sum(typical(points(x.axes)) for x in product.kernel.products)
    if depth < LEAST_SPLIT_DEPTH or len(product.gates) > MOST_SPLIT_SUMS:
        return False
    plain, split = (least_cycles(x, target) for x in (product, replace(product, split=True)))
    return split * _WORTHWHILE < plain


def _row_counts(product: ImplicitProduct) -> list[int]:
    """The numbers of rows to choose blockings for, from a few times the typical number down."""
    (least, most), rows = bounds(points(product.rows)), product.sizes[1]
    counts = (min(max(4 * rows >> n, least), most) for n in range(0, rows.bit_length() - 2, 2))
    return list(dict.fromkeys(counts)) or [rows]


def _jobs(product: ImplicitProduct, blocking: Blocking, most: int, context: CudaContext) -> list[Job]:
    """If the depth is cut, for up to `most` results, a map adds the parts in an order that never changes.

    Such a map also makes the stores whose places depend on data.
    """
    kernel, part = product.kernel, new_axis("part", blocking.parts)
    if blocking.parts == 1 and not any(store.indices for store in kernel.stores):
        return [generate_implicit(product, blocking, part, context)]
    stores, adding = added_in_parts(kernel, part, most, context)
    summing = replace(product, kernel=replace(kernel, stores=stores))
    return [generate_implicit(summing, blocking, part, context), *adding]


def added_in_parts(
    kernel: Contraction, part: Symbol, most: int, context: CudaContext
) -> tuple[tuple[Store, ...], list[Job]]:
    """The stores of each part's sums, for up to `most` results, and the jobs that do the rest."""
    axes, sums = (*kernel.batch, *kernel.rows, kernel.unit), sums_of(kernel.scalars)
    place, size = flat((part, *axes)), extent(part) * minimum(points(axes), most)
    stores = {x.number: Store(Buffer(x.dtype, size), place, Sum(x.number, zero(x.dtype))) for x in sums}
    terms = {number: [Fold("add", (part,), Load(x.buffer, place))] for number, x in stores.items()}
    return tuple(stores.values()), map_jobs(Map(axes, stores_with(kernel, terms)), context)
