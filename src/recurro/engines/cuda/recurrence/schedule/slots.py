"""Decides where each value of a step lives.

Every stage spreads its units over the threads in the same way. So a value that is read by the unit that wrote
it stays in a register. Any other is put in an image: each block's copy of the whole slot, for a tile of rows.

A backward step multiplies all the gates' gradients, and gets one result for each unit. Such a product may be
scattered: the team is cut in sections, each of which multiplies only what its own units wrote, and sends each
block a share of that block's sums.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

from recurro.ir.dims import Dim, Symbol, substitute, symbols_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Carry, Product, Recurrence, Stage, Store, Write, sums_of
from recurro.lower.scalar import Fold, Read, Rewriter, Slot, extent, new_axis, position, walk

#: The units of a 16-bit image that lie together, which are those of one warp.
CHUNK = 8


class Register(NamedTuple):
    """The element `unit` of a slot, in terms of `own_axis(width)`, held by each of `width` units."""

    slot: Slot
    width: int
    unit: Dim


@dataclass(eq=False)
class Terms(Slot):
    """A slot that is read only by a `Fold` of all of it, with this function."""

    function: str


@dataclass(frozen=True)
class Replica:
    """What it holds depends on its kind.

    whole: the slot. section: what one section wrote, as [piece][block][unit]. totals: each warp's total of
    some `Terms`. shares: each section's share of the block's sums, of which a unit has the slot's width.
    """

    slot: Slot
    dtype: DType
    kind: Literal["whole", "section", "totals", "shares"] = "whole"
    #: The writes that make up the slot, in a section's image.
    pieces: int = 1


def width_of(axis: Symbol) -> int:
    width = extent(axis)
    assert isinstance(width, int)
    return width


def carrier_of(cores: DType | None) -> DType | None:
    """The type of the images that tensor cores multiply. Bytes travel as other factors do, in 16 bits."""
    return DType.U16 if cores is DType.I8 else cores


def own_axis(width: int) -> Symbol:
    return new_axis("own", width)


def is_replicated(stage: Stage) -> bool:
    """A reduction along the row is done by every block for itself, a warp to a row, and needs no exchange."""
    has_fold = any(isinstance(x, Fold) for x in walk(stage.scalars))
    return extent(stage.unit) == 1 and not stage.products and has_fold


def writes_to(kernel: Recurrence, slot: Slot) -> list[tuple[Stage, Write]]:
    slot = next((carry.following for carry in kernel.carries if carry.current is slot), slot)
    return [(stage, write) for stage in kernel.stages for write in stage.writes if write.slot is slot]


def pieces_of(kernel: Recurrence, slot: Slot) -> range | None:
    """Where each write to the slot begins, if one stage makes them all and they are evenly spaced."""
    writes = [(stage, w) for stage in kernel.stages for w in stage.writes if w.slot is slot]
    shifts = [write.unit - position(stage.unit) for stage, write in writes]
    firsts = sorted(shift for shift in shifts if isinstance(shift, int))
    gaps = {b - a for a, b in pairwise(firsts)} or {1}
    if len({stage for stage, _ in writes}) != 1 or len(firsts) < len(writes) or len(gaps) > 1:
        return None
    return None if is_replicated(writes[0][0]) else range(firsts[0], firsts[-1] + 1, *gaps)


def can_scatter(kernel: Recurrence, stage: Stage) -> bool:
    """Whether it has just one product, which takes more values than it gives."""
    dtypes = {total.dtype for total in sums_of(stage.scalars)}
    if len(stage.products) != 1 or dtypes != {DType.F32} or width_of(stage.unit) == 1:
        return False
    (product,) = stage.products
    assert isinstance(product.operand, Read)
    slot = product.operand.slot
    return slot.width > width_of(stage.unit) * len(product.weights) and pieces_of(kernel, slot) is not None


class StepSlots:
    """A carry's two slots share their registers' names and their images, which are known by `following`.

    With `cores`, the operands of products are images of their carrier's type. If `scattered`, each stage that
    can be becomes two in `kernel`: one with its product, and one with the rest.
    """

    def __init__(self, kernel: Recurrence, cores: DType | None, scattered: bool = False) -> None:
        #: The stages that send shares, and with each that receives them, the one that sent them.
        self.shares: dict[Stage, Replica] = {}
        self.scattered_by: dict[Stage, Stage] = {}
        stages = []
        for stage in kernel.stages:
            if scattered and can_scatter(kernel, stage):
                sender, stage = Stage(stage.unit, stage.products, (), ()), replace(stage, products=())
                sums = Slot(DType.F32, len(sender.products[0].weights))
                self.shares[sender], self.scattered_by[stage] = Replica(sums, DType.F32, "shares"), sender
                stages.append(sender)
            stages.append(stage)
        self.kernel = kernel = replace(kernel, stages=tuple(stages))
        self.cores = cores
        self.carries = {carry.following: carry for carry in kernel.carries}
        self._following = {carry.current: carry.following for carry in kernel.carries}
        self.replicated = frozenset(filter(is_replicated, kernel.stages))
        self.registers = dict.fromkeys(
            register
            for stage in kernel.stages
            for write in stage.writes
            if (register := self._as_register(stage, write)) is not None
        )
        #: Stages that store the finals, after the last step.
        self.finals = tuple(stage for carry in kernel.carries for stage in self._final_stages(carry))
        self.stage_of = {product: stage for stage in kernel.stages for product in stage.products}
        self.operands = {product: self._operand(stage, product) for product, stage in self.stage_of.items()}
        #: How many steps' worth of each image there is room for.
        self.images = dict.fromkeys(self.shares.values(), 2)
        for stage in (*kernel.stages, *self.finals):
            parts: tuple[Write | Store, ...] = (*stage.writes, *stage.stores)
            for read in (x for x in walk(s for part in parts for s in part.scalars) if isinstance(x, Read)):
                if self.register(stage, read) is None:
                    self._add(self.image(read), stage, read)
            for product in stage.products:
                assert isinstance(product.operand, Read)
                self._add(self.operands[product], stage, product.operand)
        #: What each stage puts in images.
        self.sent = {
            stage: [
                (write, image) for write in stage.writes for image in self.images if image.slot is write.slot
            ]
            for stage in kernel.stages
        }
        #: The images that are filled after each stage.
        self.filled = {stage: list(dict.fromkeys(i for _, i in sent)) for stage, sent in self.sent.items()}
        self.filled |= {stage: [image] for stage, image in self.shares.items()}

    def is_current(self, slot: Slot) -> bool:
        return slot in self._following

    def is_early(self, stage: Stage, product: Product) -> bool:
        """Whether its operand is there before the exchange that the stage waits for."""
        awaited = self.filled[self.kernel.stages[self.kernel.stages.index(stage) - 1]]
        is_there = bool(awaited) and all(image.slot is not self.operands[product].slot for image in awaited)
        return is_there and stage not in self.shares

    def register(self, stage: Stage, access: Read | Write) -> Register | None:
        register = self._as_register(stage, access)
        return register if register in self.registers else None

    def image(self, read: Read) -> Replica:
        """Blocks send each other nothing narrower than 4 bytes."""
        dtype = read.dtype if read.dtype.itemsize >= 4 else DType.I32
        kind: Literal["totals", "whole"] = "totals" if isinstance(read.slot, Terms) else "whole"
        return Replica(self._following.get(read.slot, read.slot), dtype, kind)

    def _as_register(self, stage: Stage, access: Read | Write) -> Register | None:
        if stage in self.replicated or not symbols_of(access.unit) <= {stage.unit}:
            return None
        width = width_of(stage.unit)
        unit = substitute(access.unit, {stage.unit: own_axis(width).dim})
        return Register(self._following.get(access.slot, access.slot), width, unit)

    def _operand(self, stage: Stage, product: Product) -> Replica:
        assert isinstance(product.operand, Read)
        if stage in self.shares:
            pieces = pieces_of(self.kernel, product.operand.slot)
            assert pieces is not None
            return Replica(product.operand.slot, self.cores or DType.F32, "section", len(pieces))
        dtype = next(total.dtype for total in sums_of(stage.scalars) if total.number in product.weights)
        return Replica(self.image(product.operand).slot, carrier_of(self.cores) or dtype)

    def _add(self, image: Replica, reader: Stage, read: Read) -> None:
        """A block may be a whole exchange ahead of another. If the other can then still be reading the last
        step's value of a carry, two copies are not enough."""
        stages = self.kernel.stages
        written = min((stages.index(stage) for stage, _ in writes_to(self.kernel, read.slot)), default=0)
        is_late = self.is_current(read.slot) and reader in stages[written + 1 :]
        self.images[image] = max(self.images.get(image, 2), 2 + is_late)

    def _final_stages(self, carry: Carry) -> list[Stage]:
        """Each element is stored by the unit that wrote it, which has it in a register."""
        writes = writes_to(self.kernel, carry.following)
        if not carry.finals:
            return []
        if any(self._as_register(stage, write) is None for stage, write in writes):
            return [Stage(carry.unit, (), (), carry.finals)]
        return [
            Stage(
                stage.unit,
                (),
                (),
                tuple(s.rewritten(Rewriter({carry.unit: write.unit})) for s in carry.finals),
            )
            for stage, write in writes
        ]
