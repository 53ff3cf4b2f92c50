"""Finds stacked layers that are quickest with a thread each, every layer one chunk behind the one below."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from recurro.engines.cpu.machine.choices import Choices
from recurro.engines.cpu.machine.target import Target
from recurro.engines.cpu.recurrence.schedule import schedule_recurrence
from recurro.engines.cpu.recurrence.threads import StepWork
from recurro.ir.dims import Dim, Symbol, provably_nonnegative, stride_of, symbols_of
from recurro.lower.kernels import Recurrence, Step
from recurro.lower.offsets import nominal
from recurro.lower.scalar import Load, extent, walk

#: The rows of all the steps in a chunk. Fewer would not pay for reading the weights of the input.
_CHUNK_ROWS = (12, 24, 48)
_MOST_ROWS = 16


@dataclass(frozen=True, eq=False)
class Wavefront:
    layers: tuple[Recurrence, ...]
    chunk: int


def wavefronts(steps: Sequence[Step], target: Target, threads: int) -> Iterator[Wavefront]:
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
        if together < length * sum(schedule_recurrence(x, target, threads).crews.cycles for x in layers):
            yield Wavefront(layers, chunk)


def _stacks(steps: Sequence[Step], most: int) -> Iterator[tuple[Recurrence, ...]]:
    stack: list[Recurrence] = []
    for step in (*steps, None):
        layers = [step] if isinstance(step, Recurrence) and _is_one_block(step) else []
        if layers and len(stack) < most and all(_can_follow(layers[0], below) for below in stack):
            stack += layers
            continue
        if len(stack) > 1:
            yield tuple(stack)
        stack = layers


def _is_one_block(layer: Recurrence) -> bool:
    return len(layer.reverse) == 1 and isinstance(rows := extent(layer.row), int) and rows <= _MOST_ROWS


def _can_follow(layer: Recurrence, below: Recurrence) -> bool:
    """Whether a step needs of `below` only what its step at the same time stores."""
    if (extent(layer.time), extent(layer.row)) != (extent(below.time), extent(below.row)):
        return False
    for load in (x for x in walk(layer.scalars) if isinstance(x, Load)):
        if stores := [store for store in below.stores if store.buffer is load.buffer]:
            slices = {_slice(load.offset, layer.time), *(_slice(x.offset, below.time) for x in stores)}
            if layer.reverse != below.reverse or None in slices or len(slices) > 1:
                return False
    return True


def _slice(offset: Dim, time: Symbol) -> Dim | None:
    """The stride of time, if each time keeps within a slice of that length."""
    if (stride := stride_of(offset, time)) is None or stride == 0:
        return None
    rest = offset - stride * time.dim
    inside = time not in symbols_of(rest) and all(map(provably_nonnegative, (rest, stride - 1 - rest)))
    return stride if inside else None
