"""Shares the long folds of a map among all the threads, as a kernel of their own ahead of that map."""

from collections.abc import Iterator, Sequence

from recurro.engines.cuda.block.spread import BITS, LANE_BITS, spread_of
from recurro.engines.cuda.block.steps import (
    PartialFold,
    expanded,
    in_order_of_loads,
    is_in_order,
    most_points,
    padded_flat,
    rewritten,
)
from recurro.engines.cuda.scalars import unconditional
from recurro.ir.dims import symbols_of, total
from recurro.lower.kernels import Kernel, Map, Step, Store
from recurro.lower.scalar import Apply, Buffer, Fold, Load, Rewriter, Scalar

#: A thread does a fold of up to so many terms by itself.
_SHORT = 8


def with_shared_folds(steps: Sequence[Step], threads: int) -> list[Step]:
    def change(kernel: Kernel) -> Iterator[Step]:
        if not isinstance(kernel, Map) or is_in_order(kernel):
            yield kernel
            return
        given: dict[Scalar, Scalar] = {}
        for fold in unconditional(kernel.scalars, lambda x: isinstance(x, Fold)):
            assert isinstance(fold, Fold)
            if most_points(fold.axes) > _SHORT and (found := _shared(kernel, fold, threads)):
                partial, given[fold] = found
                yield partial
        yield rewritten(kernel, Rewriter(given=given))

    return list(expanded(steps, change))


def _shared(kernel: Map, fold: Fold, threads: int) -> tuple[PartialFold, Scalar] | None:
    """The kernel in which each warp stores its part of the fold, and the value that those parts make.

    There is none if one turn or one bit of a thread's number would move both along the fold and across it.
    """
    kept = [axis for axis in kernel.axes if axis in fold.symbols]
    probe = PartialFold(
        in_order_of_loads([*kept, *fold.axes], fold.body), (Store(Buffer(fold.dtype, 1), 0, fold.body),)
    )
    spread = spread_of(probe, threads)
    across, along = (
        {x for axis in side for x in symbols_of(spread.places[axis])} for side in (kept, fold.axes)
    )
    if across & along:
        return None
    warps = [bit for bit in BITS[LANE_BITS:] if bit in along]
    size, parts = most_points(kept), 1 << len(warps)
    buffer = Buffer(fold.dtype, size * parts, width=most_points(kept[-1:]))
    offset = padded_flat(kept)
    part = total(bit.dim * (1 << n) for n, bit in enumerate(warps))
    stores = (Store(buffer, offset + size * part, fold.body),)
    value: Scalar = Load(buffer, offset)
    for n in range(1, parts):
        value = Apply(fold.function, (value, Load(buffer, offset + size * n)))
    return PartialFold(probe.axes, stores, function=fold.function, folded=fold.axes), value
