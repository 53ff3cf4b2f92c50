"""The ways in which an engine offers to compile a graph."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from recurro.engines.engine import NativeEngine
from recurro.ir.graph import IRGraph
from recurro.ir.signature import Signature

#: The schedule that leaves every choice to the engine's cost model.
AUTO = "auto"


@dataclass(frozen=True)
class Knob:
    """A setting of a schedule, which takes one of `values`."""

    name: str
    default: int
    values: tuple[int, ...]
    description: str


@dataclass(frozen=True)
class Schedule:
    """One way to compile a graph. Its `id` is the same in every process and release."""

    id: int
    name: str
    description: str
    knobs: tuple[Knob, ...] = ()

    @staticmethod
    def of(engine: str, name: str, description: str, knobs: tuple[Knob, ...] = ()) -> "Schedule":
        digest = hashlib.sha256(f"{engine}/{name}".encode()).digest()
        return Schedule(int.from_bytes(digest[:8], "little") >> 1, name, description, knobs)


class Scheduler(Protocol):
    def offered(self, graph: IRGraph, signature: Signature) -> Iterator[Schedule]:
        """`AUTO`, and then those that give this graph other code, the most promising first."""

    def engine(self, schedule: str, knobs: Mapping[str, int]) -> NativeEngine:
        """A knob that is left out has its default."""
