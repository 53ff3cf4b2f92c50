"""Writes a whole program: a function for each kernel, and the `run` that calls them in order."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from recurro.engines.cpu.contractions import emit_contraction
from recurro.engines.cpu.frame import Argument, Fault, Frame
from recurro.engines.cpu.indexes import index_of
from recurro.engines.cpu.maps import emit_map
from recurro.engines.cpu.matching import write_match
from recurro.engines.cpu.recurrences import emit_recurrence, emit_wavefront
from recurro.engines.cpu.schedule_wavefronts import Wavefront, wavefronts
from recurro.engines.cpu.target import Target
from recurro.engines.cpu.weights import Weights
from recurro.engines.cpu.writer import INDEX, POINTER, WORD, Index, Module, Value, Writer
from recurro.engines.engine import KernelReport
from recurro.ir.dims import Dim, Symbol
from recurro.ir.dtype import Array, DType
from recurro.ir.signature import Signature
from recurro.lower.arena import plan_steps
from recurro.lower.kernels import Branch, Contraction, Kernel, Loop, Map, Program, Recurrence, Step, all_steps
from recurro.lower.scalar import Buffer, extent
from recurro.lower.setup import Setup
from recurro.runtime.abi import Context

#: Writes a kernel into a frame, and says in words how it was scheduled.
Emitter: TypeAlias = Callable[[Frame, Any], str]
EMITTERS: Mapping[type[Kernel], Emitter] = {
    Map: emit_map,
    Contraction: emit_contraction,
    Recurrence: emit_recurrence,
}


@dataclass(frozen=True)
class _Call:
    """What is left of a `Frame` once its function is written."""

    function: str
    arguments: tuple[Argument, ...]
    threads: Dim
    cycles: Dim
    has_barrier: bool
    may_fail: bool


class ProgramEmitter:
    """Making one writes the kernels. `text` then gives the module, whose tables are here."""

    def __init__(
        self, program: Program, signature: Signature, target: Target, weights: Weights, max_threads: int
    ) -> None:
        self.setup = Setup(program, signature)
        program = self.setup.program
        self.steps = list(all_steps(program.steps))
        self.calls: dict[Step, list[_Call]] = {}
        self._module, self._weights, self._max_threads = Module(target), weights, max_threads
        self._numbers = itertools.count()
        fronts = wavefronts(program.steps, target, max_threads)
        self._wavefronts: dict[Step, Wavefront] = {layer: x for x in fronts for layer in x.layers}
        self.reports = tuple(self._report(n, step) for n, step in enumerate(self.steps))

        used = dict.fromkeys(x for step in program.steps for x in self._arguments(step))
        self.setup.close(used)
        self.program, self.signature = self.setup.program, self.setup.signature
        self.constants: dict[Buffer, Array] = {
            x: weights.keep(x.data) for x in used if isinstance(x, Buffer) and x.data is not None
        }
        self.faults = [x for x in used if isinstance(x, Fault)]
        self.threaded = any(call.threads != 1 for calls in self.calls.values() for call in calls)
        self.arena = plan_steps(
            program.steps, lambda step: (x for x in self._arguments(step) if isinstance(x, Buffer))
        )

    def text(self, timed: bool = False) -> str:
        """If `timed`, `run` adds each step's nanoseconds to an int64 array that follows the outputs."""
        module = self.module(timed, exported=True)
        module.define("arena_bytes", self._write_arena_bytes(module), exported=True)
        module.define("match", write_match(module, self.signature), exported=True)
        return module.text()

    def module(self, timed: bool = False, exported: bool = False) -> Module:
        """A new one, with the kernels and `run`."""
        module = copy.deepcopy(self._module)
        module.define("steps", _StepsEmitter(self, module, timed).code)
        module.define("run", _write_run(module), exported)
        return module

    def sizes(self, dims: Value) -> Callable[[Symbol], Index]:
        return lambda symbol: dims.code.field(dims, 8 * self.signature.symbols.index(symbol))

    def _report(self, number: int, step: Step) -> KernelReport:
        if isinstance(step, Loop | Branch):
            note = step.reason if isinstance(step, Loop) else ""
        elif (wavefront := self._wavefronts.get(step)) is None:
            self.calls[step], note = self._write_kernel(step)
        elif step is wavefront.layers[-1]:
            self.calls[step], note = self._write_kernel(
                step, lambda frame, _: emit_wavefront(frame, wavefront)
            )
        else:
            self.calls[step], note = [], "it runs with the layer above it, which is given its time"
        return KernelReport(f"{step.kind}{number}", step.kind, step.sources, note)

    def _write_kernel(self, kernel: Kernel, emit: Emitter | None = None) -> tuple[list[_Call], str]:
        frame = Frame(self._module, self._weights, self._max_threads)
        note = (emit or EMITTERS[type(kernel)])(frame, kernel)
        name = self._module.define(f"{kernel.kind}{next(self._numbers)}", frame.code)
        own = _Call(
            name,
            tuple(frame.arguments),
            frame.wanted_threads,
            frame.cycles,
            frame.has_barrier,
            frame.may_fail,
        )
        packings = [packing for packing in frame.preparations if not self.setup.takes(packing)]
        return [*(call for packing in packings for call in self._write_kernel(packing)[0]), own], note

    def _arguments(self, step: Step) -> Iterator[Argument]:
        """Of the step and those inside it."""
        for inner in all_steps([step]):
            if not isinstance(inner, Loop | Branch):
                yield from (argument for call in self.calls[inner] for argument in call.arguments)
            elif inner.condition is not None:
                yield inner.condition

    def _write_arena_bytes(self, module: Module) -> Writer:
        code = Writer(module, INDEX)
        code.leave(code.value(_offsets(code, self.arena.bins, self.sizes(code.parameter(POINTER)))[-1]))
        return code


