"""Opens the scheduler of a device, and checks what a user chooses from its offer."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from recurro.compiler.devices import Engines
from recurro.compiler.options import Options
from recurro.engines.engine import Engine
from recurro.engines.reference import ReferenceEngine
from recurro.engines.schedule import AUTO, Schedule, Scheduler
from recurro.errors import InputError
from recurro.ir.graph import IRGraph
from recurro.ir.signature import Signature


def open_scheduler(device: str) -> tuple[Scheduler, int | None]:
    """With the index of its GPU, if it has one."""
    engines = Engines(Options(device, None, None, {}, (), False))
    if engines.gpu is not None:
        from recurro.engines.cuda.knobs import CudaScheduler

        return CudaScheduler(engines.gpu), engines.gpu
    if engines.default == "cpu":
        from recurro.engines.cpu.knobs import CpuScheduler

        return CpuScheduler(), None
    return _ReferenceScheduler(), None


def chosen_schedule(offered: Sequence[Schedule], choice: Any) -> Schedule:
    """`choice` is a schedule, its id or its name. None is the first."""
    wanted = choice.id if isinstance(choice, Schedule) else choice
    for schedule in offered:
        if wanted is None or (isinstance(wanted, str | Integral) and wanted in (schedule.id, schedule.name)):
            return schedule
    names = ", ".join(f"{schedule.name!r} (id {schedule.id})" for schedule in offered)
    shown = choice.name if isinstance(choice, Schedule) else choice
    raise InputError(f"schedule: expected one of {names}, which apply to this graph, got {shown!r:.80}")


def checked_knobs(schedule: Schedule, given: Any) -> dict[str, int]:
    if not isinstance(given, Mapping):
        raise InputError(f"knobs: expected a dict of name to value, got {type(given).__name__}")
    knobs = {knob.name: knob for knob in schedule.knobs}
    for name, value in given.items():
        if name not in knobs:
            raise InputError(f"knobs: the schedule {schedule.name!r} has {list(knobs)}, got {name!r:.80}")
        if not isinstance(value, Integral) or value not in knobs[name].values:
            raise InputError(f"knob {name}: expected one of {list(knobs[name].values)}, got {value!r:.80}")
    return {name: int(value) for name, value in given.items()}


class _ReferenceScheduler:
    machine = ReferenceEngine.name

    def offered(self, graph: IRGraph, signature: Signature) -> Iterator[Schedule]:
        yield Schedule.of(ReferenceEngine.name, AUTO, "NumPy computes each primitive")

    def engine(self, schedule: str, knobs: Mapping[str, int]) -> Engine:
        return ReferenceEngine()
