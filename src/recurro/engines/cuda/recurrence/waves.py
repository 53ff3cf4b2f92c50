"""Decides which layers of a stack of recurrences run at the same time.

A wave is some consecutive layers. They take the sequence in chunks, so that each layer, and each layer's
projection of its input, can work on another chunk.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.gpus import costs_of
from recurro.engines.cuda.recurrence.rewrite.prepare import Prepared, prepared
from recurro.engines.cuda.recurrence.schedule.costs import Estimate, StepCostModel, product_cycles
from recurro.engines.cuda.recurrence.schedule.search import choose_schedule
from recurro.lower.kernels import Recurrence, Step
from recurro.lower.recurrences.ordering import brought_together
from recurro.lower.recurrences.stacks import can_follow
from recurro.lower.scalar import extent
from recurro.runtime.cuda.commands import GpuTarget

_TYPICAL_STEPS, _TYPICAL_ROWS = 512, 16
_CHUNK_LENGTHS = (16, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 2048)
_MOST_LAYERS = 8
#: Among how many steps the next layer of a stack is looked for.
_REACH = 9
#: The share of the GPU that the layers of a wave may hold. The rest does their projections.
_SHARE = 0.9
#: The estimates are rough, so chunks must promise to take less than this share of the time.
_GAIN = 0.98


@dataclass(frozen=True)
class Wave:
    """Layers that run at the same time, in chunks of `length` steps. Without a length, nothing overlaps.

    `target` is the part of the GPU that each kernel may take.
    """

    kernels: tuple[Recurrence, ...]
    target: GpuTarget
    length: int | None = None


class _Layer(NamedTuple):
    recurrence: Estimate
    #: The cycles of one step's projections, on the whole GPU.
    projection: float


def in_waves(steps: Sequence[Step], context: CudaContext) -> Iterator[Step | Wave]:
    """The steps in order, with the recurrences among them grouped into waves."""
    for item in brought_together(steps, can_follow, _REACH):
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
    wave = Wave(tuple(kernels), whole if len(kernels) == 1 else _part_of(whole, _SHARE / len(kernels)))
    estimates = [_estimate(layer, wave.target, context) for layer in layers]
    options = [(_in_turn(estimates, steps, whole) if len(kernels) == 1 else math.inf, wave)]
    for length in (n for n in _CHUNK_LENGTHS if 2 * n <= steps and not kernels[0].packing):
        options.append((_overlapped(estimates, steps, length, whole) / _GAIN, replace(wave, length=length)))
    return min(options, key=lambda option: option[0])


def _part_of(target: GpuTarget, share: float) -> GpuTarget:
    clusters = tuple((size, int(count * share)) for size, count in target.clusters if count * share >= 1)
    return replace(target, processors=max(int(target.processors * share), 1), clusters=clusters)


def _estimate(layer: Prepared, part: GpuTarget, context: CudaContext) -> _Layer:
    kernel = layer.kernel
    rows = typical(extent(kernel.row), _TYPICAL_ROWS)
    schedule = choose_schedule(kernel, layer.cores, rows, replace(context, target=part))
    lines = rows * typical(extent(kernel.group))
    gpu, processors = costs_of(part), context.target.processors
    costs = (
        product_cycles(lines, p.unit, p.products, layer.cores, gpu, context.splits) for p in layer.projections
    )
    model = StepCostModel(schedule.slots_of(kernel), part, context.splits)
    return _Layer(model.estimate(schedule, rows), sum(cycles / processors for cycles in costs))


def _in_turn(layers: Sequence[_Layer], steps: int, target: GpuTarget) -> float:
    return sum(costs_of(target).launch + x.recurrence.cycles(steps) + steps * x.projection for x in layers)


def _overlapped(layers: Sequence[_Layer], steps: int, length: int, target: GpuTarget) -> float:
    """The cycles of layers that overlap in chunks of `length` steps.

    One chunk goes all the way through, and the others follow at the pace of the slowest lane.
    """
    free = 1 - sum(x.recurrence.processors for x in layers) / target.processors
    if free <= 0 or any(not x.recurrence.is_persistent for x in layers):
        return math.inf
    slowest = max(x.recurrence.cycles(length) for x in layers)
    projections = length * sum(x.projection for x in layers)
    handover = costs_of(target).handover * min(projections / free / slowest, 1)
    pace = max(slowest, slowest * (1 - free) + projections) + handover
    return _in_turn(layers, length, target) + (math.ceil(steps / length) - 1) * pace
