"""Chooses how a recurrence is cut into blocks of rows and chunks of steps, and if its products overlap."""

from dataclasses import dataclass, replace

from recurro.engines.cpu.machine.target import Target
from recurro.engines.cpu.recurrence.threads import StepWork, ThreadGroups, choose_thread_groups
from recurro.ir.dims import Dim, bounds, ceil_divide, maximum, minimum
from recurro.ir.dtype import DType
from recurro.lower.kernels import Recurrence, sums_of
from recurro.lower.offsets import expected
from recurro.lower.recurrences.projections import needs_state
from recurro.lower.scalar import extent
from recurro.lower.storage import storage_of

#: This many rows amortise the reading of the weights, and their projected inputs still stay in the cache.
_ROWS = 96
_MOST_ROWS = _ROWS + _ROWS // 3
_MATRIX_ROWS = 32
#: A single step projects nothing ahead, and each of its blocks reads all the weights.
_MOST_ROWS_ONCE = 384
#: What a batch whose size is known only at run time is tuned for.
_LIKELY_ROWS = 12
#: The chunks of an overlap. Each reads the input's weights, and up to two at the start are not hidden.
_SHORT_CHUNK, _LONG_CHUNK, _LONG_STEPS = 12, 24, 96
#: The sums in an overlap's tile, for each size of vector. With fewer, the loads become the limit.
#: More leave the cache idle for all of a longer epilogue.
_LEAST_SUMS = {16: 6, 32: 6, 64: 4}
#: With this many rows, a block fills its tiles.
_TILE_ROWS = 8


@dataclass(frozen=True)
class Overlap:
    """An overlap hides a one-row recurrence's product with the input inside its product with the state.

    The state's product waits for its weights and leaves the multipliers idle, while the input's reuses its
    weights over steps. So with each panel of `state_width` vectors goes one tile of the next chunk's product
    with the input, of `height` steps by `width` vectors. The two have as many sums, so they keep pace.
    """

    chunk: int
    state_width: int
    height: int
    width: int
    chains: int


@dataclass(frozen=True)
class RecurrenceSchedule:
    """A recurrence's schedule is how its rows, steps and threads are divided.

    Each direction's rows are cut into `blocks`. A block runs through all its steps, `chunk` at a time, before
    the next begins.
    """

    blocks: Dim
    #: The rows of every block, if they are known and the same. The last may then overlap the one before it,
    #: so both must be one thread group's. Otherwise the rows are dealt out evenly as the kernel runs.
    rows: int | None
    #: What the tiles of a block are chosen for, where its rows are not known.
    likely_rows: int
    chunk: Dim
    #: Bounds on the rows of a block, and on those of all its steps in a chunk.
    most_rows: int
    most_chunk_rows: int
    threads: ThreadGroups
    #: The number of threads sharing the units that its tiles are chosen for.
    tiled_for: int
    #: An estimate of one core's time.
    cycles: Dim
    overlap: Overlap | None


