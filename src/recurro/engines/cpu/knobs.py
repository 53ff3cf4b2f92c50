"""The named schedules, and the knobs on them, that the CPU engine offers to users and to tuning."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from recurro.engines.cpu.contraction.matrix.schedule import best_tiling
from recurro.engines.cpu.contraction.schedule import choose_tiling
from recurro.engines.cpu.engine import CpuEngine, lowering_for, rewrites_for
from recurro.engines.cpu.machine.choices import Choices
from recurro.engines.cpu.machine.target import Target, host_target
from recurro.engines.cpu.recurrence.schedule import schedule_recurrence
from recurro.engines.cpu.recurrence.stages import matrix_tiling_of, phases_of
from recurro.engines.schedule import AUTO, Knob, Schedule
from recurro.ir.graph import IRGraph
from recurro.ir.signature import Signature
from recurro.lower.kernels import Contraction, Program, Recurrence, all_steps
from recurro.lower.program import lower
from recurro.runtime.abi import MAX_THREADS
from recurro.runtime.os import available_threads

#: Those that change how the work is shared come before those that overrule the model of the registers.
_SCHEDULES: Mapping[str, tuple[Choices, str]] = {
    AUTO: (Choices(), "the cost models choose for each kernel"),
    "shared-rows": (Choices(split="rows"), "threads take whole rows of a recurrence, and never meet"),
    "shared-units": (Choices(split="units"), "threads share a recurrence's units, and meet at each step"),
    "chunked": (Choices(overlap=False), "a recurrence's product with its input is not hidden in the steps"),
    "direct-convolution": (Choices(winograd=False), "3 x 3 convolutions do without Winograd's transform"),
    "vector-tiles": (Choices(matrix_unit=False), "products do without the matrix unit"),
    "tall-tiles": (Choices(tile_vectors=1), "register tiles are one vector wide"),
    "wide-tiles": (Choices(tile_rows=2), "register tiles are at most two rows high"),
}


class CpuScheduler:
    """Lists the schedules that would give a graph different code, and makes an engine for a chosen one."""

    def __init__(self) -> None:
        self._threads = min(available_threads(), MAX_THREADS)

    def offered(self, graph: IRGraph, signature: Signature) -> Iterator[Schedule]:
        @functools.cache
        def program_for(winograd: bool) -> Program:
            target = replace(host_target(), choices=Choices(winograd=winograd))
            program = lower(graph, signature, lowering_for(target))
            for rewrite in rewrites_for(target).values():
                program = replace(program, steps=tuple(rewrite(program.steps)))
            return program

        seen = set()
        for name, (choices, description) in _SCHEDULES.items():
            program = program_for(choices.winograd)
            decisions = tuple(self._decisions(program, replace(host_target(), choices=choices)))
            if decisions not in seen:
                seen.add(decisions)
                yield Schedule.of("cpu", name, description, tuple(self._knobs(program, choices)))

    def engine(self, schedule: str, knobs: Mapping[str, int]) -> CpuEngine:
        bounds = {name: knobs[name] for name in ("tile_rows", "tile_vectors", "block_rows") if name in knobs}
        choices = Choices(**{**vars(_SCHEDULES[schedule][0]), **bounds})
        return CpuEngine(knobs.get("threads", self._threads), replace(host_target(), choices=choices))

    def _decisions(self, program: Program, target: Target) -> Iterator[object]:
        for step in all_steps(program.steps):
            if isinstance(step, Contraction):
                yield best_tiling(step, target)
            elif isinstance(step, Recurrence):
                yield (schedule := schedule_recurrence(step, target, self._threads))
                phases = phases_of(step, schedule, target)
                parts = (x for x in (*phases.ahead, *phases.step) if isinstance(x, Contraction))
                if schedule.overlap is None:
                    for part in parts:
                        on_unit = matrix_tiling_of(part, step, schedule, target)
                        yield on_unit or choose_tiling(part, target, schedule.likely_rows)

    def _knobs(self, program: Program, choices: Choices) -> Iterator[Knob]:
        kinds = {step.kind for step in all_steps(program.steps)}
        yield Knob("threads", self._threads, tuple(range(1, self._threads + 1)), "the most threads to use")
        if kinds & {Contraction.kind, Recurrence.kind}:
            yield Knob("tile_rows", choices.tile_rows, tuple(range(9)), "the most rows in a tile; 0 is any")
            yield Knob(
                "tile_vectors",
                choices.tile_vectors,
                tuple(range(5)),
                "the most vectors across a tile; 0 is any",
            )
        if Recurrence.kind in kinds:
            yield Knob("block_rows", 0, (0, 4, 8, 16, 32, 64), "the most rows that step together; 0 is any")
