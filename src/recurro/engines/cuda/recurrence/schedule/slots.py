"""Decides where each value of a step lives: in a thread's registers, or in shared memory.

Every stage spreads its units over the threads in the same way. So a value that is read by the unit that wrote
it stays in a register. Any other is put in a replica: each block's copy of the whole slot in its shared
memory, for a tile of rows.

A backward step multiplies all the gates' gradients, and gets one result for each unit. Such a product may be
scattered, which is split-K across blocks: the team is cut in sections, each of which multiplies only what its
own units wrote, and sends each block a share of that block's sums.

A row stage is not spread over the team. Each row has one block, or a few, that own it and do its units.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

from recurro.engines.cuda.recurrence.schedule.row_stage import RowStage, is_whole
from recurro.ir.dims import Dim, Symbol, bounds, evaluate, substitute, symbols_of, total
from recurro.ir.dtype import DType
from recurro.lower.kernels import Carry, Product, Recurrence, Stage, Store, Write, sums_of
from recurro.lower.offsets import points
from recurro.lower.scalar import Buffer, Fold, Read, Rewriter, Slot, extent, new_axis, position, walk

#: The units of a 16-bit replica that lie together, which are those of one warp.
CHUNK = 8
#: A size that is not fixed has room in shared memory for at least this, and this many times its likely value.
_LEAST_ROOM, _SPARE_ROOM = 512, 2


class Register(NamedTuple):
    """A value that stays in the thread that wrote it.

    Each of `width` units holds the element `unit` of the slot, which is in terms of `own_axis(width)`.
    """

    slot: Slot
    width: int
    unit: Dim


@dataclass(eq=False)
class Terms(Slot):
    """A slot that is read only by a `Fold` of all of it, with this function."""

    function: str


@dataclass(eq=False)
class Feed(Slot):
    """A slot that no stage writes: the input of a step and a row, which lies in `buffer` from `start` on."""

    buffer: Buffer
    start: Dim


class Replica(NamedTuple):
    """A block's copy of a slot in its shared memory. What it holds depends on its kind.

    whole: the slot. section: what one section wrote, as [piece][block][unit]. totals: each warp's total of
    some `Terms`. shares: each section's share of the block's sums, of which a unit has the slot's width.
    row: what row stages wrote, for the rows that the block owns. input: a `Feed`.
    """

    slot: Slot
    dtype: DType
    kind: Literal["whole", "section", "totals", "shares", "row", "input"] = "whole"
    #: The writes that make up the slot, in a section's replica.
    pieces: int = 1


def width_of(x: Symbol | Slot) -> int:
    """The elements of an axis or a slot. If their number is not fixed, the most that there is room for."""
    width = x.width if isinstance(x, Slot) else extent(x)
    return width if isinstance(width, int) else evaluate(width, {s: _room(s) for s in symbols_of(width)})


def rooms_of(kernel: Recurrence) -> dict[Symbol, int]:
    """The sizes in the kernel's row stages that are not fixed, with the most that there is room for."""
    stages = [stage for stage in kernel.stages if isinstance(stage, RowStage)]
    widths = [write.slot.width for stage in stages for write in stage.writes]
    widths += (points(axes) for x in stages for axes in ((x.unit,), *(fold.axes for fold in x.folds)))
    return {size: _room(size) for size in sorted(symbols_of(total(widths)), key=str)}


def _room(size: Symbol) -> int:
    return min(max(_LEAST_ROOM, _SPARE_ROOM * (size.likely or size.low)), bounds(size.dim)[1])


def carrier_of(cores: DType | None) -> DType | None:
    """The type in which tensor cores' factors go through L2. A byte has no value to spare for empty mail."""
    return DType.U16 if cores is DType.I8 else cores


def own_axis(width: Dim) -> Symbol:
    """The axis that stands for a thread's own unit, in every stage of that width."""
    return new_axis("own", width)


def is_replicated(stage: Stage) -> bool:
    """Whether the stage is a reduction along the row, which every block does for itself.

    A warp takes each row, and no exchange is needed.
    """
    has_fold = any(isinstance(x, Fold) for x in walk(stage.scalars))
    return extent(stage.unit) == 1 and not stage.products and has_fold and not isinstance(stage, RowStage)


def is_spread(stage: Stage) -> bool:
    """Whether the stage's units are spread over the team's threads."""
    return not isinstance(stage, RowStage) and not is_replicated(stage)


def writes_to(kernel: Recurrence, slot: Slot) -> list[tuple[Stage, Write]]:
    """The writes that give a slot its value. For a carry they are those of the step before."""
    slot = next((carry.following for carry in kernel.carries if carry.current is slot), slot)
    return [(stage, write) for stage in kernel.stages for write in stage.writes if write.slot is slot]