def schedule_recurrence(kernel: Recurrence, target: Target, threads: int) -> RecurrenceSchedule:
    steps, rows, work = extent(kernel.time), extent(kernel.row), StepWork.of(kernel)
    likely = rows if isinstance(rows, int) else _LIKELY_ROWS
    step_cycles = (rows - 1) * work.row_cycles(target) + round(work.cycles(target, 1, 1))
    cycles = step_cycles * steps * len(kernel.reverse)
    threads = max(1, min(threads, bounds(cycles)[1] // target.costs.cycles_per_thread))
    # After a pause a short task runs alone, so its schedule must suit one thread as well.
    shortest = 0 if target.choices.split else target.costs.patient_cycles
    is_short, directions = (expected(cycles) or bounds(cycles)[1]) < shortest, len(kernel.reverse)
    if bounds(cycles)[1] < shortest and target.choices.overlap and _choose_overlap(kernel, rows, target):
        threads = min(threads, directions)
    least_rows = _TILE_ROWS if is_short and isinstance(rows, int) else 1
    sharing = choose_thread_groups(work, directions, likely, target, threads, least_rows)
    if expected(rows) == 1:
        # One row makes few groups, and the threads that they leave can share its units.
        alone = choose_thread_groups(work, directions, 1, target, threads)
        sharing = replace(sharing, members=max(sharing.members, alone.members))

    limit = _MOST_ROWS_ONCE if steps == 1 and kernel.packing is None else _MOST_ROWS
    blocks = ceil_divide(rows, target.choices.block_rows or limit)
    most_blocks = rows
    if shortest and not isinstance(rows, int):  # Each call finds out for itself whether it is short.
        most_blocks = maximum(ceil_divide(rows, _TILE_ROWS), rows * minimum(cycles // shortest, 1))
    blocks = maximum(blocks, minimum(most_blocks, sharing.row_blocks))
    height = ceil_divide(rows, blocks)
    most_rows = height if isinstance(height, int) else limit

    chunk = minimum(steps, maximum(1, _rows_ahead(work, height, target) // height))
    if isinstance(steps, int) and isinstance(height, int) and steps * height <= _MOST_ROWS:
        chunk = steps
    most_chunk_rows = min(bounds(chunk * height)[1], limit)
    # Where threads share units, each step would wait for sums that another core had made.
    overlap = (
        _choose_overlap(kernel, height, target) if target.choices.overlap and sharing.members == 1 else None
    )
    if overlap is not None:
        chunk, most_chunk_rows = overlap.chunk, 3 * overlap.chunk
    is_uniform = isinstance(height, int) and (sharing.groups == 1 or height * blocks == rows)
    likely_rows = height if isinstance(height, int) and not is_uniform else _LIKELY_ROWS
    return RecurrenceSchedule(
        blocks,
        most_rows if is_uniform else None,
        likely_rows,
        chunk,
        most_rows,
        most_chunk_rows,
        sharing,
        1 if is_short else sharing.members,
        cycles,
        overlap,
    )


def _rows_ahead(work: StepWork, height: Dim, target: Target) -> int:
    """The rows of a chunk. A matrix unit reads cached weights so quickly that the sums' room matters more."""
    is_cached = (work.recurrent + work.ahead) * work.operand.itemsize <= target.l2_bytes // 2
    fills_a_tile = isinstance(height, int) and height > 1 and _MATRIX_ROWS % height == 0
    is_quick = work.operand in target.matrix_products
    return _MATRIX_ROWS if is_cached and fills_a_tile and is_quick else _ROWS


def _choose_overlap(kernel: Recurrence, rows: Dim, target: Target) -> Overlap | None:
    steps, (stage, *others) = extent(kernel.time), kernel.stages
    chunk = _SHORT_CHUNK if isinstance(steps, int) and steps < _LONG_STEPS else _LONG_CHUNK
    products = {needs_state(term): term for term in stage.products}
    if rows != 1 or kernel.packing or others or len(stage.products) != 2 or len(products) != 2:
        return None
    if bounds(steps)[1] < 2 * chunk or any(x.dtype is not DType.F32 for x in sums_of(stage.scalars)):
        return None
    if any(storage_of(term.weights.values(), DType.F32) is not DType.F32 for term in stage.products):
        return None  # Widening the weights leaves no time idle.
    gates, sums = len(products[False].weights), len(products[True].weights)
    units, early, late = extent(stage.unit), *(extent(products[state].axes[0]) for state in (False, True))
    assert isinstance(units, int) and isinstance(early, int) and isinstance(late, int)
    if 4 * units * sums * late <= target.l1_bytes or not late <= 4 * early <= 12 * late:
        return None
    held, both = (4 * units * size for size in (sums * late, sums * late + gates * early))
    if held <= target.l2_bytes < 1.2 * both and not target.costs.has_quick_l3:
        return None  # The input's weights would push the state's out of the cache.
    vectors = -(-units // target.lanes(DType.F32))
    state_width = -(-_LEAST_SUMS[target.vector_bytes] // sums)
    if state_width > vectors:
        return None

    def cycles(choice: Overlap) -> float:
        """The time of one step of the state's product, in one panel."""
        state, tile, pace = sums * choice.state_width, choice.height * choice.width, early / late
        loads = state + 1 + pace * (choice.height + choice.width)
        costs = target.costs
        waits = costs.fma_latency, costs.fma_latency * pace / choice.chains
        limits = (loads / costs.loads_per_cycle, (state + pace * tile) / costs.fmas_per_cycle, *waits)
        return max(limits) + 0.1 * sum(limits)

    choices = [
        Overlap(chunk, state_width, height, width, chains)
        for height in (2, 3, 4, 6)
        for width in range(1, min(vectors, 4) + 1)
        for chains in (1, 2)
        if height * -(-vectors // state_width) >= gates * -(-vectors // width)
        and sums * state_width + height * width * chains + min(height, width) + 2 <= target.registers
    ]
    return min(choices, key=cycles, default=None)
