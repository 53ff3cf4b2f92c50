"""Writes a function for each kernel of a program, and works out the memory and threads that they need."""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeAlias

from recurro.engines.cpu.contraction.emit import emit_contraction
from recurro.engines.cpu.contraction.prefetching import PrefetchingContraction
from recurro.engines.cpu.contraction.rewrite.split_k import PartialProduct, emit_partial_product
from recurro.engines.cpu.contraction.weights.panels import Repacking
from recurro.engines.cpu.contraction.weights.repacking import emit_repacking
from recurro.engines.cpu.kernel.frame import Argument, Fault, Frame, KernelCall
from recurro.engines.cpu.kernel.maps import emit_map, emit_update
from recurro.engines.cpu.llvm.matrix_registers import MatrixRegisters
from recurro.engines.cpu.llvm.system import flush_denormals, set_float_mode
from recurro.engines.cpu.llvm.types import INDEX, POINTER
from recurro.engines.cpu.llvm.writer import Index, LlvmValue, Module, Writer
from recurro.engines.cpu.machine.target import Target
from recurro.engines.cpu.program.chunks import Sharing, choose_sharing
from recurro.engines.cpu.program.denormals import with_denormals
from recurro.engines.cpu.program.in_place import may_update_state
from recurro.engines.cpu.program.twins import WrittenKernel
from recurro.engines.cpu.recurrence.emit import emit_recurrence, emit_wavefront
from recurro.engines.cpu.recurrence.wavefronts import Wavefront, wavefronts
from recurro.engines.engine import KernelReport
from recurro.engines.reporting import report_of
from recurro.ir.dims import Symbol
from recurro.ir.dtype import Array
from recurro.ir.signature import Signature
from recurro.lower.arena import plan_steps
from recurro.lower.forms import form_of
from recurro.lower.invariance import loop_to_precede
from recurro.lower.kernels import (
    Branch,
    Contraction,
    Kernel,
    Loop,
    Map,
    Program,
    Recurrence,
    Step,
    all_steps,
    stored,
)
from recurro.lower.rewrite.setup import Setup
from recurro.lower.scalar import Buffer
from recurro.runtime.weights import WeightStore

#: Writes a kernel into a frame, and says in words how it was scheduled.
Emitter: TypeAlias = Callable[[Frame, Any], str]
EMITTERS: Mapping[type[Kernel], Emitter] = {
    Map: emit_map,
    Contraction: emit_contraction,
    PrefetchingContraction: emit_contraction,
    Recurrence: emit_recurrence,
    PartialProduct: emit_partial_product,
    Repacking: emit_repacking,
}


class SharedLoop(NamedTuple):
    """A shared loop is one whose threads take whole chunks.

    Each thread has a copy of the arena's `bins` that hold the loop's `own` buffers.
    """

    sharing: Sharing
    own: Collection[Buffer]
    bins: Sequence[int]


