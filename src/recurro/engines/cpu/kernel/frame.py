"""The frame of a kernel: its function while it is being written, with its arguments, memory and threads."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from recurro.engines.cpu.llvm.indexes import index_of, lesser, quotient
from recurro.engines.cpu.llvm.matrix_registers import MatrixRegisters
from recurro.engines.cpu.llvm.records import Record
from recurro.engines.cpu.llvm.types import INDEX, POINTER
from recurro.engines.cpu.llvm.writer import Index, LlvmValue, Module, Writer
from recurro.ir.dims import Dim, Symbol, bounds, ceil_divide, minimum
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map
from recurro.lower.precompute import packing_name, precompute
from recurro.lower.scalar import Buffer
from recurro.runtime.abi import CANCELLED, LINE, Context
from recurro.runtime.weights import WeightStore


@dataclass(frozen=True)
class Fault:
    """A fault is an argument that stands for the status with which a check of `what` fails."""

    what: str


Argument: TypeAlias = Buffer | Symbol | Fault | Literal["context"]


@dataclass
class KernelCall:
    """A kernel call is what a caller must know of a kernel. The kernel's frame fills it in."""

    function: str = ""
    #: Each with its place in the table that the function is given.
    arguments: dict[Argument, int] = field(default_factory=dict)
    #: The bytes to add to the addresses of some, if the function was written for another slice of them.
    shifts: Mapping[Argument, int] = field(default_factory=dict)
    #: The threads that the kernel is worth, and an estimate of the time that one would take.
    threads: Dim = 1
    cycles: Dim = 0
    has_barrier: bool = False
    may_fail: bool = False


