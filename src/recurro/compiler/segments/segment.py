"""The interface of a segment: a piece of a model that runs in one place, on an engine or on the host."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from recurro.engines.engine import KernelReport, Work
from recurro.ir.graph import IRGraph
from recurro.ir.source import TensorInfo


class PlacedKernel(NamedTuple):
    engine: str
    report: KernelReport


class Spent(NamedTuple):
    seconds: float
    work: Work | None


class ModelCall(NamedTuple):
    """One call of a model. If it is profiled, `spent` gathers what each kernel took."""

    stream: int | None = None
    spent: dict[PlacedKernel, Spent] | None = None

    def spend(self, kernel: PlacedKernel, seconds: float, work: Work | None = None) -> None:
        """Adds to a kernel's time. The work of one that the host runs again and again is left unknown."""
        if self.spent is not None:
            before = self.spent.get(kernel)
            self.spent[kernel] = Spent(before.seconds + seconds, None) if before else Spent(seconds, work)


class Segment(Protocol):
    """A piece of a source graph, ready to run.

    A value is a NumPy array or a GPU array. Outside the engines it may also be a list, which is a sequence,
    or None, which is an empty optional.
    """

    @property
    def graph(self) -> IRGraph: ...

    def run(self, inputs: Sequence[Any], call: ModelCall) -> list[Any]: ...

    def kernels(self) -> Iterator[PlacedKernel]:
        """The kernels of its latest call."""


class HostSegment:
    """The base of the segments in which Python runs a single node. Reports show one as a single kernel."""

    def __init__(self, graph: IRGraph, engine: str, kind: str, note: str) -> None:
        self.graph = graph
        (self._node,) = graph.nodes
        name = f"host_{self._node.op}" if kind == "host" else kind
        self._kernel = PlacedKernel(engine, KernelReport(name, kind, self._node.sources, note))

    def kernels(self) -> Iterator[PlacedKernel]:
        yield self._kernel


class Outline(NamedTuple):
    """What is known of a segment before its graph is read. `declared` has the model's own inputs."""

    input_names: Sequence[str]
    output_names: Sequence[str]
    declared: Mapping[int, TensorInfo]


def distinct_names(names: Sequence[str]) -> list[str]:
    """The names as they are if all differ, and else each with its position added."""
    if len(set(names) - {""}) == len(names):
        return list(names)
    return [f"{name}#{n}" for n, name in enumerate(names)]
