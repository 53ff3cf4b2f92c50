"""Finds stacked layers that are quickest with a thread each, every layer one chunk behind the one below."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from recurro.engines.cpu.machine.choices import Choices
from recurro.engines.cpu.machine.target import Target
from recurro.engines.cpu.recurrence.schedule import schedule_recurrence
from recurro.engines.cpu.recurrence.threads import StepWork
from recurro.lower.kernels import Recurrence, Step
from recurro.lower.offsets import nominal
from recurro.lower.recurrences.ordering import brought_together
from recurro.lower.recurrences.stacks import can_follow
from recurro.lower.scalar import extent

#: The rows of all the steps in a chunk. Fewer would not pay for reading the weights of the input.
_CHUNK_ROWS = (12, 24, 48)
_MOST_ROWS = 16


@dataclass(frozen=True, eq=False)
class Wavefront:
    """A wavefront is a stack of layers with a thread each, which meet after every `chunk` steps."""

    layers: tuple[Recurrence, ...]
    chunk: int


def wavefronts(steps: Sequence[Step], target: Target, threads: int) -> Iterator[Wavefront]:
    """The stacks among `steps` that are estimated to be quicker as wavefronts than one layer at a time."""
    for layers in _stacks(steps, threads) if target.choices == Choices() else ():
        rows, length = nominal(extent(layers[0].row)), nominal(extent(layers[0].time))
        slowest = max(StepWork.of(layer).cycles(target, rows, 1) for layer in layers)
        times = {
            chunk: (-(-length // chunk) + len(layers) - 1)
            * (
                target.costs.wavefront_slowdown * chunk * slowest
                + target.costs.meeting_cycles(len(layers), 0)
            )
            for chunk in (max(2, count // rows) for count in _CHUNK_ROWS)
        }
        chunk, together = min(times.items(), key=lambda option: option[1])
        if together < length * sum(schedule_recurrence(x, target, threads).threads.cycles for x in layers):
            yield Wavefront(layers, chunk)


def _stacks(steps: Sequence[Step], most: int) -> Iterator[tuple[Recurrence, ...]]:
    """The stacks of neighbouring layers, up to `most`, that are each one small block of the same rows."""

    def joins(layer: Recurrence, stack: Sequence[Recurrence]) -> bool:
        rows = extent(layer.row)
        is_one_block = len(layer.reverse) == 1 and isinstance(rows, int) and rows <= _MOST_ROWS
        has_room = len(stack) < most and all(extent(below.row) == rows for below in stack)
        return is_one_block and has_room and can_follow(layer, stack)

    return (tuple(x) for x in brought_together(steps, joins, reach=1) if isinstance(x, list) and len(x) > 1)
