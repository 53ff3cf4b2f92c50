"""Estimates whole layers, to choose whether an input is multiplied ahead or in the persistent kernel."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.gpus import costs_of
from recurro.engines.cuda.recurrence.rewrite.prepare import Prepared
from recurro.engines.cuda.recurrence.schedule.costs import Estimate, StepCostModel, product_cycles
from recurro.engines.cuda.recurrence.schedule.schedule import GpuSchedule
from recurro.engines.cuda.recurrence.schedule.search import TYPICAL_STEPS, ranked_schedules
from recurro.errors import UnsupportedError
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction
from recurro.lower.scalar import extent
from recurro.runtime.cuda.commands import GpuTarget

_CHUNK_LENGTHS = (16, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 2048)
#: The estimates are rough, so chunks and feeds must promise to take less than these shares of the time.
_GAIN, _FEEDING_GAIN = 0.98, 0.95


class LayerEstimate(NamedTuple):
    """A recurrence's estimate, and the cycles of the kernels ahead of it: once, and for each step."""

    recurrence: Estimate
    launches: float
    ahead: float


def choose_schedule(layer: Prepared, part: GpuTarget, rows: int, context: CudaContext) -> GpuSchedule:
    """The quickest schedule for that many rows on `part` of the GPU that has the context's choices."""
    found: list[GpuSchedule] = []
    for form in layer.forms:
        if (key := (form.kernel, rows, part, tuple(context.choices.items()))) not in layer.quickest:
            ranked = (x for _, x in ranked_schedules(form.kernel, layer.cores, rows, part, context.splits))
            wanted = (x for x in ranked if all(getattr(x, name) == y for name, y in context.choices.items()))
            layer.quickest[key] = next(wanted, None)
        if schedule := layer.quickest[key]:
            found.append(schedule)
    if not found:
        choices = ", ".join(f"{name} {value}" for name, value in context.choices.items())
        raise UnsupportedError(f"no schedule with {choices} fits this recurrence and this GPU")
    steps, is_packed = typical(extent(layer.kernel.time), TYPICAL_STEPS), layer.kernel.packing is not None

    def cycles(schedule: GpuSchedule) -> float:
        estimate = estimate_layer(layer, schedule, part, rows, context)
        return best_chunks([estimate], steps, context.target, is_packed)[0] / _FEEDING_GAIN**schedule.feeds

    return min(found, key=cycles) if len(found) > 1 else found[0]


def estimate_layer(
    layer: Prepared, schedule: GpuSchedule, part: GpuTarget, rows: int, context: CudaContext
) -> LayerEstimate:
    """The recurrence has `part` of the GPU, and the kernels ahead of it have all."""
    (kernel, ahead), gpu = layer.form(schedule.feeds), costs_of(part)
    lines, launches, cycles = rows * typical(extent(kernel.group)), 0.0, 0.0
    for x in ahead:
        if isinstance(x, Contraction):
            is_bytes = layer.cores is DType.I8
            launches += gpu.launch * gpu.projection_launches * gpu.byte_launches_factor**is_bytes
            cycles += (
                product_cycles(lines, x.unit, x.products, layer.cores, gpu, context.splits)
                * gpu.byte_product_factor**is_bytes
            )
        else:
            launches += gpu.launch
            cycles += lines * typical(extent(x.axes[-1])) * gpu.copy_bytes / gpu.memory_rate
    model = StepCostModel(schedule.slots_of(kernel), part, context.splits)
    return LayerEstimate(model.estimate(schedule, rows), launches, cycles / context.target.processors)


def best_chunks(
    layers: Sequence[LayerEstimate], steps: int, target: GpuTarget, is_packed: bool
) -> tuple[float, int | None]:
    """The cycles of layers that run at the same time, and the length of their chunks. One may need none."""
    options: list[tuple[float, int | None]] = [
        (_in_turn(layers, steps) if len(layers) == 1 else math.inf, None)
    ]
    for length in (n for n in _CHUNK_LENGTHS if 2 * n <= steps and not is_packed):
        options.append((_overlapped(layers, steps, length, target) / _GAIN, length))
    return min(options, key=lambda option: option[0])


def _in_turn(layers: Sequence[LayerEstimate], steps: int) -> float:
    return sum(x.launches + x.recurrence.cycles(steps) + steps * x.ahead for x in layers)


def _overlapped(layers: Sequence[LayerEstimate], steps: int, length: int, target: GpuTarget) -> float:
    """The cycles of layers that overlap in chunks of `length` steps.

    One chunk goes all the way through, and the others follow at the pace of the slowest lane.
    """
    free = 1 - sum(x.recurrence.processors for x in layers) / target.processors
    if free <= 0 or any(not x.recurrence.is_persistent for x in layers):
        return math.inf
    slowest = max(x.recurrence.cycles(length) for x in layers)
    ahead = length * sum(x.ahead for x in layers)
    handover = costs_of(target).handover * min(ahead / free / slowest, 1)
    pace = max(slowest, slowest * (1 - free) + ahead) + handover
    chunks = math.ceil(steps / length)
    return _in_turn(layers, length) + (chunks - 1) * pace + chunks * costs_of(target).chunk