class _StepsEmitter:
    """Writes the function that calls the kernels. It has `run`'s parameters, and leaves at a fault."""

    def __init__(self, source: ProgramEmitter, module: Module, timed: bool) -> None:
        self._source, self.code = source, Writer(module)
        code = self.code
        self._context, self._weights, self._arena, self._io, dims = (
            code.parameter(POINTER) for _ in range(5)
        )
        self._sizes = source.sizes(dims)
        self._counters: dict[Symbol, Index] = {}
        self._bins = _offsets(code, source.arena.bins, self._sizes)
        self._places = {x: n for table in (source.constants, source.faults) for n, x in enumerate(table)}
        longest = max((len(call.arguments) for calls in source.calls.values() for call in calls), default=0)
        self._arguments = code.stack(DType.I64, longest, 8)
        self._numbers = {step: n for n, step in enumerate(source.steps)} if timed else None
        self._steps(source.program.steps)

    def _steps(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                self._loop(step)
            elif isinstance(step, Branch):
                self._branch(step)
            elif self._numbers is None:
                self._calls(step)
            else:
                self._timed(step, self._numbers[step])

    def _branch(self, branch: Branch) -> None:
        then, otherwise = (lambda: self._steps(branch.then)), (lambda: self._steps(branch.otherwise))
        self.code.either(self._is_true(branch.condition), then, otherwise)

    def _loop(self, loop: Loop) -> None:
        code, passes = self.code, self._index(extent(loop.counter))

        def goes_on(counter: Value) -> Value:
            return (
                counter < passes
                if loop.condition is None
                else (counter < passes) & self._is_true(loop.condition)
            )

        with code.when(goes_on(code.constant(0))), code.repeat([code.constant(0)]) as each:
            counter = self._counters[loop.counter] = each.values[0]
            self._counters |= {symbol: self._index(size) for symbol, size in loop.sizes}
            self._steps(loop.steps)
            code.call_void(self._service(Context.poll.offset), self._context)
            self._leave_if_failed()
            each.values, each.again = [counter + 1], goes_on(counter + 1)

    def _calls(self, kernel: Kernel) -> None:
        code = self.code
        for call in self._source.calls[kernel]:
            for n, argument in enumerate(call.arguments):
                code.store(self._argument(argument), code.at(self._arguments, n, DType.I64))
            if call.threads == 1:
                code.call_void(code.address_of(call.function), self._arguments, 0, 1)
            else:
                self._spread(call)
            if call.may_fail:
                self._leave_if_failed()

    def _spread(self, call: _Call) -> None:
        code, task, threads = self.code, self.code.address_of(call.function), self._index(call.threads)
        job = (task, self._arguments, threads, self._index(call.cycles), int(call.has_barrier))
        code.either(
            code.value(threads) > 1,
            lambda: code.call_void(self._service(Context.spread.offset), self._context, *job),
            lambda: code.call_void(task, self._arguments, 0, 1),
        )

    def _timed(self, kernel: Kernel, number: int) -> None:
        code, signature = self.code, self._source.signature
        start = code.now()
        self._calls(kernel)
        totals = code.field(self._io, 8 * (len(signature.inputs) + len(signature.outputs)), None)
        total = code.at(totals, number, DType.I64)
        code.store(code.now() - start + code.load(total, DType.I64), total)

    def _argument(self, argument: Argument) -> Value:
        code = self.code
        match argument:
            case Buffer(role="scratch"):
                return code.at(self._arena, self._bins[self._source.arena.bin_of[argument]])
            case Buffer(role="constant"):
                return code.load(code.at(self._weights, 8 * self._places[argument]), None)
            case Buffer(position=position):
                return code.load(code.at(self._io, 8 * position), None)
            case Symbol():
                return code.value(self._index(argument.dim))
            case Fault():
                return code.constant(self._places[argument] + 1)
        return self._context

    def _index(self, dim: Dim) -> Index:
        return index_of(
            self.code, dim, lambda s: self._counters[s] if s in self._counters else self._sizes(s)
        )

    def _is_true(self, condition: Buffer) -> Value:
        return self.code.load(self._argument(condition), DType.U8).differs(0)

    def _service(self, offset: int) -> Value:
        return self.code.load(self.code.at(self._context, offset), None)

    def _leave_if_failed(self) -> None:
        code = self.code
        with code.when(code.load(code.at(self._context, Context.status.offset), DType.I64).differs(0)):
            code.leave()


def _write_run(module: Module) -> Writer:
    code = Writer(module, WORD)
    context, *others = (code.parameter(POINTER) for _ in range(5))
    mode = code.float_mode()
    code.store(mode, code.at(context, Context.mode.offset))
    code.flush_denormals()
    code.call_void(code.address_of("steps"), context, *others)
    code.set_float_mode(mode)
    code.leave(code.cast(code.load(code.at(context, Context.status.offset), DType.I64), DType.I32))
    return code


def _offsets(code: Writer, bins: Sequence[Dim], sizes: Callable[[Symbol], Index]) -> list[Index]:
    """Where each bin starts, and then where the last one ends."""
    offsets: list[Index] = [0]
    for size in bins:
        offsets.append(offsets[-1] + index_of(code, size, sizes))
    return offsets
