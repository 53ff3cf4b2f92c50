"""Has narrow weights packed as float32 where tiles would lose more by widening them than they save on loads.

That is so where they are cached close by, or serve many rows. Their values stay the rounded ones.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from recurro.engines.cpu.contraction.multipliers import stored_dtype
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import Dim, Symbol, bounds
from recurro.ir.dtype import DType
from recurro.lower.kernels import (
    Contraction,
    Kernel,
    Product,
    Recurrence,
    Stage,
    Step,
    all_steps,
    with_kernels,
)
from recurro.lower.offsets import expected, nominal, points
from recurro.lower.recurrences.projections import needs_state
from recurro.lower.scalar import Widened, extent
from recurro.lower.storage import storage_of

#: What stands for a number of rows that may well be small, and of which nothing else is known.
_SOME_ROWS = 4
#: Weights that arrive as inputs are packed in every call, and wide ones must serve this many rows for that.
_FED_ROWS = 64
#: The cycles that widening adds to the arithmetic on a vector of floats, and on one of integers.
_WIDENING = (0.25, 0.75)
#: The share of the peak rate at which a tile of few rows multiplies.
_BUSY = 0.85
#: Weights of up to so many times the size of L1 are mostly found there.
_NEAR = 1.5
#: A cell is tiny if all its weights take at most so many times the size of L1.
_TINY = 4
#: From this many steps, a recurrence of one row may overlap its products, if its weights are float32.
_LONG = 24


def with_wide_weights(steps: Sequence[Step], target: Target, *, is_large: bool) -> list[Step]:
    """A large program's constants stay narrow, so that all its variants share one copy of them."""
    return list(with_kernels(steps, _WideWeights(steps, target, is_large).kernel))


class _WideWeights:
    def __init__(self, steps: Sequence[Step], target: Target, is_large: bool) -> None:
        self._target, self._is_large = target, is_large
        self._size = sum(_wide_bytes(_products(step)) for step in all_steps(steps))

    def kernel(self, step: Kernel) -> Kernel:
        if isinstance(step, Recurrence):
            return replace(step, stages=tuple(self._stage(step, stage) for stage in step.stages))
        if type(step) is not Contraction:  # Others have their tiles already.
            return step
        rows = _likely(points(step.rows))
        return replace(step, products=tuple(self._product(x, rows, rows, self._size) for x in step.products))

    def _stage(self, kernel: Recurrence, stage: Stage) -> Stage:
        """Each step reads the state's weights again, and a chunk of steps those of the input.

        One row is what narrow weights are for, so there they stay narrow unless the whole cell is tiny, or
        an overlap could keep the core as busy as a second row would.
        """
        rows, steps = _likely(extent(kernel.row)), extent(kernel.time)
        if rows == 1 and _wide_bytes(_products(kernel)) > _TINY * self._target.l1_bytes:
            if bounds(steps)[0] < _LONG or all(map(needs_state, stage.products)):
                return stage
            rows = 2
        total, size = rows * (expected(steps) or nominal(steps)), self._size
        if steps != 1:
            size = _wide_bytes(x for x in _products(kernel) if needs_state(x[0])) // len(kernel.reverse)
        products = (self._product(x, rows if needs_state(x) else total, total, size) for x in stage.products)
        return replace(stage, products=tuple(products))

    def _product(self, term: Product, rows: int, total: int, size: int) -> Product:
        """Its weights meet so many `rows` at once and a `total` in all, and are among `size` bytes in use."""
        target, weights = self._target, storage_of(term.weights.values(), DType.F32)
        is_dotted = target.dots_bfloat16 and stored_dtype(term.operand) is weights is DType.BF16
        if weights is DType.F32 or term.operand.dtype is not DType.F32 or is_dotted:
            return term
        may_grow = not self._is_large if term.has_stored_weights else total >= _FED_ROWS
        waiting = target.vector_bytes / target.read_rate(size) if size > _NEAR * target.l1_bytes else 0
        working = rows / (_BUSY * target.costs.fmas_per_cycle) + _WIDENING[weights.is_integer]
        if not may_grow or waiting > working:
            return term
        return replace(term, weights={n: Widened(x, DType.F32) for n, x in term.weights.items()})


def _likely(rows: Dim) -> int:
    return expected(rows) or max(bounds(rows)[0], min(bounds(rows)[1], _SOME_ROWS))


def _products(step: Step) -> Iterator[tuple[Product, tuple[Symbol, ...]]]:
    """A kernel's products, each with the axes of its weights that are not summed."""
    if isinstance(step, Recurrence):
        yield from ((x, (step.group, stage.unit)) for stage in step.stages for x in stage.products)
    elif isinstance(step, Contraction):
        yield from ((x, (*step.batch, step.unit)) for x in step.products)


def _wide_bytes(products: Iterable[tuple[Product, tuple[Symbol, ...]]]) -> int:
    return sum(4 * nominal(points((*axes, *term.axes))) * len(term.weights) for term, axes in products)
