"""Makes the step in which a symbol stands for a size that the data sets."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from recurro.ir.dims import Dim, Symbol, minimum, product, provably_nonnegative, symbols_of
from recurro.lower.kernels import Branch, Contraction, Loop, Map, Recurrence, Step
from recurro.lower.scalar import Buffer, extent
from recurro.lower.translate.block import Block


def with_size(block: Block, symbol: Symbol, size: Buffer, steps: Sequence[Step]) -> Loop:
    """The step that runs `steps` with `symbol` standing for the int64 in `size`."""
    reason = f"the data sets {symbol}, which is at most {symbol.high}"
    inner = _skipping_empty(block, symbol, steps)
    return Loop(block.axis(1, "s"), size, inner, "sized", reason, block.sources, measured=symbol)


def _skipping_empty(block: Block, symbol: Symbol, steps: Sequence[Step]) -> tuple[Step, ...]:
    """Lets no kernel run whose points the symbol leaves empty, since engines count on there being some."""
    result: list[Step] = []
    for size, group in groupby(steps, lambda step: _risky_size(step, symbol)):
        inner = tuple(_inside(block, symbol, step) for step in group)
        if size == 1:
            result += inner
        else:
            sources = frozenset[int]().union(*(step.sources for step in inner))
            once = block.axis(minimum(size, 1), "s")
            result.append(Loop(once, None, inner, "sized", f"skipped if {size} is 0", sources))
    return tuple(result)


def _inside(block: Block, symbol: Symbol, step: Step) -> Step:
    if isinstance(step, Branch):
        then, otherwise = (_skipping_empty(block, symbol, arm) for arm in (step.then, step.otherwise))
        return replace(step, then=then, otherwise=otherwise)
    return replace(step, steps=_skipping_empty(block, symbol, step.steps)) if isinstance(step, Loop) else step


def _risky_size(step: Step, symbol: Symbol) -> Dim:
    """A dim that is 0 where the symbol leaves a kernel without points."""
    match step:
        case Map():
            axes = step.axes
        case Contraction():
            axes = (*step.batch, *step.rows, step.unit)
        case Recurrence():
            axes = (step.group, step.row)
        case _:
            return 1
    sizes = [x for x in map(extent, axes) if symbol in symbols_of(x) and not provably_nonnegative(x - 1)]
    # Most are multiples of the symbol, and can then share one test.
    return product(
        dict.fromkeys(
            symbol.dim if isinstance(x // symbol.dim, int) and x % symbol.dim == 0 else x for x in sizes
        )
    )
