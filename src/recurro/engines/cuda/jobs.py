"""The pieces of work that a kernel of the program turns into, before its buffers are given places."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from recurro.ir.dims import Dim, Symbol
from recurro.lower.kernels import Map
from recurro.lower.scalar import Buffer
from recurro.runtime.cuda.commands import Geometry, StepChunk


@dataclass(frozen=True)
class Generated:
    """A kernel's source text. `buffers` and `sizes` are its arguments. `note` is for `explain`.

    If it packs weights, which need be done only once however often they are used, `packing` is its map.
    """

    name: str
    source: str
    geometry: Geometry
    blocks: Dim
    buffers: tuple[Buffer, ...]
    stored: tuple[Buffer, ...]
    aligned: tuple[Buffer, ...]
    sizes: tuple[Symbol, ...]
    note: str
    packing: Map | None = None


@dataclass(frozen=True)
class Strided:
    """A stack of matrices in a buffer. `pitch` parts their rows, or if `transposed` their columns."""

    buffer: Buffer
    offset: Dim
    pitch: Dim
    batch_stride: Dim
    transposed: bool = False


@dataclass(frozen=True)
class LibraryProduct:
    """result[rows, columns] = operand[rows, depth] @ weights[columns, depth].T, for each of `batch`."""

    batch: Dim
    rows: Dim
    columns: Dim
    depth: Dim
    operand: Strided
    weights: Strided
    result: Strided
    tf32: bool


@dataclass(frozen=True)
class Alternatives:
    """The same work, scheduled for several ranges of `size`. Each choice comes with its largest."""

    size: Dim
    choices: tuple[tuple[int, list[Job]], ...]


@dataclass(frozen=True)
class Repeated:
    """Jobs for each value of `counter`."""

    counter: Symbol
    jobs: list[Job]


@dataclass(frozen=True)
class Chunked:
    """Lanes of jobs that become a `Pipeline`. Each has the number of its kernel within the wave."""

    chunk: StepChunk
    length: Dim
    lanes: tuple[tuple[int, list[Job]], ...]
    note: str


Job: TypeAlias = Generated | LibraryProduct | Alternatives | Repeated | Chunked


def parted(jobs: Iterable[Job]) -> tuple[list[Job], list[Job]]:
    """Those that can be done ahead of a loop, and the rest."""
    ahead: list[Job] = []
    rest: list[Job] = []
    for job in jobs:
        if isinstance(job, Alternatives):
            choices = [(limit, parted(choice)) for limit, choice in job.choices]
            for side, into in enumerate((ahead, rest)):
                if any(parts[side] for _, parts in choices):
                    into.append(Alternatives(job.size, tuple((n, parts[side]) for n, parts in choices)))
        else:
            (ahead if isinstance(job, Generated) and job.packing else rest).append(job)
    return ahead, rest
