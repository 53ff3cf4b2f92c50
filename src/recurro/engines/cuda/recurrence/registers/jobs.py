"""Turns a recurrence into the kernels of a register scan, if it can be one."""

from dataclasses import replace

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


def scan_jobs(kernel: Recurrence, context: CudaContext) -> list[Job] | None:
    """The jobs of a recurrence that has no products, or None if threads cannot hold its state."""
    if (scan := register_scan(kernel)) is None:
        return None
    summary = summary_of(scan)
    choices = ranked_choices(scan, summary, context.target)
    if (whole := _unchunked(choices)) is None:
        return None
    best, steps = choices[0], extent(scan.step)
    short: list[Job] = [_kernel(scan, summary, whole.schedule, context)]
    if summary is None or best.cycles * _CHUNKS_GAIN > whole.cycles:
        return short
    multiple = best.schedule.parts * best.schedule.batch
    limit = max(
        int(_CHUNKS_LAUNCHES * costs_of(context.target).launch / (whole.cycles - best.cycles)), multiple
    )
    if bounds(steps)[1] <= limit:
        return short
    long: list[Job] = []
    for part in in_chunks(scan, summary, best.chunks, multiple):
        own = summary_of(part)
        if (choice := _unchunked(ranked_choices(part, own, context.target))) is None:
            return short
        long.append(
            replace(
                _kernel(part, own, choice.schedule, context),
                note=f"{best.chunks} chunks of time in blocks of their own",
            )
        )
    return long if bounds(steps)[0] > limit else [BySize(steps, ((limit, short), (MAX_SIZE, long)))]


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
