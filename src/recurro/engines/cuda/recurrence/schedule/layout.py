"""Lays out the shared memory of one block of a recurrence."""

from recurro.engines.cuda.recurrence.schedule.schedule import WARP, WORD_BYTES, GpuSchedule
from recurro.engines.cuda.recurrence.schedule.slots import StepSlots, width_of
from recurro.lower.kernels import Product, Stage

#: Two barriers of 8 bytes, for even and odd steps.
BARRIER_PAIR_BYTES = 16
#: What one access to shared memory can read.
_LINE_BYTES = 128


class SharedLayout:
    """Where a block's replicas, barriers, partial sums and weights lie, in bytes from the start."""

    def __init__(self, slots: StepSlots, schedule: GpuSchedule) -> None:
        self._end = 0
        #: After each tile are so many bytes to which threads that have no unit write. In a cluster, stores to
        #: one address would arrive one at a time.
        self.sink_bytes = 4 * WARP if schedule.exchange == "cluster" or schedule.bands > 1 else WORD_BYTES
        if schedule.sends_in_bulk:
            self.sink_bytes = schedule.rows * WORD_BYTES
        self.replica_strides = {x: schedule.replica_bytes(x) + self.sink_bytes for x in slots.replicas}
        #: How many steps' worth of each replica there is room for. Split tiles are large, so they make do
        #: with one less where a block collects a tile's mail only once all its warps are done with that tile.
        is_alone = (
            schedule.is_split
            and schedule.exchange == "grid"
            and (schedule.tiles == 1 or schedule.has_couriers)
        )
        mailed = {
            x for stage in slots.spread for x in slots.filled[stage] if is_alone and not schedule.is_local(x)
        }
        mailed -= {x for stage in slots.replicated for x in slots.filled[stage]}
        self.copies = {x: copies - (x in mailed) for x, copies in slots.replicas.items()}
        self.copies |= {x: schedule.feed_copies(x) for x in slots.feeds}
        #: As [copy][tile].
        self.replicas = {
            replica: self._take(copies * schedule.tiles * self.replica_strides[replica])
            for replica, copies in self.copies.items()
        }
        self.replica_bytes = self._end
        stages = slots.kernel.stages
        #: As [stage][tile].
        self.barriers = self._take(len(stages) * schedule.tiles * BARRIER_PAIR_BYTES)
        #: From where the warps copy their chunks in bulk, as [even or odd step][tile][warp].
        self.outboxes = {
            write: self._take(2 * schedule.tiles * schedule.workers // WARP * schedule.rows * WORD_BYTES)
            for sent in slots.sent.values()
            for write, replica in sent
            if schedule.sends_in_bulk and schedule.is_in_words(replica)
        }
        #: As [copy][tile].
        self.feed_barriers = {
            x: self._take(-(-self.copies[x] * schedule.tiles // 2) * BARRIER_PAIR_BYTES) for x in slots.feeds
        }
        #: Where each warp puts its chunks together.
        self.chunks = self._take(schedule.workers // WARP * schedule.rows * WORD_BYTES)
        #: Where the threads of a row stage add up their columns, and a word for each lane that is never read.
        self.columns = self._take(schedule.threads * WORD_BYTES * bool(slots.by_row))
        self.spare = self._take(WARP * 4 * bool(slots.by_row))
        self.partial_bytes = {s: 0 if s in slots.shares else _partial_bytes(s, schedule) for s in stages}
        #: As [tile][pass].
        self.partials = {
            stage: self._take(schedule.tiles * schedule.passes(width_of(stage.unit)) * size)
            for stage, size in self.partial_bytes.items()
        }
        #: The operands of split products.
        self.split_tiles = {
            product: self._take(schedule.split_copies * schedule.split_bytes(x))
            for product, x in slots.operands.items()
            if schedule.is_split
        }
        self.weights: dict[Product, int] = {}
        self._take(-self._end % _LINE_BYTES * schedule.is_grouped)
        for product, residence in zip(slots.operands, schedule.residence, strict=False):
            passes, gates = batches(slots, schedule, product)
            words = passes * residence.shared * gates * schedule.threads
            self.weights[product] = self._take(words * WORD_BYTES)
        self.shared_bytes = self._end

    def _take(self, size: int) -> int:
        self._end += size
        return self._end - size


def batches(slots: StepSlots, schedule: GpuSchedule, product: Product) -> tuple[int, int]:
    """How many times a warp runs through the operand, and how many sums for each unit it gets each time."""
    stage, gates = slots.stage_of[product], len(product.weights)
    if stage not in slots.shares:
        return schedule.passes(width_of(stage.unit)), gates
    receivers = schedule.receivers(gates)
    return schedule.sections // schedule.parts // receivers, receivers * gates


def summed(stage: Stage) -> list[int]:
    """The numbers of the sums that the stage's products add to."""
    return list(dict.fromkeys(number for product in stage.products for number in product.weights))


def _partial_bytes(stage: Stage, schedule: GpuSchedule) -> int:
    words = -(-len(summed(stage)) * schedule.cells * 4 // WORD_BYTES)
    return (schedule.parts - 1) * schedule.workers * words * WORD_BYTES
