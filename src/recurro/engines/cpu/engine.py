"""Compiles a graph of primitives into one native call."""

import functools
from collections.abc import Callable, Sequence

from recurro.engines.cpu.contraction.matrix.products import LEAST_ROWS
from recurro.engines.cpu.contraction.prefetching import with_prefetching
from recurro.engines.cpu.contraction.rewrite.crowding import without_crowded_stores
from recurro.engines.cpu.contraction.rewrite.panel_order import in_panel_order
from recurro.engines.cpu.contraction.rewrite.split_k import split_deep_products
from recurro.engines.cpu.contraction.rewrite.unstacking import unstacked
from recurro.engines.cpu.contraction.rewrite.updating import with_updates_in_place
from recurro.engines.cpu.contraction.rewrite.wide_weights import with_wide_weights
from recurro.engines.cpu.llvm.assembler import Assembler, assemble
from recurro.engines.cpu.machine.target import Target, host_target
from recurro.engines.cpu.program.entry import write_entry
from recurro.engines.cpu.program.program import ProgramEmitter
from recurro.engines.cpu.program.state_steps import in_blocks_of_states
from recurro.engines.cpu.program.team import write_team
from recurro.engines.cpu.program.work import work_of
from recurro.engines.cpu.recurrence.conversions import with_conversions_in_steps
from recurro.engines.cpu.recurrence.interleave import interleaved
from recurro.engines.engine import Compiled, KernelReport
from recurro.ir.dtype import DType
from recurro.ir.signature import Signature
from recurro.lower.kernels import LARGE_WEIGHT_BYTES, Program, Rewrites, Step, constants_of
from recurro.lower.translate.block import LoweringOptions, RowSizes
from recurro.runtime.native import NativeImage, NativeLoader, NativeProgram
from recurro.runtime.weights import array_digest

#: Up to this size, a program's weights are packed as suits its own tiles. Larger ones are packed in strips.
MAX_UNSHARED_BYTES = LARGE_WEIGHT_BYTES
#: How many times as fast as float32 a matrix unit multiplies bfloat16, with the copying that it needs.
_MATRIX_SPEEDUP = 6


class CpuEngine:
    """Compiles for `target`, by default this machine, and for up to `threads`, by default as many as it may.

    A `loader` brings its own threads, and the weights and arenas of the variants that it has loaded.
    Only code that is `profiled` can time its kernels and count their work.
    """

    name = "cpu"

    def __init__(
        self,
        threads: int | None = None,
        target: Target | None = None,
        loader: NativeLoader | None = None,
        *,
        precision: str | None = None,
        profiled: bool = False,
    ) -> None:
        self._loader = loader or NativeLoader(threads)
        self._target, self._profiled = (target or host_target()).for_precision(precision), profiled
        self.lowering = lowering_for(self._target, self._loader.threads)
        self.rewrites = rewrites_for(self._target, self._loader.threads)

    def compile(self, program: Program, signature: Signature) -> Compiled:
        emitter, text, image = self._generate(program, signature)

        def timed() -> NativeProgram:
            return image.program._replace(objects=(assemble(emitter.whole(timed=True).text(), self._target),))

        executable = self._loader.load(
            emitter.signature, image, len(emitter.steps), timed if self._profiled else None
        )
        work = functools.partial(work_of, emitter.program.steps if self._profiled else ())
        setup = emitter.setup.own and self.compile(*emitter.setup.own)
        return Compiled(executable, emitter.reports, text, lambda: image, work, setup)

    def cross_compile(
        self, program: Program, signature: Signature
    ) -> tuple[tuple[KernelReport, ...], NativeImage]:
        """As `compile`, but it loads nothing, so the target may be any machine."""
        emitter, _, image = self._generate(program, signature)
        return emitter.reports, image

    def _generate(self, program: Program, signature: Signature) -> tuple[ProgramEmitter, str, NativeImage]:
        target, store, threads = self._target, self._loader.weights, self._loader.threads
        _name_large_weights(program)
        with Assembler() as assembler:
            emitter = ProgramEmitter(program, signature, target, store, threads, assembler.keep_up_with)
            assembler.take_from(module := emitter.whole())
            weights, faults = tuple(emitter.constants.values()), tuple(x.what for x in emitter.faults)
            digests = set(map(array_digest, weights))
            layouts = {name: digest for name, digest in sorted(store.layouts.items()) if digest in digests}
            entry = _assembled(write_entry, target)
            team = _assembled(write_team, target) if emitter.threaded else None
            native = NativeProgram(tuple(assembler.results()), weights, faults)
        return (
            emitter,
            module.text(),
            NativeImage(native, entry, team, target.cpu, target.needs, threads, layouts),
        )


def _is_large(steps: Sequence[Step]) -> bool:
    distinct = {data.ctypes.data: data.nbytes for data in constants_of(steps).values()}
    return sum(distinct.values()) > MAX_UNSHARED_BYTES


def _name_large_weights(program: Program) -> None:
    if _is_large(program.steps):
        for buffer, data in program.constants.items():
            buffer.digest = buffer.digest or array_digest(data)


def lowering_for(target: Target, threads: int = 1) -> LoweringOptions:
    has_unit = DType.BF16 in target.matrix_products
    return LoweringOptions(
        target.choices.winograd,
        cached_bytes=target.l2_bytes * threads,
        threads=threads,
        widened_operands=True,
        bfloat16_speedup=_MATRIX_SPEEDUP if has_unit else 1 + target.dots_bfloat16,
        bfloat16_rows=LEAST_ROWS[False, DType.F32] if has_unit else 1,
        weights_in_place=True,
        measures_freely=True,
        integers=target.integers,
        row_sizes=RowSizes(target.l1_bytes // 4, tiles=True, run=4 * target.lanes(DType.F32)),
    )


def rewrites_for(target: Target, threads: int = 1) -> Rewrites:
    return {
        "state-blocks": in_blocks_of_states,
        "unstack": unstacked,
        "convert-in-steps": lambda steps: with_conversions_in_steps(steps, target, threads),
        "interleave": lambda steps: interleaved(steps, target),
        "split-k": lambda steps: split_deep_products(steps, target),
        "panel-order": in_panel_order,
        "uncrowd": without_crowded_stores,
        "wide-weights": lambda steps: with_wide_weights(steps, target, is_large=_is_large(steps)),
        "update-in-place": lambda steps: with_updates_in_place(steps, target),
        "prefetch": lambda steps: with_prefetching(steps, target),
    }


@functools.cache
def _assembled(write: Callable[[Target], str], target: Target) -> bytes:
    return assemble(write(target), target)
