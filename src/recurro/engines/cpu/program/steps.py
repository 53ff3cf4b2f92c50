"""Writes the function that calls a program's kernels in order, with its loops and branches."""

import copy
import ctypes
from collections.abc import Callable, Sequence
from itertools import accumulate

from recurro.engines.cpu.kernel.frame import Argument, Fault, KernelCall
from recurro.engines.cpu.llvm.indexes import index_of
from recurro.engines.cpu.llvm.records import Record
from recurro.engines.cpu.llvm.system import clock
from recurro.engines.cpu.llvm.types import INDEX, POINTER
from recurro.engines.cpu.llvm.writer import Index, LlvmValue, Module, Writer
from recurro.engines.cpu.program.kernels import WrittenKernels
from recurro.ir.dims import Dim, Symbol
from recurro.ir.dtype import DType
from recurro.lower.kernels import Branch, Loop, Step
from recurro.lower.scalar import Buffer, extent
from recurro.runtime.abi import FIRST_STEP, IDLE, LATEST_READING, LINE, Context

#: The parameters of `run`.
_PARAMETERS = 5
#: LLVM's time grows with the square of a function's length, so a longer list is called in parts.
_MOST_STEPS = 64
#: A timed program first reads the clock this many times with nothing between, to learn what that costs.
_IDLE_LAPS = 8
#: A shared loop's job starts with `run`'s parameters. At these bytes it holds the first row that no thread
#: has taken, and the counters of the loops around.
_UNTAKEN, _COUNTERS = LINE, 2 * LINE
#: Stands for the number of a thread that takes chunks.
_THREAD = Symbol("thread", 0)


