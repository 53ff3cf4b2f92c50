"""Chooses how a recurrence is cut into blocks of rows and chunks of steps."""

from dataclasses import dataclass

from recurro.engines.cpu.machine.target import Target
from recurro.engines.cpu.recurrence.overlap import Overlap, choose_overlap
from recurro.engines.cpu.recurrence.threads import Crews, StepWork, choose_crews
from recurro.ir.dims import Dim, bounds, ceil_divide, maximum, minimum
from recurro.lower.kernels import Recurrence
from recurro.lower.scalar import extent

#: This many rows amortise the reading of the weights, and their projected inputs still stay in the cache.
_ROWS = 96
_MOST_ROWS = _ROWS + _ROWS // 3
#: What a batch whose size is known only at run time is tuned for.
_LIKELY_ROWS = 12


@dataclass(frozen=True)
class RecurrenceSchedule:
    """Each group's rows are cut into `blocks`. A block runs through all its steps, `chunk` at a time, before
    the next begins."""

    blocks: Dim
    #: The rows of every block, if they are known and the same. The last may then overlap the one before it,
    #: so both must be one crew's. Otherwise the rows are dealt out evenly as the kernel runs.
    rows: int | None
    #: What the tiles of a block are chosen for, where its rows are not known.
    likely_rows: int
    chunk: Dim
    #: Bounds on the rows of a block, and on those of all its steps in a chunk.
    most_rows: int
    most_chunk_rows: int
    crews: Crews
    #: An estimate of one core's time.
    cycles: Dim
    overlap: Overlap | None


def schedule_recurrence(kernel: Recurrence, target: Target, threads: int) -> RecurrenceSchedule:
    steps, groups, rows, work = (
        extent(kernel.time),
        len(kernel.reverse),
        extent(kernel.row),
        StepWork.of(kernel),
    )
    likely = rows if isinstance(rows, int) else _LIKELY_ROWS
    cycles = ((rows - 1) * work.row_cycles(target) + round(work.cycles(target, 1, 1))) * steps * groups
    threads = max(1, min(threads, bounds(cycles)[1] // target.costs.cycles_per_thread))
    crews = choose_crews(work, groups, likely, target, threads)

    blocks = maximum(
        ceil_divide(rows, target.choices.block_rows or _MOST_ROWS), minimum(rows, crews.per_group)
    )
    height = ceil_divide(rows, blocks)
    most_rows = height if isinstance(height, int) else _MOST_ROWS

    chunk = minimum(steps, maximum(1, _ROWS // height))
    if isinstance(steps, int) and isinstance(height, int) and steps * height <= _MOST_ROWS:
        chunk = steps
    most_chunk_rows = min(bounds(chunk * height)[1], _MOST_ROWS)
    # In a crew, each step would wait for sums that another core had made.
    overlap = (
        choose_overlap(kernel, height, target) if target.choices.overlap and crews.members == 1 else None
    )
    if overlap is not None:
        chunk, most_chunk_rows = overlap.chunk, 3 * overlap.chunk
    is_uniform = isinstance(height, int) and (crews.count == 1 or height * blocks == rows)
    likely_rows = height if isinstance(height, int) and not is_uniform else _LIKELY_ROWS
    return RecurrenceSchedule(
        blocks,
        most_rows if is_uniform else None,
        likely_rows,
        chunk,
        most_rows,
        most_chunk_rows,
        crews,
        cycles,
        overlap,
    )
