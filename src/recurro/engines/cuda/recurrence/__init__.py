"""Turns a recurrence into one persistent kernel, and the large products that can be done ahead of it."""

from recurro.engines.cuda.context import HALVES, Context
from recurro.engines.cuda.jobs import Alternatives, Job
from recurro.engines.cuda.recurrence.emitter import generate_recurrence
from recurro.engines.cuda.recurrence.prepare import with_plain_operands, with_projections
from recurro.engines.cuda.recurrence.search import choose_schedule
from recurro.ir.dims import MAX_SIZE, bounds
from recurro.ir.dtype import DType
from recurro.lower.kernels import Recurrence, sums_of
from recurro.lower.scalar import extent

#: When the number of rows is not known, each of these has a schedule, so that no batch compiles again.
#: The last also takes all that are larger.
_TYPICAL_ROWS = (8, 64, 512)


def recurrence_jobs(kernel: Recurrence, context: Context) -> list[Job]:
    half = _half_type(kernel, context)
    kernel, jobs = with_projections(kernel, half, context)
    kernel = with_plain_operands(kernel, half)
    rows = extent(kernel.row)
    least, most = bounds(rows)
    limits = {}
    for typical in dict.fromkeys(min(max(n, least), most) for n in _TYPICAL_ROWS):
        limits[choose_schedule(kernel, half, typical, context.target)] = typical
    schedules = sorted(limits, key=limits.__getitem__)
    limits[schedules[-1]] = MAX_SIZE
    choices = tuple((limits[s], generate_recurrence(kernel, s, context)) for s in schedules)
    return [*jobs, *choices[0][1]] if len(choices) == 1 else [*jobs, Alternatives(rows, choices)]


def _half_type(kernel: Recurrence, context: Context) -> DType | None:
    """The 16-bit type of all the weights, if any. Projections and exchanged states are rounded to it."""
    weights = [w for stage in kernel.stages for product in stage.products for w in product.weights.values()]
    if not weights or any(total.dtype is not DType.F32 for total in sums_of(kernel.scalars)):
        return None
    dtype = context.multiplied_as(weights, DType.F32)
    return dtype if dtype in HALVES else None
