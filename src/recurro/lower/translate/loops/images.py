"""Lays out the states of a loop over images, and finishes its pass for an engine that pays for launches."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from recurro.ir.dims import Dim, Symbol
from recurro.ir.graph import IRGraph, Value
from recurro.lower.invariance import invariant_first
from recurro.lower.kernels import Step, relocated
from recurro.lower.rewrite.finish import finished
from recurro.lower.rewrite.forward import forwarded
from recurro.lower.rewrite.fuse import fused
from recurro.lower.rewrite.siblings import with_siblings_joined
from recurro.lower.scalar import Buffer, extent
from recurro.lower.translate.block import Block
from recurro.lower.translate.loops.step_form import State
from recurro.lower.translate.products.pixels import as_image, image_region
from recurro.lower.views import Region, View
from recurro.ops import primitives as p


def as_images(
    block: Block,
    op: p.Scan,
    body: IRGraph,
    images: Collection[Value],
    states: Sequence[State],
    stacks: Sequence[Region],
    sequences: Sequence[View],
) -> tuple[list[State], list[Region], list[View]]:
    """Lays out the images among a scan's states and stacks as convolutions read them.

    For an engine that gathers, so are the sequences that they read, which saves a kernel in each step.
    """
    carried = zip(states, body.inputs, body.outputs, strict=False)
    states = [
        State(x.initial, *(image_region(block, old.dtype, old.shape) for _ in range(2)))
        if old in images or new in images
        else x
        for x, old, new in carried
    ]
    yielded = zip(stacks, body.outputs[op.carries :], strict=True)
    stacks = [image_region(block, y.dtype, x.shape, 2) if y in images else x for x, y in yielded]
    read = {node.operands[0] for node in body.nodes if node.op == p.Conv.name and block.options.gathers}
    fed = zip(sequences, body.inputs[op.carries :], strict=False)
    return states, stacks, [as_image(block, x, 2) if y in read else x for x, y in fed]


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
