"""The pieces of work that a kernel of the program turns into, before its buffers are given places."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from recurro.ir.dims import Dim, Symbol
from recurro.lower.scalar import Buffer
from recurro.runtime.cuda.plan import Geometry


@dataclass(frozen=True)
class Generated:
    """A kernel's source text. `buffers` and `sizes` are its arguments. `note` is for `explain`."""

    name: str
    source: str
    geometry: Geometry
    blocks: Dim
    buffers: tuple[Buffer, ...]
    sizes: tuple[Symbol, ...]
    note: str


@dataclass(frozen=True)
class Strided:
    """A stack of row-major matrices in a buffer."""

    buffer: Buffer
    offset: Dim
    row_stride: Dim
    batch_stride: Dim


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


Job: TypeAlias = Generated | LibraryProduct | Alternatives