class _Caller:
    """Writes calls of kernels into a function that has `run`'s parameters, and leaves it at a fault.

    If `timed`, the calling thread reads the clock once after each step, and adds the lap to the table that
    `runtime/abi.py` describes.
    """

    #: Starts the names of its parts.
    _name: str

    def __init__(self, source: WrittenKernels, module: Module, timed: bool) -> None:
        self._source = source
        self._rows = {step: n for n, step in enumerate(source.steps, FIRST_STEP)} if timed else {}
        self._places = {x: n for table in (source.constants, source.faults) for n, x in enumerate(table)}
        self._longest = max((len(x.arguments) for calls in source.calls.values() for x in calls), default=0)
        self._open(module)
        self._counters: dict[Symbol, Index] = {}
        *bins, self._end = offsets(self.code, source.arena.bins, self._sizes)
        self._offsets = {buffer: bins[n] for buffer, n in source.arena.bin_of.items()}

    def _open(self, module: Module) -> None:
        code = self.code = Writer(module)
        self._parameters = [code.parameter(POINTER) for _ in range(_PARAMETERS)]
        context, self._weights, self._arena, self._io, dims = self._parameters
        self._context, self._sizes = Record(Context, context), self._source.sizes(dims)
        self._arguments = code.stack(DType.I64, self._longest, 8)

    def _part(self, steps: Sequence[Step]) -> None:
        """Calls `steps` from a function of their own, which is given the indexes that only this one knows."""
        code, source, part = self.code, self._source, copy.copy(self)
        part._open(code.module)
        passed = list(self._parameters)

        def given(index: Index) -> Index:
            if isinstance(index, int):
                return index
            passed.append(index)
            return part.code.parameter(INDEX)

        used = dict.fromkeys(x for step in steps for x in source.arguments(step) if isinstance(x, Buffer))
        part._offsets = {x: given(self._offsets[x]) for x in used if x in self._offsets}
        part._counters = {symbol: given(index) for symbol, index in self._counters.items()}
        part._steps(steps)
        name = code.module.define(f"{self._name}_from{source.steps.index(steps[0])}", part.code)
        code.call_void(code.address_of(name), *passed)
        self._leave_if_failed()

    def _steps(self, steps: Sequence[Step]) -> None:
        if len(steps) > _MOST_STEPS:
            for first in range(0, len(steps), _MOST_STEPS):
                self._part(steps[first : first + _MOST_STEPS])
            return
        for step in steps:
            self._calls(step)
            if isinstance(step, Loop):
                self._loop(step)
            elif isinstance(step, Branch):
                self._branch(step)
            if self._rows:
                self._lap(self._rows[step])

    def _lap(self, row: int) -> None:
        code, signature = self.code, self._source.signature
        with code.when(code.value(self._counters.get(_THREAD, 0)).equals(0)):
            table = code.field(self._io, 8 * (len(signature.inputs) + len(signature.outputs)), None)
            now, latest = clock(code), code.at(table, 2 * LATEST_READING, DType.I64)
            for column, added in enumerate([now - code.load(latest, DType.I64), code.constant(1)]):
                total = code.at(table, 2 * row + column, DType.I64)
                code.store(code.load(total, DType.I64) + added, total)
            code.store(now, latest)

    def _branch(self, branch: Branch) -> None:
        then, otherwise = (lambda: self._steps(branch.then)), (lambda: self._steps(branch.otherwise))
        self.code.either(self._is_true(branch.condition), then, otherwise)

    def _loop(self, loop: Loop) -> None:
        if loop.kind == "sized":
            return self._sized(loop)
        code, passes = self.code, self._index(extent(loop.counter))

        def goes_on(counter: LlvmValue) -> LlvmValue:
            has_more = counter < passes
            return has_more if loop.condition is None else has_more & self._is_true(loop.condition)

        with code.when(goes_on(code.constant(0))), code.repeat([code.constant(0)]) as each:
            around, counter = self._counters, each.values[0]
            self._counters = around | {loop.counter: counter}
            self._counters |= {symbol: self._index(size) for symbol, size in loop.sizes}
            self._steps(loop.steps)
            self._counters = around
            self._context.call("poll")
            self._leave_if_failed()
            each.values, each.again = [counter + 1], goes_on(counter + 1)
        return None

    def _sized(self, loop: Loop) -> None:
        """Writes a loop of at most one pass, which need not poll."""
        code, around = self.code, self._counters
        with code.when(code.value(self._index(extent(loop.counter))) > 0):
            if loop.measured and loop.condition:
                self._counters = around | {
                    loop.measured: code.load(self._argument(loop.condition), DType.I64)
                }
            self._steps(loop.steps)
            self._counters = around

    def _calls(self, step: Step) -> None:
        code = self.code
        for call in self._source.calls.get(step, ()):
            for n, argument in enumerate(call.arguments):
                shifted = code.at(self._argument(argument), call.shifts.get(argument, 0))
                code.store(shifted, code.at(self._arguments, n, DType.I64))
            self._start(call)
            if call.may_fail:
                self._leave_if_failed()

    def _start(self, call: KernelCall) -> None:
        self.code.call_void(self.code.address_of(call.function), self._arguments, 0, 1)

    def _argument(self, argument: Argument) -> LlvmValue:
        code = self.code
        match argument:
            case Buffer(role="scratch"):
                return code.at(self._arena, self._offsets[argument])
            case Buffer(role="constant"):
                return code.load(code.at(self._weights, 8 * self._places[argument]), None)
            case Buffer(position=position):
                return code.load(code.at(self._io, 8 * position), None)
            case Symbol():
                return code.value(self._index(argument.dim))
            case Fault():
                return code.constant(self._places[argument] + 1)
        return self._context.pointer

    def _index(self, dim: Dim) -> Index:
        return index_of(
            self.code, dim, lambda s: self._counters[s] if s in self._counters else self._sizes(s)
        )

    def _is_true(self, condition: Buffer) -> LlvmValue:
        return self.code.load(self._argument(condition), DType.U8).differs(0)

    def _leave_if_failed(self) -> None:
        with self.code.when(self._context.load("status").differs(0)):
            self.code.leave()


class StepsEmitter(_Caller):
    """Writes the function that `run` calls."""

    _name = "steps"

    def __init__(self, source: WrittenKernels, module: Module, timed: bool) -> None:
        super().__init__(source, module, timed)
        for row in [LATEST_READING, *[IDLE] * _IDLE_LAPS] * timed:
            self._lap(row)
        self._steps(source.program.steps)

    def _loop(self, loop: Loop) -> None:
        if (shared := self._source.shared_loops.get(loop)) is None:
            return super()._loop(loop)
        code, sharing, in_turn = self.code, shared.sharing, super()._loop
        threads, name = code.value(self._index(sharing.threads)), f"chunks{self._source.steps.index(loop)}"
        around = dict(self._counters)
        task = code.module.define(
            name, _write_task(self._source, code.module, loop, [*around], timed=bool(self._rows))
        )

        def together() -> None:
            job = code.stack(DType.U8, _COUNTERS + 8 * len(around), LINE)
            for n, counter in enumerate(around.values()):
                code.store(code.value(counter), code.at(job, _COUNTERS + 8 * n))
            for n, parameter in enumerate(self._parameters):
                code.store(parameter, code.at(job, 8 * n))
            code.store(code.constant(0), code.at(job, _UNTAKEN))
            self._spread(code.address_of(task), job, threads, sharing.cycles, meets=False)
            self._leave_if_failed()

        code.either(threads >= sharing.least_threads, together, lambda: in_turn(loop))
        return None

    def _start(self, call: KernelCall) -> None:
        if call.threads == 1:
            return super()._start(call)
        code, task, threads = self.code, self.code.address_of(call.function), self._index(call.threads)
        code.either(
            code.value(threads) > 1,
            lambda: self._spread(task, self._arguments, threads, call.cycles, call.has_barrier),
            lambda: code.call_void(task, self._arguments, 0, 1),
        )
        return None

    def _spread(
        self, task: LlvmValue, arguments: LlvmValue, threads: Index, cycles: Dim, meets: bool
    ) -> None:
        self._context.call("spread", task, arguments, threads, self._index(cycles), int(meets))


