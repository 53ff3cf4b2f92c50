"""The branches that take a chunked recurrence back to its steps. Only the CPU takes a branch at no cost."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from recurro.ir.dims import Dim, bounds
from recurro.ops import control
from recurro.ops.array import cast, reduce
from recurro.ops.builder import Builder, Tensor, pointwise
from recurro.passes.linear.sizes import LEAST_STEPS

Results: TypeAlias = Callable[[], list[Tensor]]


def unless_short(builder: Builder, steps: Dim, chunked: Results, stepwise: Results) -> list[Tensor]:
    """Where the number of steps is a symbol, one variant serves both kinds of call."""
    if bounds(steps)[0] >= LEAST_STEPS:
        return chunked()
    return control.branch(control.is_below(builder, steps, LEAST_STEPS), stepwise, chunked)


def unless_spoiled(results: Sequence[Tensor], stepwise: Results, *, has_gradients: bool) -> list[Tensor]:
    """A chunked scan's last state and yields, or those of its steps if that state is not finite.

    The zeros of a chunk's matrices carry a NaN to earlier steps, and past a reset, and so always to the end.
    Adding one keeps the test from seeming to depend on denormals.
    """
    last = cast(results[0], results[0].dtype.computed_as)
    one = reduce("add", last * 0, range(last.rank), keep=False) + 1
    chosen = control.branch(pointwise("eq", one, one), lambda: results, stepwise)
    pairs = zip(chosen, results, strict=True)
    return [pointwise("instead", x, y) if has_gradients and x.dtype.is_float else x for x, y in pairs]
