"""Turns a program into a launch list: a job or several for each kernel, and a place for each buffer."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from recurro.engines.cuda.block.jobs import block_jobs, in_blocks
from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.contraction.jobs import contraction_jobs
from recurro.engines.cuda.horizontal_fusion import with_shared_launches
from recurro.engines.cuda.jobs import Chunked, Generated, Job
from recurro.engines.cuda.maps.long_folds import map_jobs
from recurro.engines.cuda.recurrence.jobs import register_jobs, wave_jobs
from recurro.engines.cuda.recurrence.registers.jobs import ScanJobs
from recurro.engines.cuda.recurrence.waves import Wave, in_waves
from recurro.engines.engine import KernelReport
from recurro.engines.reporting import report_of
from recurro.ir.dims import Dim, Symbol, maximum, substitute
from recurro.ir.dtype import DType
from recurro.ir.extremes import greatest
from recurro.lower.arena import measured_in, plan_arena
from recurro.lower.invariance import Changes
from recurro.lower.kernels import Branch, Contraction, Loop, Map, Program, Recurrence, Step
from recurro.lower.rewrite.setup import Setup
from recurro.lower.scalar import Buffer
from recurro.runtime.cuda.commands import (
    WORKSPACE_BYTES,
    BySize,
    Command,
    Either,
    Launch,
    LaunchList,
    Matrix,
    Multiply,
    Pipeline,
    Repetition,
)

_STEPWISE = "kernels for each step"
_STEPWISE_REASON = f"the schedule launches {_STEPWISE}, at least for some batch sizes; see the kernel's note"


def list_launches(
    program: Program, context: CudaContext, setup: Setup | None = None
) -> tuple[LaunchList, tuple[KernelReport, ...]]:
    """Generates a program's kernels, and lists its commands and reports. It needs no GPU.

    If the program is that of a `setup`, the packing of steady weights is moved there.
    """
    lister = LaunchLister(context, setup, in_blocks(program.steps))
    commands: list[Command] = []
    uses: list[list[Buffer]] = []
    for step, jobs in lister.with_jobs(program.steps):
        lister.used = []
        commands += lister.commands_of(step, *jobs)
        uses.append(lister.used)
    if setup:
        setup.close(lister.places)
        program = setup.program

    arena, measured = plan_arena(uses), measured_in(program.steps)
    constants = {buffer: buffer.data for buffer in lister.places if buffer.data is not None}
    ports = len(program.inputs) + len(program.outputs)
    homes = {buffer: ports + n for n, buffer in enumerate(constants)}
    homes |= {buffer: ports + len(constants) + n for buffer, n in arena.bin_of.items()}
    launches = LaunchList(
        sources=lister.sources,
        homes=tuple(homes.get(buffer, buffer.position) for buffer in lister.places),
        constants=tuple(constants.values()),
        bins=tuple(greatest(substitute(size, lister.longest), measured) for size in arena.bins),
        commands=tuple(commands),
        checks=tuple(context.checks),
        kernels=len(lister.reports),
    )
    return launches, tuple(lister.reports)


class LaunchLister:
    """Turns steps into commands, and numbers the buffers and the kernels that it meets."""

    def __init__(
        self, context: CudaContext, setup: Setup | None, blocks: Mapping[Loop, set[Buffer]] | None = None
    ) -> None:
        self._context, self._setup, self._blocks = context, setup, blocks or {}
        self._workspace = Buffer(DType.U8, WORKSPACE_BYTES)
        self._scans: dict[Step, ScanJobs] = {}
        self.sources: dict[str, str] = {}
        self.places: dict[Buffer, int] = {}
        #: The most steps or rows that each kind of chunk can have.
        self.longest: dict[Symbol, Dim] = {}
        #: The loops around the present step, each with what it changes and the jobs that go before it.
        self._loops: list[tuple[Changes, list[Job]]] = []
        self.used: list[Buffer] = []
        self.reports: list[KernelReport] = []

    def commands(self, steps: Sequence[Step]) -> tuple[Command, ...]:
        return tuple(c for step, jobs in self.with_jobs(steps) for c in self.commands_of(step, *jobs))

    def with_jobs(self, steps: Sequence[Step]) -> Iterator[tuple[Step | Wave, tuple[list[Job], list[Job]]]]:
        """Each step or wave, with its own jobs, and those that it launches once maps share launches."""
        for step in steps:
            if isinstance(step, Recurrence) and (scan := register_jobs(step, self._context)):
                self._scans[step] = scan
        waves = in_waves(steps, self._context, self._scans)
        for is_hosts, run in itertools.groupby(waves, self._is_hosts):
            found = list(run)
            own = [[] if is_hosts else self._jobs(x) for x in found]
            left = [self._left_in_loop([job for job in jobs if not self._is_set_up(job)]) for jobs in own]
            yield from zip(found, zip(own, with_shared_launches(left), strict=True), strict=True)

    def commands_of(self, step: Step | Wave, jobs: list[Job], launched: list[Job]) -> list[Command]:
        if isinstance(step, Loop) and step not in self._blocks:
            self._report(step, step.reason)
            condition = None if step.condition is None else self._place(step.condition)
            first = self.longest | {step.counter: 0}
            # A loop may make no pass, but buffers outside it share bins that its symbols size.
            self.longest |= {x: maximum(substitute(size, first), x.low) for x, size in step.sizes}
            self._loops.append((Changes.inside(step), ahead := list[Job]()))
            number, body = len(self.reports) - 1, self.commands(step.steps)
            self._loops.pop()
            packing = self.commands_for(with_shared_launches([ahead])[0], number)
            return [*packing, Repetition(step.counter, condition, body, step.sizes, step.measured)]
        if isinstance(step, Branch):
            self._report(step, "chosen by the host")
            sides = self.commands(step.then), self.commands(step.otherwise)
            return [Either(self._place(step.condition), *sides)]
        commands = list(self.commands_for(launched, len(self.reports)))
        for n, kernel in enumerate(step.kernels if isinstance(step, Wave) else [step]):
            self._report(kernel, _note(jobs, n))
        return commands

    def _is_hosts(self, step: Step | Wave) -> bool:
        """Whether the host steers it."""
        return isinstance(step, Loop | Branch) and step not in self._blocks

    def _left_in_loop(self, jobs: list[Job]) -> list[Job]:
        """Weights that the loop around them does not change are packed ahead of it."""
        if not self._loops:
            return jobs
        (changes, ahead), left = self._loops[-1], list[Job]()
        for job in jobs:
            if isinstance(job, Generated) and job.packing and all(map(changes.spare, job.packing)):
                ahead.append(job)
            else:
                left.append(job)
                changes.buffers.update(job.stored if isinstance(job, Generated) else ())
        return left

    def _report(self, step: Step, note: str) -> None:
        obstacle = _STEPWISE_REASON if _STEPWISE in note else ""
        report = report_of(step, f"{step.kind}_{len(self.reports)}", note, obstacle)
        self.reports.append(replace(report, chunk=self._scans[step].chunk) if step in self._scans else report)

    def _jobs(self, kernel: Step | Wave) -> list[Job]:
        if isinstance(kernel, Recurrence):
            return self._scans[kernel].jobs
        if isinstance(kernel, Loop):
            return block_jobs(kernel, self._blocks[kernel], self._context)
        if isinstance(kernel, Map):
            return map_jobs(kernel, self._context)
        if isinstance(kernel, Contraction):
            is_quick = self._loops and not self._context.exact_loop_sigmoids
            context = replace(self._context, namespaces={"sigmoid": "quick"}) if is_quick else self._context
            return contraction_jobs(kernel, context)
        assert isinstance(kernel, Wave)
        return wave_jobs(kernel, self._context)

    def commands_for(self, jobs: Iterable[Job], kernel: int) -> tuple[Command, ...]:
        return tuple(self._command(job, kernel) for job in jobs if not self._is_set_up(job))

    def _is_set_up(self, job: Job) -> bool:
        packing = job.packing if isinstance(job, Generated) else ()
        return bool(self._setup and packing and all(map(self._setup.takes, packing)))

    def _command(self, job: Job, kernel: int) -> Command:
        match job:
            case Generated():
                self.sources[job.name] = job.source
                buffers = (job.buffers, job.stored, job.aligned)
                places, written, aligned = (tuple(map(self._place, x)) for x in buffers)
                return Launch(kernel, job.name, job.geometry, job.blocks, places, written, aligned, job.sizes)
            case BySize(size, choices):
                return BySize(size, tuple((n, self.commands_for(jobs, kernel)) for n, jobs in choices))
            case Repetition(counter, _, jobs):
                return Repetition(counter, None, self.commands_for(jobs, kernel))
            case Chunked(chunk, length, lanes):
                self.longest[chunk.steps] = substitute(chunk.steps.high, self.longest)
                return Pipeline(chunk, length, tuple(self._lane(jobs, kernel + n) for n, jobs in lanes))
        operand, weights, result = map(self._matrix, (job.operand, job.weights, job.result))
        sizes = (job.batch, job.rows, job.columns, job.depth)
        return Multiply(*sizes, operand, weights, result, job.tf32, kernel, self._place(self._workspace))

    def _lane(self, jobs: Iterable[Job], kernel: int) -> tuple[Command, ...]:
        """Lanes run at the same time, so each has a workspace of its own."""
        self._workspace = Buffer(DType.U8, WORKSPACE_BYTES)
        return self.commands_for(jobs, kernel)

    def _matrix(self, x: Matrix[Buffer]) -> Matrix[int]:
        return Matrix(self._place(x.place), x.dtype, x.offset, x.pitch, x.batch_stride, x.transposed)

    def _place(self, buffer: Buffer) -> int:
        self.used.append(buffer)
        return self.places.setdefault(buffer, len(self.places))


def _note(jobs: Iterable[Job], kernel: int) -> str:
    def note(job: Job) -> str:
        match job:
            case BySize(_, [(0, usual), _]):  # The other is only for sizes far larger than those at hand.
                return _note(usual, kernel)
            case BySize(_, choices):
                return ", or ".join(
                    filter(None, dict.fromkeys(_note(choice, kernel) for _, choice in choices))
                )
            case Repetition(_, _, inner):
                return f"{_STEPWISE} ({_note(inner, kernel) or 'maps'})"
            case Chunked(_, _, lanes, text):
                own = _note((inner for n, lane in lanes if n == kernel for inner in lane), kernel)
                return f"{own}; {text}" if text else own
        return "cuBLASLt" if isinstance(job, Multiply) else job.note

    return "; ".join(filter(None, dict.fromkeys(map(note, jobs))))