class _ChunksEmitter(_Caller):
    """Writes a thread's part of a shared loop.

    After `run`'s parameters come the thread's number, the job, and the call's own status. `around` has the
    symbols of the job's counters.
    """

    _name = "take"

    def __init__(
        self, source: WrittenKernels, module: Module, loop: Loop, around: Sequence[Symbol], timed: bool
    ) -> None:
        super().__init__(source, module, timed)
        code, chunk, shared = self.code, loop.chunk, source.shared_loops[loop]
        assert chunk is not None
        thread, job, status = (code.parameter(type) for type in (INDEX, POINTER, POINTER))
        self._counters = {symbol: code.field(job, _COUNTERS + 8 * n) for n, symbol in enumerate(around)}
        if timed:
            self._counters[_THREAD] = thread
        *starts, size = offsets(code, [source.arena.bins[n] for n in shared.bins], self._sizes)
        copies = {n: self._end + (thread - 1) * size + x for n, x in zip(shared.bins, starts, strict=True)}
        for buffer, n in source.arena.bin_of.items():
            if buffer in shared.own:
                self._offsets[buffer] = code.select(thread.equals(0), self._offsets[buffer], copies[n])

        total, rows = self._index(chunk.total), self._index(shared.sharing.rows)
        with code.repeat() as each:
            first = code.update_atomic("add", code.at(job, _UNTAKEN), rows)
            each.again = (first < total) & code.load_atomic(status).equals(0)
            with code.when(each.again):
                self._counters |= {chunk.first: first, chunk.rows: code.minimum(rows, total - first)}
                self._steps(loop.steps)
                self._context.call("poll")


def _write_task(
    source: WrittenKernels, module: Module, loop: Loop, around: Sequence[Symbol], timed: bool
) -> Writer:
    """Writes the task that the threads of a shared loop run.

    Only the calling thread may poll, so each other has a context of its own, and hands over its fault.
    """
    code = Writer(module)
    job, thread, _ = (code.parameter(type) for type in (POINTER, INDEX, INDEX))
    pointer, *others = (code.field(job, 8 * n, None) for n in range(_PARAMETERS))
    context = Record(Context, pointer)
    number, status = source.steps.index(loop), context.address("status")
    take = code.address_of(
        module.define(f"take{number}", _ChunksEmitter(source, module, loop, around, timed).code)
    )

    own = unpolled_context(code, "idle")
    chosen = code.select(thread.equals(0), context.pointer, own.pointer)
    code.call_void(take, chosen, *others, thread, job, status)
    fault = own.load("status")
    with code.when(fault.differs(0)), code.when(code.swap_if(status, 0, fault)):
        for name in ("value", "low", "high"):
            code.store(own.load(name), context.address(name))
    return code


def unpolled_context(code: Writer, poll: str) -> Record:
    """A new `Context` for one thread that nothing interrupts. `poll` names a function that does nothing."""
    context = Record(Context, code.stack(DType.U8, ctypes.sizeof(Context), 16))
    context.store(status=0, poll=code.address_of(code.module.define(poll, idle_poll(code.module))))
    return context


def idle_poll(module: Module) -> Writer:
    """A `poll` that never cancels."""
    code = Writer(module)
    code.parameter(POINTER)
    return code


def offsets(code: Writer, bins: Sequence[Dim], sizes: Callable[[Symbol], Index]) -> list[Index]:
    """Where each bin starts, and then where the last one ends."""
    return list(accumulate((index_of(code, size, sizes) for size in bins), initial=0))
