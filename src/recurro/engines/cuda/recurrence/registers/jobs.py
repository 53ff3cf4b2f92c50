"""Turns a recurrence into the kernels of a register scan, if it can be one."""

from typing import NamedTuple

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.gpus import costs_of
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.recurrence.registers.emit import generate_scan
from recurro.engines.cuda.recurrence.registers.form import RegisterScan, register_scan
from recurro.engines.cuda.recurrence.registers.linear import ChunkSummary, in_chunks, summary_of
from recurro.engines.cuda.recurrence.registers.schedule import (
    CHUNKS_LAUNCHES,
    Choice,
    ScanSchedule,
    ranked_choices,
)
from recurro.ir.dims import MAX_SIZE, bounds, maximum, minimum
from recurro.lower.kernels import Recurrence
from recurro.lower.offsets import points
from recurro.lower.scalar import extent
from recurro.runtime.cuda.commands import BySize

#: Chunks of time take three more kernels to compile, so they must promise to be this many times as fast.
_CHUNKS_GAIN = 1.15
#: A call with over this many times the rows that chunks were chosen for fills the GPU without them.
_MOST_GROWTH = 4
#: The summary of a chunk of fewer steps would cost nearly as much as they do.
_SHORTEST = 32


class ScanJobs(NamedTuple):
    """The jobs of a register scan, and the steps in a warp's chunk of time, or 0 if warps take no chunks."""

    jobs: list[Job]
    chunk: int


def scan_jobs(kernel: Recurrence, context: CudaContext) -> ScanJobs | None:
    """The jobs of a recurrence that has no products, or None if threads cannot hold its state."""
    if (scan := register_scan(kernel)) is None:
        return None
    summary = summary_of(scan)
    choices = ranked_choices(scan, summary, context.target)
    if (whole := _unchunked(choices)) is None:
        return None
    jobs: list[Job] = [generate_scan(scan, summary, whole.schedule, context, _note(whole.schedule))]
    if summary and choices[0].cycles * _CHUNKS_GAIN < whole.cycles:
        jobs = _with_chunks(jobs, scan, summary, choices[0], whole.cycles, context)
    return ScanJobs(jobs, whole.schedule.batch * (whole.schedule.parts > 1))


def _with_chunks(
    whole: list[Job],
    scan: RegisterScan,
    summary: ChunkSummary,
    choice: Choice,
    cycles: float,
    context: CudaContext,
) -> list[Job]:
    """Adds kernels for calls that are long and narrow enough to gain on the `whole` scan's `cycles`."""
    even = CHUNKS_LAUNCHES * costs_of(context.target).launch / (cycles - choice.cycles)
    limit, width = max(int(even), _SHORTEST), points(scan.axes)
    widest = _MOST_GROWTH * typical(width)
    steps = extent(scan.step) * minimum(1, maximum(widest + 1 - width, 0))
    if bounds(steps)[1] <= limit:
        return whole
    chunked: list[Job] = []
    for part in in_chunks(scan, summary, choice.chunks, _SHORTEST, widest):
        own = summary_of(part)
        if (found := _unchunked(ranked_choices(part, own, context.target))) is None:
            return whole
        note = f"state in registers, up to {choice.chunks} chunks of time in blocks of their own"
        chunked.append(generate_scan(part, own, found.schedule, context, note))
    return chunked if bounds(steps)[0] > limit else [BySize(steps, ((limit, whole), (MAX_SIZE, chunked)))]


def _unchunked(choices: list[Choice]) -> Choice | None:
    return next((x for x in choices if x.chunks == 1), None)


def _note(schedule: ScanSchedule) -> str:
    sizes = [str(x.held * x.lanes) for _, x in reversed(schedule.spreads) if x.held * x.lanes > 1]
    chunks = f", {schedule.parts} chunks of {schedule.batch} steps at a time" * (schedule.parts > 1)
    return f"state in registers, {schedule.team} threads for each tile of {' x '.join(sizes) or 1}{chunks}"
