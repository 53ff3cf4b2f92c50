"""The last rewrites of translated steps: fusion, the removal of copies, and the choice of each
kernel's kind.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from recurro.lower.kernels import Map, Step, Store, loaded, stored
from recurro.lower.rewrite.axes import coalesced
from recurro.lower.rewrite.forward import forwarded, updates
from recurro.lower.rewrite.fuse import fused, pruned
from recurro.lower.rewrite.sums import contraction, dots_of
from recurro.lower.scalar import Buffer, Convert


def finished(steps: Sequence[Step], kept: Collection[Buffer], *, one_sum: bool = False) -> list[Step]:
    """Gives the steps that fill the buffers `kept`, in as few kernels as pays, or as `fused` says."""
    result: list[Step] = []
    for stretch in reversed(_stretches(steps)):
        needed = {*kept, *(buffer for step in result for buffer in loaded(step))}
        result[:0] = pruned(forwarded(fused(stretch, needed, one_sum=one_sum), needed), needed)
    return [_kernel(step) if isinstance(step, Map) else step for step in result]


def _stretches(steps: Sequence[Step]) -> list[list[Step]]:
    """Cuts the steps before each update in place of a buffer that was read, so that no read moves past it."""
    stretches: list[list[Step]] = [[]]
    read: set[Buffer] = set()
    for step in steps if any(map(updates, steps)) else ():
        if updates(step) and not read.isdisjoint(stored(step)):
            stretches.append([])
            read.clear()
        stretches[-1].append(step)
        read.update(loaded(step))
    return stretches if stretches[0] else [list(steps)]


def _kernel(kernel: Map) -> Step:
    kernel = coalesced(replace(kernel, stores=tuple(map(_rounded_once, kernel.stores))))
    return contraction(kernel) if dots_of(kernel) else kernel


def _rounded_once(store: Store) -> Store:
    """Drops a conversion that the store would do anyway."""
    value = store.value
    if isinstance(value, Convert) and value.type is store.buffer.dtype and value.operand.dtype is value.dtype:
        return replace(store, value=value.operand)
    return store
