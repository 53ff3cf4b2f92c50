"""Turns each recurrence into one persistent kernel, and the large products that can be done ahead of it."""

from dataclasses import replace

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.contraction.jobs import contraction_jobs
from recurro.engines.cuda.jobs import Chunked, Job, parted
from recurro.engines.cuda.recurrence.emit.emitter import generate_recurrence
from recurro.engines.cuda.recurrence.rewrite.prepare import Prepared, prepared
from recurro.engines.cuda.recurrence.rewrite.windows import new_chunk, window
from recurro.engines.cuda.recurrence.schedule.schedule import GpuSchedule
from recurro.engines.cuda.recurrence.schedule.search import choose_schedule
from recurro.engines.cuda.recurrence.schedule.slots import rooms_of, width_of
from recurro.engines.cuda.recurrence.stepwise import stepwise_jobs
from recurro.engines.cuda.recurrence.waves import Wave
from recurro.ir.dims import MAX_SIZE, Dim, bounds, maximum, minimum, symbols_of
from recurro.lower.kernels import Contraction, Recurrence, sums_of
from recurro.lower.scalar import extent
from recurro.runtime.cuda.commands import BySize

#: When the number of rows is not known, each of these has a schedule, so that no batch compiles again.
#: The last also takes all that are larger.
_TYPICAL_ROWS = (8, 64, 512)
#: A longer sequence than has room in about this much scratch memory goes in chunks.
SCRATCH_BYTES = 1 << 30


def wave_jobs(wave: Wave, context: CudaContext) -> list[Job]:
    """The jobs of a wave's layers: their projections and recurrences, whole or in chunks of steps."""
    whole = [prepared(kernel, context) for kernel in wave.kernels]
    part, total = replace(context, target=wave.target), extent(wave.kernels[0].time)
    room = minimum(total, maximum(SCRATCH_BYTES // sum(map(_step_bytes, whole)), 1))
    if wave.kernels[0].packing or (room == total and wave.length is None and len(whole) == 1):
        return [*_projection_jobs(whole[0], context), *_recurrence_jobs(whole[0], whole[0], part)]

    chunk, jobs, lanes = new_chunk(total, room), [], []
    for n, kernel in enumerate(wave.kernels):
        layer = prepared(window(kernel, chunk), context, chunk)
        for lane in (_projection_jobs(layer, context), _recurrence_jobs(layer, whole[n], part)):
            ahead, each = parted(lane)
            jobs += ahead
            lanes += [(n, each)] * bool(each)
    beside = "its projection" if len(whole) == 1 else f"the rest of {len(whole)} layers"
    note = "" if wave.length is None else f"in chunks of {wave.length} steps, beside {beside}"
    return [*jobs, Chunked(chunk, wave.length or room, tuple(lanes), note)]


def _step_bytes(layer: Prepared) -> Dim:
    """The bytes of scratch memory that the projections take for each step."""
    kernel, size = layer.kernel, 1
    for projection in layer.projections:
        size += sum(s.buffer.dtype.itemsize for s in projection.stores) * width_of(projection.unit)
    return size * extent(kernel.group) * extent(kernel.row)


def _projection_jobs(layer: Prepared, context: CudaContext) -> list[Job]:
    return [job for projection in layer.projections for job in contraction_jobs(projection, context)]


def _recurrence_jobs(layer: Prepared, whole: Prepared, context: CudaContext) -> list[Job]:
    """The jobs of a recurrence, with a schedule for each range of its number of rows.

    `layer` may be a chunk of `whole`, for which the schedules are chosen.
    """
    kernel, rows = layer.kernel, extent(layer.kernel.row)
    parts: list[Recurrence | Contraction] = [kernel, *layer.projections]
    if any(total.dtype.is_integer for part in parts for total in sums_of(part.scalars)):
        # Such sums are exact, so a row has the same bits in every schedule if all round alike between them.
        context = replace(context, namespaces={"sigmoid": "quick"}, fuses=False)
    limits = {choose_schedule(whole.kernel, whole.cores, n, context): n for n in _typical_rows(rows)}
    schedules = sorted(limits, key=limits.__getitem__)
    limits[schedules[-1]] = MAX_SIZE
    choices = tuple((limits[schedule], scheduled_jobs(layer, schedule, context)) for schedule in schedules)
    return choices[0][1] if len(choices) == 1 else [BySize(rows, choices)]


def _typical_rows(rows: Dim) -> list[int]:
    """The numbers of rows to choose schedules for, in order. A likely one replaces the next above it."""
    least, most = bounds(rows)
    counts = set(_TYPICAL_ROWS)
    if all(x.likely for x in symbols_of(rows)):
        likely = typical(rows)
        if likely == most:
            return [most]
        counts ^= {next((n for n in _TYPICAL_ROWS if n >= likely), _TYPICAL_ROWS[-1])}
        counts.add(likely)
    return sorted({min(max(n, least), most) for n in counts})


def scheduled_jobs(layer: Prepared, schedule: GpuSchedule, context: CudaContext) -> list[Job]:
    """The jobs that run the recurrence by that schedule, once its projections are done."""
    if schedule.exchange == "launch":
        return stepwise_jobs(layer.stepwise, schedule.cores, context)
    jobs = generate_recurrence(layer.kernel, schedule, context)
    excess = sum(maximum(size.dim - room, 0) for size, room in rooms_of(layer.kernel).items())
    if excess == 0:
        return jobs
    return [BySize(excess, ((0, jobs), (MAX_SIZE, stepwise_jobs(layer.stepwise, schedule.cores, context))))]
