"""The schedule of a recurrence, which says how it is spread over the GPU.

A team is a set of blocks that takes one group (a direction) and a few tiles of rows through every step, and
splits the units among its threads. A stage with more units than the team serves at once takes several passes.
A product takes its depth in rounds, in each of which a thread loads one word of 16 bytes.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from recurro.engines.cuda.recurrence.schedule.slots import CHUNK, Replica, StepSlots, carrier_of, width_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Product, Recurrence, Stage

WARP = 32
WORD_BYTES = 16
#: A stage of more passes is a loop, and what would have been in its registers is in local memory.
UNROLLED_PASSES = 8
#: The multiplications that a warp must have under way to hide their latency.
_IN_FLIGHT = 4
#: The most sums for each unit that a scattered product works on at once.
_MOST_SUMS = 6
_QUICK_STEPS = 4
#: The rows of the state in one `mma`, and the threads of a group of warps, which multiply together.
MMA_ROWS, GROUP_THREADS = 8, 4 * WARP
#: How one group of couriers and two other groups share a processor's registers.
COURIER_REGISTERS, WORKER_REGISTERS = 56, 224
_REGISTERS_PER_QUARTER, _REGISTERS_PER_THREAD = 16384, 255

Exchange = Literal["block", "cluster", "grid", "launch"]


class Residence(NamedTuple):
    """Where a product's weights stay: the rounds that have them in registers, and in shared memory.

    The other rounds load theirs from L2 at every step.
    """

    registers: int
    shared: int


@dataclass(frozen=True)
class GpuSchedule:
    """The choices by which a recurrence's kernel is written, and the sizes that follow from them."""

    #: Through what the team's blocks pass the state: nothing, each other's shared memory, or L2.
    #: With "launch" there is no team and no persistent kernel: each stage of each step is launched.
    exchange: Exchange
    blocks: int
    #: The threads of a block that hold units.
    workers: int
    #: The neighbouring threads that serve one unit. They split the depth of products, and then the rows.
    lanes: int
    #: The rows of a tile. While one tile's state is on its way, the team works on the next.
    rows: int
    tiles: int = 1
    #: The type of the factors, if they go to tensor cores: float32 stands for tf32. `parts` warps then split
    #: the depth.
    cores: DType | None = None
    parts: int = 1
    #: If more than one, products that can be are scattered. `parts` warps then split their receivers.
    sections: int = 1
    #: The blocks that own each row. If more than one, they divide its matrices.
    owners: int = 1
    #: Whether a step has neither a product nor an exchange.
    is_quick: bool = False
    #: Whether the kernel multiplies the input too, so that no projection runs ahead of it.
    feeds: bool = False
    #: Whether groups of four warps multiply together, by `wgmma`.
    is_grouped: bool = False
    #: Whether a block has one more group of warps, which only collects the mail.
    has_couriers: bool = False
    #: For each product, in the order of the stages.
    residence: tuple[Residence, ...] = ()
    #: Whether float32 products go to tensor cores in two parts each, with their accuracy. There are no
    #: `cores` then, since the replicas and the packed weights are those of multiply-adds.
    is_split: bool = False
    #: Whether a block of a cluster puts its float32 results together first, to send them in fewer packets.
    gathers: bool = False

    def slots_of(self, kernel: Recurrence) -> StepSlots:
        return StepSlots(kernel, self.cores, self.sections > 1, self.owners > 1, self.exchange == "grid")

    @cached_property
    def threads(self) -> int:
        return self.workers * self.parts

    @cached_property
    def team_rows(self) -> int:
        return self.rows * self.tiles

    @cached_property
    def yields_registers(self) -> bool:
        """Whether couriers give registers to the other threads."""
        return self.has_couriers and self.threads > GROUP_THREADS

    @cached_property
    def register_limit(self) -> int:
        """The most registers that a thread can have when a block fills its processor."""
        if self.yields_registers:
            return WORKER_REGISTERS
        warps_per_quarter = -(-self.threads // (4 * WARP))
        return min(_REGISTERS_PER_QUARTER // (warps_per_quarter * WARP) // 8 * 8, _REGISTERS_PER_THREAD)

    @cached_property
    def units(self) -> int:
        """The units that one block computes in one pass."""
        return self.workers // self.lanes

    @cached_property
    def cells(self) -> int:
        """The rows of a tile that one thread holds."""
        return max(self.rows // self.lanes, 1)

    @cached_property
    def sharers(self) -> int:
        """The threads that hold the same unit and row."""
        return max(self.lanes // self.rows, 1)

    @cached_property
    def own_rows(self) -> int:
        """The most rows of a tile whose row stages one block does."""
        return -(-self.rows // self.blocks)

    @cached_property
    def members(self) -> int:
        """The blocks of a section."""
        return self.blocks // self.sections

    @cached_property
    def looks_ahead(self) -> bool:
        """Whether a tile's mail is fetched during the tile before it. With two tiles it has not come yet."""
        return self.exchange == "grid" and self.tiles >= 3 and not self.has_couriers

    @cached_property
    def bands(self) -> int:
        """The times that one `mma` has room for the rows of a tile."""
        return -(-self.rows // MMA_ROWS)

    @cached_property
    def is_staggered(self) -> bool:
        """Whether groups take turns at the tensor cores, so that one multiplies while others do the rest."""
        has_other_work = self.exchange == "cluster" and self.tiles > 1
        return self.is_grouped and has_other_work and self.parts == 1 and self.threads > GROUP_THREADS

    @cached_property
    def sends_in_bulk(self) -> bool:
        """Whether a warp sends its chunks of a tile to each block by a bulk copy, which starts slowly."""
        return self.is_staggered and self.cores is not DType.I8 and self.rows == WARP

    def is_early(self, slots: StepSlots, stage: Stage, product: Product) -> bool:
        """Whether the product is done before the stage's wait."""
        return (
            slots.is_early(stage, product)
            and self.passes(width_of(stage.unit)) == 1
            and not self.is_staggered
        )

    def feed_copies(self, feed: Replica) -> int:
        """For how many steps of the input there is room. All but one are on their way."""
        size = self.tiles * self.replica_bytes(feed)
        return 8 if size <= 2304 else 4 if size <= 9216 else 3 if self.tiles == 1 else 2

    def receivers(self, gates: int) -> int:
        """The blocks whose shares a warp works out at once. It sends them while it works on the next."""
        total = self.sections // self.parts
        fitting = [n for n in range(2, total + 1) if total % n == 0 and n * gates <= _MOST_SUMS]
        return max(fitting, key=lambda n: (n * gates % 2 == 0, n), default=1)

    def is_local(self, replica: Replica) -> bool:
        """Whether each block fills its own copy of the replica, so that it needs no exchange."""
        is_own = replica.kind == "row" or (replica.kind == "section" and self.members == 1)
        return self.exchange == "block" or is_own

    def width(self, replica: Replica) -> int:
        """The elements that a replica has for each row."""
        match replica.kind:
            case "section":
                return replica.pieces * self.members * self.units
            case "totals":
                return self.passes(width_of(replica.slot)) * self.blocks * self.workers // WARP
            case "shares":
                return self.sections * width_of(replica.slot) * self.units
        return width_of(replica.slot)

    def passes(self, width: int) -> int:
        return -(-width // (self.blocks * self.units))

    def is_in_words(self, replica: Replica) -> bool:
        """Whether a replica is laid out as tensor cores take it: as [word][row]."""
        is_factor = replica.dtype in (self.cores, carrier_of(self.cores))
        return is_factor and replica.kind in ("whole", "section", "input")

    def depth(self, replica: Replica) -> int:
        """How much of a row one round of a product covers."""
        dtype = self.cores if self.cores and self.is_in_words(replica) else replica.dtype
        return self.lanes * WORD_BYTES // dtype.itemsize

    def rounds(self, operand: Replica) -> int:
        return -(-self.width(operand) // (self.depth(operand) * self._depth_parts(operand)))

    def _depth_parts(self, operand: Replica) -> int:
        return 1 if operand.kind == "section" else self.parts

    def instructions(self, gates: int) -> int:
        """The multiplications of one round that do not wait for each other."""
        if not self.cores:
            return gates * self.rows
        return (gates + gates % 2) * self.bands if self.cells > 1 else gates

    def chains(self, gates: int, operand: Replica) -> int:
        """How many sets of sums the rounds take turns at."""
        wanted = -(-_IN_FLIGHT // self.instructions(gates))
        return max(min(wanted, self.rounds(operand) // 2), 1) if self.bands == 1 else 1

    @cached_property
    def is_narrow(self) -> bool:
        """Whether the state is multiplied in 16 or 8 bits."""
        return self.cores is not None and self.cores.itemsize <= 2

    def pitch(self, replica: Replica) -> int:
        """The elements of one row of a replica. Those past its width are zero."""
        if replica.kind == "row":
            return -(-self.width(replica) // CHUNK) * CHUNK
        if replica.kind in ("totals", "shares"):
            return -(-self.width(replica) // 4) * 4
        return self.rounds(replica) * self._depth_parts(replica) * self.depth(replica)

    @cached_property
    def split_copies(self) -> int:
        """The split operands that a product has room for. Unless couriers fill them, tiles take turns at two.

        A lone tile needs one, since an exchange lies between its product and its next filling.
        """
        return self.tiles if self.has_couriers else min(self.tiles, 2)

    def split_bytes(self, operand: Replica) -> int:
        """The size of a `SplitTile` of split_products.cuh."""
        return self.rows * ((self.pitch(operand) // 4 + 4) // 8 * 8 + 4) * WORD_BYTES

    def word_pitch(self, replica: Replica) -> int:
        """The words from one word of a row to its next. An input's come together, and need other banks."""
        return self.rows + (replica.kind == "input" and self.rows >= MMA_ROWS)

    def replica_bytes(self, replica: Replica) -> int:
        rows = self.own_rows if replica.kind == "row" else self.word_pitch(replica)
        return rows * self.pitch(replica) * replica.dtype.itemsize

    @cached_property
    def unrolled_steps(self) -> int:
        """A lone block has no wait in which to hide its address arithmetic, which unrolling halves."""
        has_room = self.bands == 1 and not any(place.shared for place in self.residence)
        return 2 if self.exchange == "block" and has_room and self.residence else self.steps_ahead

    @cached_property
    def steps_ahead(self) -> int:
        """How many turns' inputs are on their way. A step with no product is much quicker than a load."""
        return _QUICK_STEPS if self.is_quick else 1

    def __str__(self) -> str:
        team = {"block": "", "cluster": " in a cluster", "grid": " that meet in L2"}[self.exchange]
        blocks = f"{self.blocks} blocks{team}" if self.blocks > 1 else "a block"
        cores = f", {'tf32' if self.cores is DType.F32 else self.cores} on tensor cores" if self.cores else ""
        cores = ", float32 in parts on tensor cores" if self.is_split else cores
        cores += " in groups of warps" * self.is_grouped + ", for the input too" * self.feeds
        cores += ", with couriers" * self.has_couriers
        sections = f", in {self.sections} sections" if self.sections > 1 else ""
        owners = f", {self.owners} to each row" if self.owners > 1 else ""
        return f"{blocks} of {self.threads} threads for every {self.team_rows} rows{sections}{owners}{cores}"