class WrittenKernels:
    """A program's kernels as functions of a module, with the tables that the code which calls them needs.

    `on_written` is given the module after each step.
    """

    def __init__(
        self,
        program: Program,
        signature: Signature,
        target: Target,
        weights: WeightStore,
        max_threads: int,
        on_written: Callable[[Module], None] = lambda _: None,
    ) -> None:
        program, self._with_denormals = with_denormals(program, signature)
        self.setup = Setup(program, signature)
        program = self.setup.program
        self.steps = list(all_steps(program.steps))
        #: Those of a loop come before its first pass, and fill the buffers `_packed_ahead`.
        self.calls: dict[Step, list[KernelCall]] = {}
        self._packed_ahead: set[Buffer] = set()
        self._module, self._weights, self._max_threads = Module(target), weights, max_threads
        self._numbers = itertools.count()
        self._written: dict[Hashable, WrittenKernel] = {}
        fronts = wavefronts(program.steps, target, max_threads)
        fronts = (x for x in fronts if not any(layer in self._with_denormals for layer in x.layers))
        self._wavefronts: dict[Step, Wavefront] = {layer: x for x in fronts for layer in x.layers}
        reports = []
        for number, step in enumerate(self.steps):
            reports.append(self._report(number, step))
            on_written(self._module)
        self.reports = tuple(reports)
        self._written.clear()

        used = dict.fromkeys(x for step in program.steps for x in self.arguments(step))
        self.setup.close(used)
        self.program, self.signature = self.setup.program, self.setup.signature
        self.constants: dict[Buffer, Array] = {
            x: weights.keep(x.data) for x in used if isinstance(x, Buffer) and x.data is not None
        }
        self.faults = [x for x in used if isinstance(x, Fault)]
        self.arena = plan_steps(
            program.steps,
            lambda step: (x for x in self.arguments(step) if isinstance(x, Buffer)),
            self._packed_ahead,
        ).staggered(x for step in self.steps if step.kind == "items" for x in stored(step))
        self.shared_loops = dict(self._shared_loops(program.steps))
        self.threaded = bool(self.shared_loops) or any(
            call.threads != 1 for calls in self.calls.values() for call in calls
        )

    def sizes(self, dims: LlvmValue) -> Callable[[Symbol], Index]:
        """A function that loads a symbol's value from `dims`, the last parameter of `run`."""
        return lambda symbol: dims.code.field(dims, 8 * self.signature.symbols.index(symbol))

    def _report(self, number: int, step: Step) -> KernelReport:
        if isinstance(step, Loop | Branch):
            note = step.reason if isinstance(step, Loop) else ""
        elif (wavefront := self._wavefronts.get(step)) is None:
            has_denormals = step in self._with_denormals
            emit = emit_update if may_update_state(step) else None
            self.calls[step], note = self._write_kernel(step, emit, has_denormals=has_denormals)
            note += "; keeps denormals" * has_denormals
        elif step is wavefront.layers[-1]:
            self.calls[step], note = self._write_kernel(
                step, lambda frame, _: emit_wavefront(frame, wavefront)
            )
        else:
            self.calls[step], note = [], "it runs with the layer above it, which is given its time"
        return report_of(step, f"{step.kind}{number}", note)

    def _write_kernel(
        self, kernel: Kernel, emit: Emitter | None = None, *, has_denormals: bool = False
    ) -> tuple[list[KernelCall], str]:
        frame = Frame(
            self._module, self._weights, self._max_threads, self.setup.holds, has_denormals=has_denormals
        )
        is_result = isinstance(kernel, Map) and any(x.buffer.role == "output" for x in kernel.stores)
        frame.code.may_flush = not (has_denormals or is_result)
        form, origins = form_of(kernel)
        key = (form, emit, has_denormals, *map(self.setup.holds, origins))
        name = f"{kernel.kind}{next(self._numbers)}"
        placed = (key, *origins.values())
        if (written := self._written.get(placed) or self._written.get(key)) and written.serves(origins):
            written.repeat(frame, origins)
        else:
            note = (emit or EMITTERS[type(kernel)])(frame, kernel)
            name = self._module.define(name, frame.code)
            if has_denormals:
                name = _define_around(self._module, name, "denormals", _keeping_denormals)
            if frame.uses_matrix_unit:
                name = _define_around(self._module, name, "matrix_unit", _using_matrix_unit)
            frame.call.function = name
            written = WrittenKernel(origins, frame.call, frame.packings, frame.anchored, note)
            self._written[key] = self._written[placed] = written
        before: list[KernelCall] = []
        for packing in [packing for packing in frame.preparations if not self.setup.takes(packing)]:
            calls, _ = self._write_kernel(packing, has_denormals=has_denormals)
            if loop := loop_to_precede(packing, kernel, self.steps):
                self.calls.setdefault(loop, []).extend(calls)
                self._packed_ahead.update(stored(packing))
            else:
                before += calls
        return [*before, frame.call], written.note

    def arguments(self, step: Step) -> Iterator[Argument]:
        """The arguments of the kernels of a step, and of the steps inside it."""
        return (argument for inner in all_steps([step]) for argument in self._own_arguments(inner))

    def _own_arguments(self, step: Step) -> Iterator[Argument]:
        yield from (argument for call in self.calls.get(step, ()) for argument in call.arguments)
        if isinstance(step, Loop | Branch) and step.condition is not None:
            yield step.condition

    def _shared_loops(self, steps: Sequence[Step]) -> Iterator[tuple[Loop, SharedLoop]]:
        for loop in (x for x in self.steps if isinstance(x, Loop) and (x in steps or x.kind == "items")):
            if sharing := choose_sharing(loop, self.calls, self._module.target, self._max_threads):
                others = set(self.steps).difference(all_steps([loop]))
                outside = {x for step in others for x in self._own_arguments(step)}
                own = self.arena.bin_of.keys() & set(self.arguments(loop)) - outside
                yield loop, SharedLoop(sharing, own, sorted({self.arena.bin_of[x] for x in own}))


def _define_around(
    module: Module, task: str, what: str, around: Callable[[Writer], AbstractContextManager[None]]
) -> str:
    """Defines a function that calls a kernel's in a special mode, and gives its name."""
    code = Writer(module)
    arguments = [code.parameter(type) for type in (POINTER, INDEX, INDEX)]
    with around(code):
        code.call_void(code.address_of(task), *arguments)
    return module.define(f"{task}_with_{what}", code)


@contextmanager
def _keeping_denormals(code: Writer) -> Iterator[None]:
    set_float_mode(code, code.target.isa.keeping_denormals)
    yield
    flush_denormals(code)


@contextmanager
def _using_matrix_unit(code: Writer) -> Iterator[None]:
    MatrixRegisters(code).open()
    yield
    MatrixRegisters(code).release()
