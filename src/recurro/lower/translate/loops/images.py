"""Finishes the pass of a loop over images for an engine that pays for each launch."""

from collections.abc import Sequence
from dataclasses import replace

from recurro.ir.dims import Dim, Symbol
from recurro.lower.invariance import invariant_first
from recurro.lower.kernels import Step, relocated
from recurro.lower.rewrite.finish import finished
from recurro.lower.rewrite.forward import forwarded
from recurro.lower.rewrite.fuse import fused
from recurro.lower.rewrite.siblings import with_siblings_joined
from recurro.lower.scalar import Buffer, extent
from recurro.lower.translate.block import Block
from recurro.lower.translate.loops.step_form import State
from recurro.lower.views import Region


def in_turns(
    block: Block, steps: Sequence[Step], states: Sequence[State], stacks: Sequence[Region], counter: Symbol
) -> tuple[tuple[Step, ...], list[State]]:
    """Gives the steps of a pass, and the states as they lie after the last. It adds their start to `block`.

    No state is copied. Each has a buffer of two halves, and a pass reads one while it writes the other.
    """
    homes: dict[Buffer, tuple[Buffer, Dim]] = {}
    ends = []
    for state in states:
        size = state.current.buffer.size
        both = Buffer(state.current.buffer.dtype, 2 * size)
        for turn, region in enumerate((state.current, state.following)):
            homes[region.buffer] = both, (counter.dim + turn) % 2 * size
        block.fill(_shifted(state.current, both, 0), state.initial)
        ends.append(replace(state, current=_shifted(state.current, both, extent(counter) % 2 * size)))

    def place(buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
        home, start = homes.get(buffer, (buffer, 0))
        return home, start + offset

    kept = [region.buffer for region in (*(state.following for state in states), *stacks)]
    ahead, steps = invariant_first(steps, counter, homes)
    block.steps += ahead
    kernels = finished(with_siblings_joined(forwarded(fused(steps, kept), kept)), kept)
    return tuple(relocated(kernel, place) for kernel in kernels), ends


def _shifted(region: Region, buffer: Buffer, start: Dim) -> Region:
    return Region(buffer, region.shape, lambda i: start + region.offset(i))
