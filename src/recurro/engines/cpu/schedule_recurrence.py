"""Chooses how a recurrence is cut into blocks of rows and chunks of steps, and how threads share it."""

from dataclasses import dataclass

from recurro.engines.cpu.frame import CYCLES_PER_THREAD
from recurro.engines.cpu.schedule_overlap import Overlap, choose_overlap
from recurro.engines.cpu.target import Target
from recurro.ir.dims import Dim, bounds, ceil_divide, maximum, minimum
from recurro.lower.kernels import Recurrence
from recurro.lower.offsets import nominal
from recurro.lower.scalar import Read, extent, walk

#: This many rows amortise the reading of the weights, and their projected inputs still stay in the cache.
_ROWS = 96
#: A thread's share of a step must be well above the cost of the barrier that ends it.
_CYCLES_PER_BARRIER = 1_200
#: What a batch whose size is known only at run time is tuned for.
LIKELY_ROWS = 12


@dataclass(frozen=True)
class RecurrenceSchedule:
    """Each group's rows are cut into `blocks` of `rows` each, of which the last may overlap the one before.
    A block runs through all its steps, `chunk` at a time, before the next begins."""

    blocks: Dim
    rows: Dim
    chunk: Dim
    #: Bounds on the rows of a block, and on those of all its steps in a chunk.
    most_rows: int
    most_chunk_rows: int
    threads: int
    #: Whether threads share the units of every block, and meet after each stage. Else they share the blocks.
    by_units: bool
    #: An estimate of one core's time.
    cycles: Dim
    overlap: Overlap | None


def schedule_recurrence(kernel: Recurrence, target: Target, threads: int) -> RecurrenceSchedule:
    steps, groups, rows = extent(kernel.time), len(kernel.reverse), extent(kernel.row)
    likely = rows if isinstance(rows, int) else LIKELY_ROWS
    products = [
        (
            isinstance(term.operand, Read),
            nominal(extent(stage.unit) * extent(term.axes[0])) * len(term.weights),
        )
        for stage in kernel.stages
        for term in stage.products
    ]
    weights = sum(size for recurrent, size in products if recurrent)
    pointwise = sum(nominal(extent(stage.unit)) * len(walk(stage.scalars)) for stage in kernel.stages)
    lanes = target.vector_bytes // 4
    per_row = (sum(size for _, size in products) + 2 * pointwise) // (2 * lanes) + 1
    step, cycles = (likely + 1) * per_row, (rows + 1) * steps * groups * per_row
    threads = max(1, min(threads, bounds(cycles)[1] // CYCLES_PER_THREAD))

    # Blocks need no barrier, but each reads all the weights: these must stay cached, or serve many rows.
    least = 1 if 4 * weights <= target.l2_bytes * 3 // 4 else 12
    by_blocks = min(threads, groups * max(1, likely // least))
    by_units = min(threads, int(step / len(kernel.stages) / _CYCLES_PER_BARRIER))
    wanted = 1 if by_units > by_blocks else -(-by_blocks // groups)
    blocks = maximum(ceil_divide(rows, _ROWS + _ROWS // 3), minimum(rows, wanted))
    height = ceil_divide(rows, blocks)
    most_rows = height if isinstance(height, int) else _ROWS + _ROWS // 3

    chunk = minimum(steps, maximum(1, _ROWS // height))
    if isinstance(steps, int) and isinstance(height, int) and steps * height <= _ROWS + _ROWS // 3:
        chunk = steps
    most_chunk_rows = min(bounds(chunk * height)[1], _ROWS + _ROWS // 3)
    if (overlap := choose_overlap(kernel, height, target)) is not None:
        chunk, most_chunk_rows = overlap.chunk, 3 * overlap.chunk
    return RecurrenceSchedule(
        blocks,
        height,
        chunk,
        most_rows,
        most_chunk_rows,
        max(by_units, by_blocks),
        by_units > by_blocks,
        cycles,
        overlap,
    )
