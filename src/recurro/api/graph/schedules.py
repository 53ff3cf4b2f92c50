"""The list of schedules that a device offers for a graph, and the checks of what a user chooses from it."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict
from numbers import Integral
from typing import Any

from recurro.api.arrays import require_dict
from recurro.compiler.variants.cache import from_disk_or_built
from recurro.compiler.variants.strided import GraphVariants
from recurro.engines.schedule import AUTO, Knob, Schedule
from recurro.errors import InputError, PlanError
from recurro.plan import container
from recurro.plan.tables import decode, encode


class Schedules(list[Schedule]):
    """The schedules that `Graph.schedules` gives, with the most promising first."""

    def to_bytes(self) -> bytes:
        root = encode("ScheduleList", {"schedules": list(map(asdict, self))})
        return container.SectionWriter(container.Kind.SCHEDULES).to_bytes(root)

    @staticmethod
    def from_bytes(data: bytes | bytearray | memoryview) -> "Schedules":
        if not isinstance(data, bytes | bytearray | memoryview):
            raise PlanError(f"cannot read the schedules: expected bytes, got {type(data).__name__}")
        try:
            records = decode("ScheduleList", container.from_bytes(data, container.Kind.SCHEDULES).root)
        except PlanError as error:
            raise PlanError(f"cannot read the schedules: {error}") from None
        return Schedules(
            Schedule(**x | {"knobs": tuple(Knob(**k | {"values": tuple(k["values"])}) for k in x["knobs"])})
            for x in records["schedules"]
        )


def offered_schedules(variants: GraphVariants, most: int | None = None) -> list[Schedule]:
    """The first `most` of the schedules that apply to a graph on its device."""
    engines = variants.store.engines

    def offer() -> list[Schedule]:
        graph, signature = variants.primitives()[:2]
        if scheduler := engines.scheduler():
            return list(itertools.islice(scheduler.offered(graph, signature), most))
        return [Schedule.of(engines.default, AUTO, "NumPy computes each primitive")]

    return from_disk_or_built(variants.store, engines.default, ("schedules", most), offer)


def chosen_schedule(offered: Sequence[Schedule], choice: Any) -> Schedule:
    """Finds the offered schedule that `choice` is, or is the id or the name of. None is the first."""
    wanted = choice.id if isinstance(choice, Schedule) else choice
    for schedule in offered:
        if wanted is None or (isinstance(wanted, str | Integral) and wanted in (schedule.id, schedule.name)):
            return schedule
    names = ", ".join(f"{schedule.name!r} (id {schedule.id})" for schedule in offered)
    shown = choice.name if isinstance(choice, Schedule) else choice
    raise InputError(f"schedule: expected one of {names}, which apply to this graph, got {shown!r:.80}")


def checked_knobs(schedule: Schedule, given: Any) -> dict[str, int]:
    require_dict("knobs", given, "name to value")
    knobs = {knob.name: knob for knob in schedule.knobs}
    for name, value in given.items():
        if name not in knobs:
            raise InputError(f"knobs: the schedule {schedule.name!r} has {list(knobs)}, got {name!r:.80}")
        if not isinstance(value, Integral) or value not in knobs[name].values:
            raise InputError(f"knob {name}: expected one of {list(knobs[name].values)}, got {value!r:.80}")
    return {name: int(value) for name, value in given.items()}
