"""Decides which layers of a stack of recurrences run at the same time.

A wave is some consecutive layers. They take the sequence in chunks, so that each layer, and each layer's
projection of its input, can work on another chunk.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.recurrence.choice import best_chunks, choose_schedule, estimate_layer
from recurro.engines.cuda.recurrence.rewrite.prepare import Prepared, prepared
from recurro.lower.kernels import Recurrence, Step
from recurro.lower.recurrences.ordering import brought_together
from recurro.lower.recurrences.stacks import can_follow
from recurro.lower.scalar import extent
from recurro.runtime.cuda.commands import GpuTarget

_TYPICAL_STEPS, _TYPICAL_ROWS = 512, 16
_MOST_LAYERS = 8
#: Among how many steps the next layer of a stack is looked for.
_REACH = 9
#: The share of the GPU that the layers of a wave may hold. The rest does their projections.
_SHARE = 0.9


@dataclass(frozen=True)
class Wave:
    """Layers that run at the same time, in chunks of `length` steps. Without a length, nothing overlaps.

    `layers` are the kernels, prepared. `target` is the part of the GPU that each kernel may take.
    """

    kernels: tuple[Recurrence, ...]
    layers: tuple[Prepared, ...]
    target: GpuTarget
    length: int | None = None


def in_waves(steps: Sequence[Step], context: CudaContext, apart: Container[Step]) -> Iterator[Step | Wave]:
    """The steps in order, with the recurrences grouped into waves, but for those that stay `apart`."""

    def joins(kernel: Recurrence, members: Sequence[Recurrence]) -> bool:
        return kernel not in apart and can_follow(kernel, members)

    for item in brought_together(steps, joins, _REACH):
        yield from _waves(item, context) if isinstance(item, list) else [item]


def _waves(stack: Sequence[Recurrence], context: CudaContext) -> list[Wave]:
    """Cuts a stack into waves of whichever one size is quickest.

    A recurrence whose schedule the user has chosen is a wave of its own, and so has the whole GPU.
    """
    layers = [prepared(kernel, context) for kernel in stack]
    most = 1 if context.choices else _MOST_LAYERS
    sizes = dict.fromkeys(min(-(-len(stack) // cuts), most) for cuts in range(len(stack), 0, -1))
    divisions = (
        [_best_wave(stack[n : n + size], layers[n : n + size], context) for n in range(0, len(stack), size)]
        for size in sizes
    )
    return [wave for _, wave in min(divisions, key=lambda waves: sum(cycles for cycles, _ in waves))]


def _best_wave(
    kernels: Sequence[Recurrence], layers: Sequence[Prepared], context: CudaContext
) -> tuple[float, Wave]:
    whole, steps = context.target, typical(extent(kernels[0].time), _TYPICAL_STEPS)
    part = whole if len(kernels) == 1 else _part_of(whole, _SHARE / len(kernels))
    estimates = []
    for layer in layers:
        rows = typical(extent(layer.kernel.row), _TYPICAL_ROWS)
        schedule = choose_schedule(layer, part, rows, context)
        estimates.append(estimate_layer(layer, schedule, part, rows, context))
    cycles, length = best_chunks(estimates, steps, whole, kernels[0].packing is not None)
    return cycles, Wave(tuple(kernels), tuple(layers), part, length)


def _part_of(target: GpuTarget, share: float) -> GpuTarget:
    clusters = tuple((size, int(count * share)) for size, count in target.clusters if count * share >= 1)
    return replace(target, processors=max(int(target.processors * share), 1), clusters=clusters)
