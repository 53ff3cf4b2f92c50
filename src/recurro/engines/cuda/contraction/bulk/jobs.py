"""Gives the jobs of a contraction that is done as a bulk product."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.contraction.bulk.costs import choose_blocking, expected_cycles
from recurro.engines.cuda.contraction.bulk.emit import generate_bulk
from recurro.engines.cuda.contraction.bulk.packing import packed
from recurro.engines.cuda.contraction.bulk.schedule import BulkBlocking, BulkShape
from recurro.engines.cuda.contraction.bulk.tile_order import Tiled, stage_depth
from recurro.engines.cuda.contraction.bulk.writer import BulkProduct, BulkTerm
from recurro.engines.cuda.contraction.library import factors_of
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.maps.runs import accesses
from recurro.ir.dims import MAX_SIZE, Dim, bounds, provably_nonnegative
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Stage
from recurro.lower.offsets import is_multiple, points
from recurro.lower.scalar import Apply, Fold, extent, walk
from recurro.runtime.cuda.commands import BySize, GpuTarget

#: Another blocking takes time to compile, so a size gets its own only if that is this many times quicker.
#: Unless it is a step, it must save this many cycles too.
_WORTHWHILE, _WORTHWHILE_CYCLES = 1.25, 8000
_SECTOR = 32
#: A thread has the registers for the smallest tile of this many sums of each unit.
_MOST_SUMS, _MOST_SPLIT_SUMS = 12, 6


def fits_bulk(kernel: Contraction | Stage, target: GpuTarget, split: bool) -> bool:
    """Whether the GPU has bulk products, and a thread can do the pointwise work of its units alone."""
    gates = [len(x) for x in dict.fromkeys(tuple(product.weights) for product in kernel.products)]
    return (
        target.capability == 90
        and 0 < sum(gates) <= (_MOST_SPLIT_SUMS if split else _MOST_SUMS)
        and all(provably_nonnegative(points(product.axes) - 1) for product in kernel.products)
        and not any(isinstance(x, Fold) for x in walk(kernel.scalars))
        and not any(kernel.unit in index.symbols for store in kernel.stores for _, index in store.indices)
    )


def shape_of(kernel: Contraction, cores: DType | None) -> BulkShape:
    """Tensor cores take the factors as `cores`, or without that as split float32."""
    depth = stage_depth(cores)
    return BulkShape(
        matrices=typical(points(kernel.batch)),
        rows=typical(points(kernel.rows)),
        units=typical(extent(kernel.unit)),
        terms=tuple((tuple(x.weights), -(-typical(points(x.axes)) // depth)) for x in kernel.products),
        dtype=cores or DType.F32,
        split=cores is None,
        operations=sum(isinstance(x, Apply) for x in walk(store.value for store in kernel.stores)),
        moved=sum(x.buffer.dtype.itemsize for x in accesses(kernel.stores)),
        ragged=sum(
            not is_multiple(extent(kernel.unit) * x.buffer.dtype.itemsize, _SECTOR) for x in kernel.stores
        ),
    )


def bulk_jobs(
    kernel: Contraction,
    cores: DType | None,
    context: CudaContext,
    step: Dim | None = None,
    operands: Sequence[Tiled] = (),
) -> list[Job]:
    """The jobs that pack its factors, unless its `operands` are packed already, and multiply them.

    With a `step`, it is the step of that number in a loop, ahead of which its weights are packed.
    """
    shape, terms, jobs = shape_of(kernel, cores), [], list[Job]()
    for n, product in enumerate(kernel.products):
        left, right = factors = factors_of(kernel, product, shape.dtype)
        weights, ahead = packed(right, shape.split, True, context)
        jobs += ahead
        if operands:
            operand = operands[n]
        else:
            operand, each = packed(left, shape.split, False, context, early=step is not None)
            jobs += each
        terms.append(BulkTerm(tuple(product.weights), operand, weights, factors))
    whole, rows = BulkProduct(kernel, tuple(terms), shape, 0 if step is None else step), points(kernel.rows)
    margin = _WORTHWHILE_CYCLES * (step is None)
    blockings = _blockings(shape, rows, margin, context.target)
    choices = tuple((most, [generate_bulk(whole, x, context)]) for most, x in blockings)
    return [*jobs, *(choices[0][1] if len(choices) == 1 else [BySize(rows, choices)])]


def _blockings(shape: BulkShape, rows: Dim, margin: int, target: GpuTarget) -> list[tuple[int, BulkBlocking]]:
    """Blockings for ranges of the number of rows, from the fewest on, each with the most that it takes.

    Each is right for any number. The typical one has the best, and others keep a neighbour's if they can.
    """
    (least, most), own = bounds(rows), choose_blocking(shape, target)
    chosen = {shape.rows: own}
    for factors in ((1 / 4, 1 / 16), (4, 16, 64)):
        last = own
        for count in (min(max(int(shape.rows * x), least, 1), most) for x in factors):
            likely = replace(shape, rows=count)
            best = choose_blocking(likely, target)
            new, old = (expected_cycles(likely, x, target) for x in (best, last))
            last = chosen.setdefault(count, best if new * _WORTHWHILE + margin < old else last)
    counts = sorted(chosen)
    ends = [(min(2 * a, b - 1), chosen[a]) for a, b in pairwise(counts) if chosen[a] != chosen[b]]
    return [*ends, (MAX_SIZE, chosen[counts[-1]])]
