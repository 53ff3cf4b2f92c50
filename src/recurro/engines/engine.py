"""The interface between the compiler and an engine, which turns a graph of primitives into runnable code."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from recurro.ir.dims import Symbol
from recurro.ir.signature import Signature
from recurro.runtime.executable import Executable, Image

if TYPE_CHECKING:
    from recurro.lower.kernels import Program, Rewrites
    from recurro.lower.translate.block import LoweringOptions

#: The kinds of kernel that only a recurrence has. The last two are the reference engine's.
RECURRENT_KINDS = ("recurrence", "loop", "scan", "while")


@dataclass(frozen=True)
class KernelReport:
    """What an engine tells of one kernel, or of a loop or a branch around kernels."""

    name: str
    kind: str
    #: The numbers of the source nodes whose work it does.
    sources: frozenset[int]
    #: How it was scheduled, in words.
    note: str = ""
    #: The sizes that it runs over, in words.
    shape: str = ""
    #: If it is a recurrence that does not run as one kernel, why not, and the source nodes at fault.
    obstacle: str = ""
    culprits: frozenset[int] = frozenset()
    #: If it works for a recurrence, the steps in each of that one's chunks, or else why it has none.
    chunk: int = 0
    unchunked: str = ""


class Work(NamedTuple):
    """What a kernel must do in one call. A recurrence reads `bytes_per_step` in each of its `steps`."""

    flops: int
    bytes_read: int
    bytes_per_step: int
    steps: int


class Compiled(NamedTuple):
    """What an engine makes of one graph: the code to run, and what is known about it."""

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


class NativeEngine(Protocol):
    """An engine that generates code. One instance serves all the variants of a model."""

    @property
    def name(self) -> str: ...

    @property
    def lowering(self) -> "LoweringOptions": ...

    @property
    def rewrites(self) -> "Rewrites": ...

    def compile(self, program: "Program", signature: Signature) -> Compiled:
        """Generates and loads the code of a program that was lowered and rewritten as the engine asks."""
