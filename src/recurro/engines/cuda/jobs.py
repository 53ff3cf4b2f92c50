"""The pieces of work that a kernel of the program turns into, before its buffers are given places."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from recurro.ir.dims import Dim, Symbol
from recurro.lower.kernels import Map
from recurro.lower.scalar import Buffer
from recurro.runtime.cuda.commands import BySize, Geometry, Multiply, Repetition, StepChunk


@dataclass(frozen=True)
class Generated:
    """A kernel's source text. `buffers` and `sizes` are its arguments. `note` is for `explain`.

    If it packs weights, which need be done only once however often they are used, `packing` has its maps.
    If it is a small, plain map, `write` writes it into another kernel, given the text of its block's number.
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
    packing: tuple[Map, ...] = ()
    write: Callable[[Any, str], None] | None = None


@dataclass(frozen=True)
class Chunked:
    """Lanes of jobs that become a `Pipeline`. Each has the number of its kernel within the wave."""

    chunk: StepChunk
    length: Dim
    lanes: tuple[tuple[int, list[Job]], ...]
    note: str


Job: TypeAlias = Generated | Multiply[Buffer] | BySize["Job"] | Repetition["Job"] | Chunked


def parted(jobs: Iterable[Job]) -> tuple[list[Job], list[Job]]:
    """Splits jobs into the packing of weights, which can be done ahead of a loop, and the rest."""
    ahead: list[Job] = []
    rest: list[Job] = []
    for job in jobs:
        if isinstance(job, BySize):
            choices = [(limit, parted(choice)) for limit, choice in job.choices]
            for side, into in enumerate((ahead, rest)):
                if any(parts[side] for _, parts in choices):
                    into.append(BySize(job.size, tuple((n, parts[side]) for n, parts in choices)))
        else:
            (ahead if isinstance(job, Generated) and job.packing else rest).append(job)
    return ahead, rest
