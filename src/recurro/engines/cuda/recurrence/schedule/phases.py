"""Groups the stages of a step into phases: what a tile goes through before it waits for other blocks."""

from typing import NamedTuple

from recurro.engines.cuda.recurrence.schedule.schedule import GpuSchedule
from recurro.engines.cuda.recurrence.schedule.slots import StepSlots
from recurro.lower.kernels import Stage


class Phases(NamedTuple):
    """The phases of a step, at each of which a team's tiles take turns.

    The stages after the last exchange are a `tail`, which is put off to the start of the next step. So what
    that step does before it needs the state fills the wait.
    """

    phases: list[list[Stage]]
    tail: list[Stage]


def phases_of(slots: StepSlots, schedule: GpuSchedule) -> Phases:
    phases: list[list[Stage]] = [[]]
    for stage in slots.kernel.stages:
        phases[-1].append(stage)
        if stage not in slots.replicated and not all(map(schedule.is_local, slots.filled[stage])):
            phases.append([])
    if len(phases) > 1:
        return Phases(phases[:-1], phases[-1])
    return Phases(phases, [])
