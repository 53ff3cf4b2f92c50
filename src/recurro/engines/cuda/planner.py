"""Turns a program into a plan: a job or several for each kernel, and a place for each buffer."""

from collections.abc import Iterable, Sequence

from recurro.engines.cuda.context import Context
from recurro.engines.cuda.contraction import contraction_jobs
from recurro.engines.cuda.jobs import Alternatives, Generated, Job, LibraryProduct, Strided
from recurro.engines.cuda.maps import generate_map
from recurro.engines.cuda.recurrence import recurrence_jobs
from recurro.engines.engine import KernelReport
from recurro.ir.dtype import DType
from recurro.lower.arena import plan_arena
from recurro.lower.kernels import Branch, Contraction, Kernel, Loop, Map, Program, Step
from recurro.lower.scalar import Buffer
from recurro.runtime.cuda.plan import (
    WORKSPACE_BYTES,
    BySize,
    Command,
    Either,
    Launch,
    Matrix,
    Multiply,
    Plan,
    Repeat,
)


def make_plan(program: Program, context: Context) -> tuple[Plan, tuple[KernelReport, ...]]:
    """It needs no GPU, only the description of one."""
    planner = _Planner(context)
    commands: list[Command] = []
    uses: list[list[Buffer]] = []
    for step in program.steps:
        planner.used = []
        commands += planner.commands([step])
        uses.append(planner.used)

    arena = plan_arena(uses)
    constants = {buffer: buffer.data for buffer in planner.places if buffer.data is not None}
    ports = len(program.inputs) + len(program.outputs)
    homes = {buffer: ports + n for n, buffer in enumerate(constants)}
    homes |= {buffer: ports + len(constants) + n for buffer, n in arena.bin_of.items()}
    plan = Plan(
        sources=planner.sources,
        homes=tuple(homes.get(buffer, buffer.position) for buffer in planner.places),
        constants=tuple(constants.values()),
        bins=arena.bins,
        commands=tuple(commands),
        checks=tuple(context.checks),
        kernels=len(planner.reports),
    )
    return plan, tuple(planner.reports)


class _Planner:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._workspace = Buffer(DType.U8, WORKSPACE_BYTES)
        self.sources: dict[str, str] = {}
        self.places: dict[Buffer, int] = {}
        self.used: list[Buffer] = []
        self.reports: list[KernelReport] = []

    def commands(self, steps: Sequence[Step]) -> tuple[Command, ...]:
        commands: list[Command] = []
        for step in steps:
            if isinstance(step, Loop):
                self._report(step, step.reason)
                condition = None if step.condition is None else self._place(step.condition)
                commands.append(Repeat(step.counter, condition, self.commands(step.steps)))
            elif isinstance(step, Branch):
                self._report(step, "chosen by the host")
                sides = self.commands(step.then), self.commands(step.otherwise)
                commands.append(Either(self._place(step.condition), *sides))
            else:
                jobs = self._jobs(step)
                commands += (self._command(job, len(self.reports)) for job in jobs)
                self._report(step, _note(jobs))
        return tuple(commands)

    def _report(self, step: Step, note: str) -> None:
        self.reports.append(KernelReport(f"{step.kind}_{len(self.reports)}", step.kind, step.sources, note))

    def _jobs(self, kernel: Kernel) -> list[Job]:
        if isinstance(kernel, Map):
            return [generate_map(kernel, self._context)]
        if isinstance(kernel, Contraction):
            return contraction_jobs(kernel, self._context)
        return recurrence_jobs(kernel, self._context)

    def _command(self, job: Job, kernel: int) -> Command:
        if isinstance(job, Generated):
            self.sources[job.name] = job.source
            return Launch(
                kernel, job.name, job.geometry, job.blocks, tuple(map(self._place, job.buffers)), job.sizes
            )
        if isinstance(job, Alternatives):
            choices = ((limit, tuple(self._command(j, kernel) for j in jobs)) for limit, jobs in job.choices)
            return BySize(job.size, tuple(choices))
        operand, weights, result = map(self._matrix, (job.operand, job.weights, job.result))
        sizes = (job.batch, job.rows, job.columns, job.depth)
        return Multiply(kernel, *sizes, operand, weights, result, self._place(self._workspace), job.tf32)

    def _matrix(self, strided: Strided) -> Matrix:
        place, dtype = self._place(strided.buffer), strided.buffer.dtype
        return Matrix(place, dtype, strided.offset, strided.row_stride, strided.batch_stride)

    def _place(self, buffer: Buffer) -> int:
        self.used.append(buffer)
        return self.places.setdefault(buffer, len(self.places))


def _note(jobs: Iterable[Job]) -> str:
    def note(job: Job) -> str:
        if isinstance(job, Alternatives):
            return ", or ".join(_note(choice) for _, choice in job.choices)
        return "cuBLASLt" if isinstance(job, LibraryProduct) else job.note

    return "; ".join(filter(None, dict.fromkeys(map(note, jobs))))
