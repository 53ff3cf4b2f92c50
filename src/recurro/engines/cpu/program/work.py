"""Counts the arithmetic and the reading that a kernel cannot do without, which bound its time from below."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from recurro.engines.cpu.kernel.costs import function_cost, outside_folds
from recurro.engines.cpu.recurrence.threads import StepWork
from recurro.engines.engine import Work
from recurro.ir.dims import Dim, Symbol, evaluate, minimum, symbols_of, total
from recurro.lower.kernels import (
    Branch,
    Contraction,
    Kernel,
    Loop,
    Map,
    Product,
    Recurrence,
    Step,
    inner_steps,
)
from recurro.lower.offsets import points
from recurro.lower.scalar import Apply, Buffer, Fold, Load, Scalar, extent, walk


def work_of(
    steps: Sequence[Step], sizes: Mapping[Symbol, int], runs: int | None = 1
) -> Iterator[Work | None]:
    """The work of each of `all_steps`, or None for a loop, a branch, or where the data sets the passes."""
    for step in steps:
        if not isinstance(step, Loop | Branch):
            yield None if runs is None else _work(step, sizes, runs)
            continue
        yield None
        passes = _known(extent(step.counter), sizes) if isinstance(step, Loop) else 1
        bounded = isinstance(step, Branch) or step.condition is None
        inner = dict(sizes)
        if passes and isinstance(step, Loop) and step.chunk is not None:
            inner |= {step.chunk.first: 0, step.chunk.rows: evaluate(step.chunk.total, sizes) // passes}
        yield from work_of(inner_steps(step), inner, runs * passes if runs and passes and bounded else None)


def _work(kernel: Kernel, sizes: Mapping[Symbol, int], runs: int) -> Work | None:
    reread: Dim = 0
    steps: Dim = 0
    match kernel:
        case Map():
            flops = points(kernel.axes) * _operations(kernel.scalars)
        case Contraction():
            size = points((*kernel.batch, *kernel.rows, kernel.unit))
            flops = size * (_products(kernel.products) + _operations(s.value for s in kernel.stores))
        case Recurrence():
            per_row = total(
                extent(stage.unit) * (_products(stage.products) + _operations(stage.scalars))
                for stage in kernel.stages
            )
            flops = per_row * points((kernel.time, kernel.group, kernel.row))
            if extent(kernel.time) != 1:
                reread, steps = StepWork.of(kernel).recurrent_bytes, points((kernel.time, kernel.group))
    counts = [_known(n, sizes) for n in (flops * runs, _bytes_read(kernel, sizes), reread, steps * runs)]
    return None if None in counts else Work(*(count or 0 for count in counts))


def _products(products: Iterable[Product]) -> Dim:
    """The operations of some products for one result. Taps that may lie in the padding are counted too."""
    return total(2 * points(term.axes) * len(term.weights) for term in products)


def _operations(roots: Iterable[Scalar]) -> Dim:
    return total(
        function_cost(x.function) if isinstance(x, Apply) else points(x.axes) * (1 + _operations([x.body]))
        for x in outside_folds(roots)
        if isinstance(x, Apply | Fold)
    )


def _bytes_read(kernel: Kernel, sizes: Mapping[Symbol, int]) -> Dim:
    """The bytes that a kernel reads: of each buffer, its size or as many as there are loads, if fewer."""
    loads: dict[Buffer, Dim] = {}
    for x in walk(kernel.scalars):
        if isinstance(x, Load):
            loads[x.buffer] = loads.get(x.buffer, 0) + points(symbols_of(x.offset) - sizes.keys())
    return total(minimum(count, buffer.size) * buffer.dtype.itemsize for buffer, count in loads.items())


def _known(dim: Dim, sizes: Mapping[Symbol, int]) -> int | None:
    return evaluate(dim, sizes) if symbols_of(dim) <= sizes.keys() else None
