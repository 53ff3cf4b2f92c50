"""The list of schedules that a device offers for a graph."""

from dataclasses import asdict

from recurro.engines.schedule import Knob, Schedule
from recurro.errors import PlanError
from recurro.plan import container
from recurro.plan.tables import decode, encode


class Schedules(list[Schedule]):
    """Made by `Graph.schedules`, with the most promising first."""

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
