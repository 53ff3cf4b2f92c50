"""Turns each recurrence into one persistent kernel, and the large products that can be done ahead of it."""

from collections.abc import Sequence
from dataclasses import replace

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.contraction.jobs import contraction_jobs
from recurro.engines.cuda.jobs import Chunked, Job, parted
from recurro.engines.cuda.maps.long_folds import map_jobs
from recurro.engines.cuda.recurrence.choice import choose_schedule
from recurro.engines.cuda.recurrence.emit.emitter import generate_recurrence
from recurro.engines.cuda.recurrence.registers.jobs import ScanJobs, scan_jobs
from recurro.engines.cuda.recurrence.rewrite.prepare import PersistentForm, Prepared, prepared, projected
from recurro.engines.cuda.recurrence.rewrite.windows import new_chunk, window
from recurro.engines.cuda.recurrence.schedule.schedule import GpuSchedule
from recurro.engines.cuda.recurrence.schedule.slots import rooms_of, width_of
from recurro.engines.cuda.recurrence.stepwise import stepwise_jobs
from recurro.engines.cuda.recurrence.waves import Wave
from recurro.ir.dims import MAX_SIZE, Dim, bounds, maximum, minimum, symbols_of
from recurro.lower.kernels import Contraction, Map, Recurrence, sums_of
from recurro.lower.recurrences.projections import needs_state
from recurro.lower.scalar import extent
from recurro.runtime.cuda.commands import BySize, GpuTarget

#: When the number of rows is not known, each of these has a schedule, so that no batch compiles again.
#: The last also takes all that are larger.
_TYPICAL_ROWS = (8, 64, 512)
#: A longer sequence than has room in about this much scratch memory goes in chunks.
SCRATCH_BYTES = 1 << 30

#: The schedules of a recurrence, each with the most rows that it takes, in order.
_Schedules = dict[GpuSchedule, int]


def register_jobs(kernel: Recurrence, context: CudaContext) -> ScanJobs | None:
    """The jobs of a recurrence as a register scan, after its projections, or None if it cannot be one."""
    if context.choices or any(needs_state(x) for stage in kernel.stages for x in stage.products):
        return None
    form, total = projected(kernel, context), extent(kernel.time)
    room = total if kernel.packing else _room(total, _step_bytes(*form))
    if chunk := None if room == total else new_chunk(total, room):
        form = projected(window(kernel, chunk), context, chunk)
    own = _rounding_alike(form, context)
    namespaces = {"exp": "op" if own.exact_exponentials else "quick", **own.recurrence_namespaces(None)}
    if (scan := scan_jobs(form.kernel, replace(own, namespaces=namespaces))) is None:
        return None
    packing, ahead = parted(_jobs_ahead(form, context))
    each = [*ahead, *scan.jobs]
    return scan._replace(jobs=[*packing, *([Chunked(chunk, room, ((0, each),), "")] if chunk else each)])


def wave_jobs(wave: Wave, context: CudaContext) -> list[Job]:
    """The jobs of a wave's layers: their projections and recurrences, whole or in chunks of steps."""
    whole = wave.layers
    schedules = [_schedules(layer, wave.target, context) for layer in whole]
    total = extent(wave.kernels[0].time)
    forms = (
        layer.form(x) for layer, own in zip(whole, schedules, strict=True) for x in {x.feeds for x in own}
    )
    room = _room(total, sum(_step_bytes(*form) for form in forms))
    if wave.kernels[0].packing or (room == total and wave.length is None and len(whole) == 1):
        return [job for lane in _lanes(whole[0], schedules[0], wave.target, context) for job in lane]

    chunk, jobs, lanes = new_chunk(total, room), [], []
    for n, kernel in enumerate(wave.kernels):
        layer = prepared(window(kernel, chunk), context, chunk)
        for lane in _lanes(layer, schedules[n], wave.target, context):
            ahead, each = parted(lane)
            jobs += ahead
            lanes += [(n, each)] * bool(each)
    beside = "its projection" if len(whole) == 1 else f"the rest of {len(whole)} layers"
    note = "" if wave.length is None else f"in chunks of {wave.length} steps, beside {beside}"
    return [*jobs, Chunked(chunk, wave.length or room, tuple(lanes), note)]


def _schedules(layer: Prepared, part: GpuTarget, context: CudaContext) -> _Schedules:
    rows = _typical_rows(extent(layer.kernel.row))
    limits = {choose_schedule(layer, part, n, context): n for n in rows}
    *others, (last, _) = sorted(limits.items(), key=lambda pair: pair[1])
    return {**dict(others), last: MAX_SIZE}


def _room(total: Dim, step_bytes: Dim) -> Dim:
    """For how many of the steps there is scratch memory."""
    return total if step_bytes == 0 else minimum(total, maximum(SCRATCH_BYTES // step_bytes, 1))


def _step_bytes(kernel: Recurrence, kernels_ahead: Sequence[Contraction | Map]) -> Dim:
    """The bytes of scratch memory that the kernels ahead take for each step."""
    size = 0
    for ahead in kernels_ahead:
        unit = ahead.unit if isinstance(ahead, Contraction) else ahead.axes[-1]
        size += sum(store.buffer.dtype.itemsize for store in ahead.stores) * width_of(unit)
    return size * extent(kernel.group) * extent(kernel.row)


def _lanes(layer: Prepared, schedules: _Schedules, part: GpuTarget, context: CudaContext) -> list[list[Job]]:
    """The jobs ahead of a recurrence, and its own. It has `part` of the GPU."""
    rows, own = extent(layer.kernel.row), replace(_rounding_alike(layer.projected, context), target=part)
    ahead = {
        feeds: _jobs_ahead(layer.form(feeds), context) for feeds in dict.fromkeys(x.feeds for x in schedules)
    }
    before = [(limit, ahead[x.feeds]) for x, limit in schedules.items()]
    recurrences = [(limit, scheduled_jobs(layer, x, own)) for x, limit in schedules.items()]
    return [
        before[0][1] if len(ahead) == 1 else [BySize(rows, tuple(before))],
        recurrences[0][1] if len(schedules) == 1 else [BySize(rows, tuple(recurrences))],
    ]


def _rounding_alike(form: PersistentForm, context: CudaContext) -> CudaContext:
    """Sums of integers are exact, so a row has the same bits in all schedules that round alike."""
    if any(total.dtype.is_integer for x in (form.kernel, *form.ahead) for total in sums_of(x.scalars)):
        return replace(context, namespaces=dict.fromkeys(("sigmoid", "tanh"), "quick"), fuses=False)
    return context


def _jobs_ahead(form: PersistentForm, context: CudaContext) -> list[Job]:
    return [
        job
        for x in form.ahead
        for job in (contraction_jobs(x, context) if isinstance(x, Contraction) else map_jobs(x, context))
    ]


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
    jobs = generate_recurrence(layer.form(schedule.feeds).kernel, schedule, context)
    excess = sum(maximum(size.dim - room, 0) for size, room in rooms_of(layer.kernel).items())
    if excess == 0:
        return jobs
    return [BySize(excess, ((0, jobs), (MAX_SIZE, stepwise_jobs(layer.stepwise, schedule.cores, context))))]
