"""What the parts of a model have in common, whichever way they run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from recurro.engines.engine import KernelReport
from recurro.ir.graph import Graph, Node


class PlacedKernel(NamedTuple):
    engine: str
    report: KernelReport


class Call(NamedTuple):
    """One call of a model. If it is profiled, `seconds` gathers each kernel's time."""

    stream: int | None = None
    seconds: dict[PlacedKernel, float] | None = None

    def spend(self, kernel: PlacedKernel, seconds: float) -> None:
        if self.seconds is not None:
            self.seconds[kernel] = self.seconds.get(kernel, 0.0) + seconds


class Segment(Protocol):
    """A piece of a source graph, ready to run.

    A value is a NumPy array or a GPU array. Around the safety net it may also be a list, which is a sequence,
    or None, which is an empty optional.
    """

    @property
    def graph(self) -> Graph: ...

    def run(self, inputs: Sequence[Any], call: Call) -> list[Any]: ...

    def kernels(self) -> Iterator[PlacedKernel]:
        """Those of its latest call."""


class TurnedAwayError(Exception):
    """An engine's segment cannot be compiled whole, because of these nodes.

    With `needs_data`, their only fault is a size that is not known until earlier nodes have run.
    """

    def __init__(self, reasons: Mapping[Node, Sequence[str]], *, needs_data: bool = False) -> None:
        super().__init__()
        self.reasons, self.needs_data = reasons, needs_data