class Frame:
    """A frame is the function of one kernel while an emitter writes it.

    The emitter writes into `code`, and asks the frame for all that comes from outside the kernel. The
    function's text names no buffer and no size, so kernels that differ only in those share their code.
    It is written only once for each form of kernel, so an emitter must not look at a constant's elements.
    """

    def __init__(
        self,
        module: Module,
        weights: WeightStore,
        max_threads: int,
        is_steady: Callable[[Buffer], bool],
        *,
        has_denormals: bool = False,
    ) -> None:
        self.code = Writer(module)
        self.target = module.target.keeping_denormals() if has_denormals else module.target
        #: The engine's limit.
        self.max_threads = max_threads
        #: Whether what is packed from a buffer lasts from call to call.
        self.is_steady = is_steady
        #: This thread's number in its thread group, and the group's size: 0 and 1 unless `spread` finds the
        #: kernel worth more. All its threads are one group, unless `form_thread_groups` says otherwise.
        self.thread: Index = 0
        self.threads: Index = 1

        self.call = KernelCall()
        #: What `packed` was given, and what it gave.
        self.packings: list[tuple[Map, Buffer]] = []
        #: The buffers that the function may load after it has stored to them.
        self.changing: set[Buffer] = set()
        #: The buffers of which it could not take another slice, since it relies on where they start or end.
        self.anchored: set[Buffer] = set()

        #: Whether the function must be called with the matrix unit's registers open.
        self.uses_matrix_unit = False

        self._weights = weights
        self._group: Index = 0
        self._groups: Index = 1
        self._most_groups = 1
        self._pointers: dict[Buffer, LlvmValue] = {}
        self._sizes: dict[Symbol, Index] = {}
        self._table, *self._place = (self.code.parameter(type) for type in (POINTER, INDEX, INDEX))

    @property
    def preparations(self) -> list[Map]:
        """The maps that must run before the kernel in every call."""
        return [packing for packing, buffer in self.packings if buffer.data is None]

    def pointer(self, buffer: Buffer) -> LlvmValue:
        """The address of a buffer's first element. Constants and scratch start at a multiple of 64 bytes."""
        return self._pointers[buffer] if buffer in self._pointers else self._argument(buffer, None)

    def size(self, symbol: Symbol) -> Index:
        """The value of one of the signature's symbols, or of the counter of a loop around the kernel."""
        return self._sizes[symbol] if symbol in self._sizes else self._argument(symbol, DType.I64)

    def index(self, dim: Dim) -> Index:
        """The value of an expression in the symbols that `size` knows."""
        return index_of(self.code, dim, self.size)

    def binds(self, symbol: Symbol) -> bool:
        return symbol in self._sizes

    def bind(self, name: Buffer | Symbol, value: Index) -> None:
        """Sets a buffer's pointer or a symbol's value, for the kernels written inside this one."""
        if isinstance(name, Symbol):
            self._sizes[name] = value
        else:
            self._pointers[name] = self.code.value(value)

    def packed(self, packing: Map) -> Buffer:
        """A buffer that holds what `packing` stores to its one scratch buffer.

        That is worked out now if it is constant. If not, `packing` runs in every call, before this kernel or
        a loop around it, and elements that it does not store hold anything.
        """
        buffer = packing.stores[0].buffer
        contents = self._weights.packed(packing_name(packing), functools.partial(precompute, packing))
        if contents is not None:
            buffer = Buffer(buffer.dtype, buffer.size, "constant", data=contents)
        self.packings.append((packing, buffer))
        return buffer

    def scratch(self, dtype: DType, size: Dim) -> LlvmValue:
        """Memory that the kernel's threads share. It starts with anything in it."""
        return self.pointer(Buffer(dtype, size))

    def private(self, dtype: DType, size: Dim) -> LlvmValue:
        """Memory that only this thread group uses. It starts at a multiple of 64 bytes."""
        if self._most_groups == 1:
            return self.scratch(dtype, size)
        stride = ceil_divide(size * dtype.itemsize, LINE) * LINE
        shares = self.scratch(DType.U8, stride * self._most_groups)
        return self.code.at(shares, self._group * self.index(stride))

    def own(self, size: int) -> LlvmValue:
        """Memory that only this thread uses. `size` is a multiple of 64 bytes. Call `spread` first."""
        most = bounds(self.call.threads)[1]
        shares = self.scratch(DType.U8, size * most)
        return shares if most == 1 else self.code.at(shares, self._place[0] * size)

    def spread(self, parts: Dim, cycles: Dim) -> None:
        """Says that the kernel is worth at most `parts` threads, and takes one thread about `cycles`.

        It gets fewer if it is short, or if workers are asleep or busy, so it must be right for any `threads`.
        """
        self.call.cycles = cycles
        wanted = minimum(minimum(parts, self.max_threads), cycles // self.target.costs.cycles_per_thread)
        if bounds(wanted)[1] > 1:
            self.call.threads = wanted
            self.thread, self.threads = self._place

    def form_thread_groups(self, count: Index, most_groups: int, most_members: int) -> tuple[Index, Index]:
        """Divides the threads into groups, and gives this group's part of range(count).

        Call `spread` first.
        """
        if isinstance(self.threads, LlvmValue) and most_groups > 1:
            code, (thread, threads), self._most_groups = self.code, self._place, most_groups
            self._groups = lesser(code, lesser(code, count, most_groups), threads)
            if most_members == 1:
                self._group, self.thread, self.threads = thread, 0, 1
            else:
                self.threads = lesser(code, quotient(code, threads, self._groups), most_members)
                self._group = quotient(code, thread, self.threads)
                self.thread = thread - self._group * self.threads
            with code.when(code.value(self._group) >= self._groups):
                code.leave()
        return self._part(count, self._group, self._groups)

    def share(self, count: Index, overlaps: LlvmValue | bool = False) -> tuple[Index, Index]:
        """This thread's part of range(count) within its group, as a start and a stop. It may be empty.

        If the last pass `overlaps` the one before it, one thread takes both.
        """
        code, ends = self.code, self._part(count, self.thread, self.threads)
        if overlaps is False or isinstance(self.threads, int):
            return ends
        last = code.value(count - 1)
        joined = last > 0 if overlaps is True else overlaps & (last > 0)
        start, stop = (code.select(joined & last.equals(end), count, end) for end in ends)
        return start, stop

    def barrier(self) -> None:
        """Waits for all the threads of the group, whose stores can then be seen."""
        if isinstance(self.threads, LlvmValue):
            with self.code.when(self.threads > 1):
                self.meet(self._place[0] - self.thread, self.thread, self.threads)

    def part_ways(self) -> tuple[Index, Index]:
        """Stops sharing work, and returns what `thread` and `threads` were.

        From here on, each thread does the whole of what it is given.
        """
        place, self.thread, self.threads = (self.thread, self.threads), 0, 1
        return place

    def meet(self, first: Index, member: Index, members: Index) -> None:
        """Waits at a barrier for `members` of the kernel's threads, from number `first` on."""
        self.call.has_barrier = True
        self._context().call("barrier", first, member, members)

    def poll(self) -> None:
        """Leaves the kernel if the user has interrupted the call.

        It takes a few nanoseconds. A long kernel should have every thread do it every few milliseconds.
        """
        code, self.call.may_fail = self.code, True
        with code.when(code.flag(True) if self.call.threads == 1 else self._place[0].equals(0)):
            self._context().call("poll")
            if self.uses_matrix_unit:  # A signal's handler may have used the registers, and released them.
                MatrixRegisters(code).open()
        with code.when(code.load_atomic(self._context().address("status")).equals(CANCELLED)):
            code.leave()

    def fail(self, what: str, value: Index, low: Index, high: Index) -> None:
        """Records the call's first fault. The kernel goes on, and the call ends after it."""
        code, context, self.call.may_fail = self.code, self._context(), True
        status = self._argument(Fault(what), DType.I64)
        with code.when(code.swap_if(context.address("status"), 0, status)):
            context.store(value=value, low=low, high=high)

    def _part(self, count: Index, which: Index, parts: Index) -> tuple[Index, Index]:
        if isinstance(parts, int):
            return 0, count
        start, stop = (quotient(self.code, count * n, parts) for n in (which, which + 1))
        return start, stop

    def _context(self) -> Record:
        return Record(Context, self._argument("context", None))

    def _argument(self, argument: Argument, dtype: DType | None) -> LlvmValue:
        places = self.call.arguments
        return self.code.field(self._table, 8 * places.setdefault(argument, len(places)), dtype)
