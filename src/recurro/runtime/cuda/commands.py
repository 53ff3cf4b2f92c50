"""What the CUDA engine hands to the runtime: source text, memory, and the commands of one call.

Commands name a buffer by a number, its place. While the engine generates them, the generic ones hold its
own buffers and jobs instead.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from recurro.ir.dims import Dim, Symbol
from recurro.ir.dtype import Array, DType

Place = TypeVar("Place")
Work = TypeVar("Work")


@dataclass(frozen=True)
class GpuTarget:
    """The facts about a GPU that schedules depend on, as its driver gives them."""

    capability: int
    processors: int
    #: The most shared memory that one block can have.
    shared_bytes: int
    #: For each size of cluster, how many are resident at once when a block fills its processor.
    clusters: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Geometry:
    """The shape of a kernel's blocks, and how they are started.

    The blocks of a `cooperative` grid wait for each other, so the driver starts them all or none.
    `urgent` blocks are started before those of other kernels that are ready. `early` ones may start
    while the kernel before them still runs, and then wait for it by themselves.
    """

    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    cooperative: bool = False
    urgent: bool = False
    early: bool = False


@dataclass(frozen=True)
class Launch:
    """A command that starts a generated kernel.

    The function's arguments are the fault record, the addresses of `places`, then the values of `sizes`.
    `kernel` numbers the reported kernel whose work this is. It writes only to the `stored` places.
    Unless all the `aligned` ones start at multiples of 16 bytes, it needs its `misaligned_source`.
    """

    kernel: int
    function: str
    geometry: Geometry
    blocks: Dim
    places: tuple[int, ...]
    stored: tuple[int, ...]
    aligned: tuple[int, ...]
    sizes: tuple[Symbol, ...]


@dataclass(frozen=True)
class Matrix(Generic[Place]):
    """A stack of matrices, in elements. `pitch` parts their rows, or if `transposed` their columns."""

    place: Place
    dtype: DType
    offset: Dim
    pitch: Dim
    batch_stride: Dim
    transposed: bool = False


@dataclass(frozen=True)
class Multiply(Generic[Place]):
    """result[rows, columns] = operand[rows, depth] @ weights[columns, depth].T, for each of `batch`."""

    batch: Dim
    rows: Dim
    columns: Dim
    depth: Dim
    operand: Matrix[Place]
    weights: Matrix[Place]
    result: Matrix[Place]
    tf32: bool
    #: Both are set when the places are numbered: the reported kernel, and the place of cuBLASLt's scratch.
    kernel: int = -1
    workspace: int = -1


@dataclass(frozen=True)
class Repetition(Generic[Work]):
    """Runs its commands for each value of `counter`, while the bool at the place `condition` is true.

    Each pass first sets the `sizes`. With a `measured` symbol, that place holds its value, as an int64.
    """

    counter: Symbol
    condition: int | None
    commands: Sequence[Work]
    sizes: tuple[tuple[Symbol, Dim], ...] = ()
    measured: Symbol | None = None


@dataclass(frozen=True)
class Either:
    """Runs one of two lists of commands, chosen by the bool at the place `condition`."""

    condition: int
    then: tuple[Command, ...]
    otherwise: tuple[Command, ...]


@dataclass(frozen=True)
class BySize(Generic[Work]):
    """Runs the commands of the first choice whose limit `size` does not exceed."""

    size: Dim
    choices: tuple[tuple[int, Sequence[Work]], ...]


@dataclass(frozen=True)
class StepChunk:
    """The symbols that describe one chunk of a sequence's steps.

    The chunk of that `number` is `steps` steps, from the one called `first`.
    There is room for the results of `steps.high` steps, in which this chunk's begin at step `place`.
    """

    number: Symbol
    first: Symbol
    steps: Symbol
    place: Symbol

    @property
    def total(self) -> Dim:
        return self.first.high + 1


@dataclass(frozen=True)
class Pipeline:
    """Takes each chunk of a sequence through the lanes in turn.

    In a graph, chunks have `length` steps and each lane works on another. Outside one the host could not
    launch them quickly enough, so they are as long as there is room for.
    """

    chunk: StepChunk
    length: Dim
    lanes: tuple[tuple[Command, ...], ...]


Command: TypeAlias = Launch | Multiply[int] | Repetition["Command"] | Either | BySize["Command"] | Pipeline

#: The size of the place that a `Multiply` may use as it likes.
WORKSPACE_BYTES = 4 << 20


@dataclass(frozen=True)
class LaunchList:
    """A compiled program for the GPU: its source text, its memory and the commands of one call.

    `sources` are compiled apart, one for each function. `checks` names what each numbered check is of.
    `homes` says where each place is, counting the inputs, the outputs, the constants, then the arena's bins.
    """

    sources: dict[str, str]
    homes: tuple[int, ...]
    constants: tuple[Array, ...]
    bins: tuple[Dim, ...]
    commands: tuple[Command, ...]
    checks: tuple[str, ...]
    kernels: int


@dataclass(frozen=True)
class CudaImage:
    """A launch list, with the machine code of each of its functions."""

    launches: LaunchList
    cubins: dict[str, bytes]
    target: str
    needs: frozenset[str]
    threads: int = 0


def misaligned_source(source: str) -> str:
    return f"#define CALLERS_ALIGNED false\n{source}"


def places_of(command: Command) -> tuple[set[int], set[int]]:
    """The places that it or a command inside it may use, and those among them that it may write."""
    used: set[int] = set()
    written: set[int] = set()
    for inner in all_commands([command]):
        if isinstance(inner, Launch):
            used.update(inner.places)
            written.update(inner.stored)
        elif isinstance(inner, Multiply):
            used.update((inner.operand.place, inner.weights.place))
            written.update((inner.result.place, inner.workspace))
    return used | written, written


def all_commands(commands: Iterable[Command]) -> Iterator[Command]:
    """Each command, followed by those inside it."""
    for command in commands:
        yield command
        match command:
            case Repetition():
                yield from all_commands(command.commands)
            case Either():
                yield from all_commands((*command.then, *command.otherwise))
            case Pipeline():
                yield from all_commands(inner for lane in command.lanes for inner in lane)
            case BySize():
                yield from all_commands(inner for _, choice in command.choices for inner in choice)
