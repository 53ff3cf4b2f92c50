"""What the compiler asks of an engine."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from recurro.ir.dims import Symbol
from recurro.ir.graph import IRGraph
from recurro.ir.signature import Signature
from recurro.runtime.executable import Executable, Image


@dataclass(frozen=True)
class KernelReport:
    """`sources` numbers the source nodes whose work it does. `note` says in words how it was scheduled."""

    name: str
    kind: str
    sources: frozenset[int]
    note: str = ""


@dataclass(frozen=True)
class Work:
    """What a kernel must do in one call. A recurrence reads `bytes_per_step` in each of its `steps`."""

    flops: int
    bytes_read: int
    bytes_per_step: int
    steps: int


@dataclass(frozen=True)
class Compiled:
    executable: Executable
    kernels: tuple[KernelReport, ...]
    #: The generated source text.
    code: str = ""
    #: Gives what a plan keeps of it, if the engine generates code.
    image: Callable[[], Image] | None = None
    #: Given the symbols' values, each kernel's work where that is known.
    work: Callable[[Mapping[Symbol, int]], Iterable[Work | None]] = lambda _: ()
    #: From the steady inputs, it computes further inputs of the executable, which must be aligned as scratch
    #: is.
    setup: "Compiled | None" = None


class Engine(Protocol):
    """One instance serves all the variants of a model, which share packed weights through it."""

    @property
    def name(self) -> str: ...

    def compile(self, graph: IRGraph, signature: Signature) -> Compiled:
        """`graph` is of primitives, and has an input and an output for each of the signature's ports."""