def fills_runs(stage: Stage, write: Write, run: int) -> bool:
    """Whether the write begins a run of that many elements of its slot, and ends one or the slot."""
    first, units = write.unit - position(stage.unit), width_of(stage.unit)
    starts_run = isinstance(first, int) and first % run == 0
    return starts_run and (units % run == 0 or first + units == write.slot.width)


def pieces_of(kernel: Recurrence, slot: Slot) -> range | None:
    """Where each write to the slot begins, if one stage makes them all and they are evenly spaced."""
    writes = [(stage, w) for stage in kernel.stages for w in stage.writes if w.slot is slot]
    shifts = [write.unit - position(stage.unit) for stage, write in writes]
    firsts = sorted(shift for shift in shifts if isinstance(shift, int))
    gaps = {b - a for a, b in pairwise(firsts)} or {1}
    if len({stage for stage, _ in writes}) != 1 or len(firsts) < len(writes) or len(gaps) > 1:
        return None
    return range(firsts[0], firsts[-1] + 1, *gaps) if is_spread(writes[0][0]) else None


def can_scatter(kernel: Recurrence, stage: Stage) -> bool:
    """Whether the stage's products take more values than they give."""
    dtypes = {total.dtype for total in sums_of(stage.scalars)}
    if not stage.products or dtypes != {DType.F32} or width_of(stage.unit) == 1:
        return False
    slots = {product.operand.slot for product in stage.products if isinstance(product.operand, Read)}
    given = width_of(stage.unit) * sum(len(product.weights) for product in stage.products)
    return sum(map(width_of, slots)) > given and all(pieces_of(kernel, slot) is not None for slot in slots)


def _sent_as(slot: Slot) -> DType:
    """Blocks send each other nothing narrower than 4 bytes, but for the operands of tensor cores."""
    dtype = slot.dtype.computed_as
    return dtype if dtype.itemsize >= 4 else DType.I32


