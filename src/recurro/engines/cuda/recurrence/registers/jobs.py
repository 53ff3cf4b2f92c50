"""Turns a recurrence into the kernels of a register scan, if it can be one."""

from typing import NamedTuple

from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.gpus import costs_of
from recurro.engines.cuda.jobs import Generated, Job
from recurro.engines.cuda.recurrence.registers.emit import generate_scan
from recurro.engines.cuda.recurrence.registers.form import RegisterScan, register_scan
from recurro.engines.cuda.recurrence.registers.linear import Summary, in_chunks, summary_of
from recurro.engines.cuda.recurrence.registers.schedule import Choice, ScanSchedule, ranked_choices
from recurro.ir.dims import MAX_SIZE, bounds
from recurro.lower.kernels import Recurrence
from recurro.lower.scalar import extent
from recurro.runtime.cuda.commands import BySize

#: Chunks of time take three more kernels to compile, so they must promise to be this many times as fast.
_CHUNKS_GAIN = 1.5
#: What those kernels cost however short the sequence is, counted in launches.
_CHUNKS_LAUNCHES = 4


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
    best, steps = choices[0], extent(scan.step)
    jobs: list[Job] = [_kernel(scan, summary, whole.schedule, context)]
    if summary and best.cycles * _CHUNKS_GAIN < whole.cycles:
        even = _CHUNKS_LAUNCHES * costs_of(context.target).launch / (whole.cycles - best.cycles)
        limit, (least, most) = max(int(even), best.schedule.stride), bounds(steps)
        if most > limit and (long := _in_chunks(scan, summary, best, context)):
            jobs = long if least > limit else [BySize(steps, ((limit, jobs), (MAX_SIZE, long)))]
    return ScanJobs(jobs, whole.schedule.batch * (whole.schedule.parts > 1))


def _in_chunks(
    scan: RegisterScan, summary: Summary, choice: Choice, context: CudaContext
) -> list[Job] | None:
    jobs: list[Job] = []
    for part in in_chunks(scan, summary, choice.chunks, choice.schedule.stride):
        own = summary_of(part)
        if (found := _unchunked(ranked_choices(part, own, context.target))) is None:
            return None
        note = f"state in registers, {choice.chunks} chunks of time in blocks of their own"
        jobs.append(generate_scan(part, own, found.schedule, context, note))
    return jobs


def _unchunked(choices: list[Choice]) -> Choice | None:
    return next((x for x in choices if x.chunks == 1), None)


def _kernel(
    scan: RegisterScan, summary: Summary | None, schedule: ScanSchedule, context: CudaContext
) -> Generated:
    tile = (
        " x ".join(str(x.held * x.lanes) for _, x in reversed(schedule.spreads) if x.held * x.lanes > 1)
        or "1"
    )
    note = f"state in registers, {schedule.team} threads for each tile of {tile}"
    if schedule.parts > 1:
        note += f", {schedule.parts} chunks of {schedule.batch} steps at a time"
    return generate_scan(scan, summary, schedule, context, note)