class StepSlots:
    """The registers and replicas of one recurrence, and what each stage reads from them and sends to them.

    A carry's two slots share their registers' names and their replicas, which are known by `following`. With
    `cores`, the operands of products are replicas of that type, or of its carrier's if they are `mailed`. If
    `scattered`, each stage that can be scattered becomes two in `kernel`: one with its products, and one with
    the rest. If rows are `divided` among several owners, those exchange what they make of a row's matrices.
    """

    def __init__(
        self,
        kernel: Recurrence,
        cores: DType | None,
        scattered: bool = False,
        divided: bool = False,
        mailed: bool = False,
    ) -> None:
        #: The stages that send shares, and with each that receives them, the one that sent them.
        self.shares: dict[Stage, Replica] = {}
        self.scattered_by: dict[Stage, Stage] = {}
        stages = []
        for stage in kernel.stages:
            if scattered and can_scatter(kernel, stage):
                sender, stage = Stage(stage.unit, stage.products, (), ()), replace(stage, products=())
                sums = Slot(DType.F32, sum(len(product.weights) for product in sender.products))
                self.shares[sender], self.scattered_by[stage] = Replica(sums, DType.F32, "shares"), sender
                stages.append(sender)
            stages.append(stage)
        self.kernel = kernel = replace(kernel, stages=tuple(stages))
        self.cores, self._carrier = cores, carrier_of(cores) if mailed else cores
        self.carries = {carry.following: carry for carry in kernel.carries}
        self._following = {carry.current: carry.following for carry in kernel.carries}
        self.replicated = frozenset(filter(is_replicated, kernel.stages))
        self.by_row = tuple(stage for stage in kernel.stages if isinstance(stage, RowStage))
        self.spread = tuple(x for x in kernel.stages if x not in self.replicated and x not in self.by_row)
        parted = (stage for stage in self.by_row if divided and stage.matrices)
        #: The slots of which a row's owner has all that was written, with no exchange.
        self._owned = {write.slot for stage in self.by_row for write in stage.writes}.difference(
            write.slot for stage in (*self.spread, *self.replicated, *parted) for write in stage.writes
        )
        written = (self._as_register(stage, write) for stage in kernel.stages for write in stage.writes)
        self.registers = dict.fromkeys(register for register in written if register is not None)
        #: Stages that store the finals, after the last step.
        self.finals = tuple(stage for carry in kernel.carries for stage in self._final_stages(carry))
        self.stage_of = {product: stage for stage in kernel.stages for product in stage.products}
        self.operands = {product: self._operand(stage, product) for product, stage in self.stage_of.items()}
        #: The replicas of the input, each with the stages that multiply it.
        self.feeds: dict[Replica, list[Stage]] = {}
        for product, operand in (pair for pair in self.operands.items() if pair[1].kind == "input"):
            self.feeds.setdefault(operand, []).append(self.stage_of[product])
        #: How many steps' worth of each replica there is room for.
        self.replicas = dict.fromkeys(self.shares.values(), 2)
        for stage in (*kernel.stages, *self.finals):
            parts: tuple[Write | Store, ...] = (*stage.writes, *stage.stores)
            for read in (x for x in walk(s for part in parts for s in part.scalars) if isinstance(x, Read)):
                if self.register(stage, read) is None:
                    self._add(self.replica(stage, read), stage, read)
            for product in stage.products:
                assert isinstance(product.operand, Read)
                self._add(self.operands[product], stage, product.operand)
        #: Whether each row stage gives the team only whole slots, as it must in a persistent kernel.
        self.can_persist = True
        for stage, write in ((x, write) for x in self.by_row for write in x.writes):
            if any(x.slot is write.slot and x.kind != "row" for x in self.replicas):
                self.can_persist &= is_whole(stage, write)
                self.replicas[Replica(write.slot, _sent_as(write.slot), "row")] = 2
        #: What each stage puts in replicas.
        self.sent = {
            stage: [(write, x) for write in stage.writes for x in self.replicas if x.slot is write.slot]
            for stage in kernel.stages
        }
        #: The replicas that are filled after each stage.
        self.filled = {stage: list(dict.fromkeys(i for _, i in sent)) for stage, sent in self.sent.items()}
        self.filled |= {stage: [replica] for stage, replica in self.shares.items()}

    def is_current(self, slot: Slot) -> bool:
        return slot in self._following

    def after(self, stage: Stage) -> Stage:
        """The stage that waits for what this one sends."""
        return self.kernel.stages[(self.kernel.stages.index(stage) + 1) % len(self.kernel.stages)]

    def can_gather(self, stage: Stage) -> bool:
        """Whether all that a stage sends is one float32 for each unit, and those fill whole words."""
        match self.sent[stage]:
            case [(write, Replica(_, DType.F32, "whole"))]:
                return is_spread(stage) and fills_runs(stage, write, 4) and width_of(stage.unit) > 1
        return False

    def is_early(self, stage: Stage, product: Product) -> bool:
        """Whether the product's operand is there before the exchange that the stage waits for."""
        awaited = self.filled[self.kernel.stages[self.kernel.stages.index(stage) - 1]]
        is_there = bool(awaited) and all(x.slot is not self.operands[product].slot for x in awaited)
        return is_there and stage not in self.shares

    def register(self, stage: Stage, access: Read | Write) -> Register | None:
        register = self._as_register(stage, access)
        return register if register in self.registers else None

    def replica(self, stage: Stage, read: Read) -> Replica:
        """The replica that holds what is read."""
        dtype = _sent_as(read.slot)
        if isinstance(stage, RowStage) and read.slot in self._owned:
            return Replica(read.slot, dtype, "row")
        kind: Literal["totals", "whole"] = "totals" if isinstance(read.slot, Terms) else "whole"
        return Replica(self._following.get(read.slot, read.slot), dtype, kind)

    def _as_register(self, stage: Stage, access: Read | Write) -> Register | None:
        if (
            stage in self.replicated
            or isinstance(stage, RowStage)
            or not symbols_of(access.unit) <= {stage.unit}
        ):
            return None
        width = width_of(stage.unit)
        unit = substitute(access.unit, {stage.unit: own_axis(width).dim})
        return Register(self._following.get(access.slot, access.slot), width, unit)

    def _operand(self, stage: Stage, product: Product) -> Replica:
        assert isinstance(product.operand, Read)
        if isinstance(feed := product.operand.slot, Feed):
            return Replica(feed, feed.dtype, "input")
        if stage in self.shares:
            pieces = pieces_of(self.kernel, product.operand.slot)
            assert pieces is not None
            return Replica(product.operand.slot, self.cores or DType.F32, "section", len(pieces))
        dtype = next(total.dtype for total in sums_of(stage.scalars) if total.number in product.weights)
        return Replica(self.replica(stage, product.operand).slot, self._carrier or dtype)

    def _add(self, replica: Replica, reader: Stage, read: Read) -> None:
        """Makes room for a replica that a stage reads.

        A block may be a whole exchange ahead of another. If the other can then still be reading the last
        step's value of a carry, two copies are not enough.
        """
        stages = self.kernel.stages
        written = min((stages.index(stage) for stage, _ in writes_to(self.kernel, read.slot)), default=0)
        is_late = self.is_current(read.slot) and reader in stages[written + 1 :]
        self.replicas[replica] = max(self.replicas.get(replica, 2), 2 + is_late)

    def _final_stages(self, carry: Carry) -> list[Stage]:
        """The stages that store a carry's last value, where possible from the registers that hold it."""
        writes = writes_to(self.kernel, carry.following)
        if not carry.finals:
            return []
        if any(self._as_register(stage, write) is None for stage, write in writes):
            kind = Stage if isinstance(carry.current.width, int) else RowStage
            return [kind(carry.unit, (), (), carry.finals)]
        finals = [(stage.unit, Rewriter({carry.unit: write.unit})) for stage, write in writes]
        return [Stage(unit, (), (), tuple(s.rewritten(at) for s in carry.finals)) for unit, at in finals]
