"""Decides where each value of a step lives.

Every stage spreads its units over the threads in the same way. So a value that is read by the unit that wrote
it stays in a register. Any other is put in an image: each block's copy of the whole slot, for a tile of rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

from recurro.ir.dims import Dim, Symbol, substitute, symbols_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Carry, Product, Recurrence, Stage, Store, Write, sums_of
from recurro.lower.scalar import Fold, Read, Rewriter, Slot, extent, new_axis, walk

#: The units of a 16-bit image that lie together, which are those of one warp.
CHUNK = 8


class Register(NamedTuple):
    """The element `unit` of a slot, in terms of `own_axis(width)`, held by each of `width` units."""

    slot: Slot
    width: int
    unit: Dim


@dataclass(frozen=True)
class Image:
    slot: Slot
    dtype: DType


def width_of(axis: Symbol) -> int:
    width = extent(axis)
    assert isinstance(width, int)
    return width


def own_axis(width: int) -> Symbol:
    return new_axis("own", width)


def is_replicated(stage: Stage) -> bool:
    """A reduction along the row is done by every block for itself, a warp to a row, and needs no exchange."""
    has_fold = any(isinstance(x, Fold) for x in walk(stage.scalars))
    return extent(stage.unit) == 1 and not stage.products and has_fold


def writes_to(kernel: Recurrence, slot: Slot) -> list[tuple[Stage, Write]]:
    slot = next((carry.following for carry in kernel.carries if carry.current is slot), slot)
    return [(stage, write) for stage in kernel.stages for write in stage.writes if write.slot is slot]


class Slots:
    """A carry's two slots share their registers' names and their images, which are known by `following`.

    With `cores`, the operands of products are images of that type.
    """

    def __init__(self, kernel: Recurrence, cores: DType | None) -> None:
        self.kernel, self.cores = kernel, cores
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
        self.operands = {p: self._operand(stage, p) for stage in kernel.stages for p in stage.products}
        #: How many steps' worth of each image there is room for.
        self.images: dict[Image, int] = {}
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

    def is_current(self, slot: Slot) -> bool:
        return slot in self._following

    def is_early(self, stage: Stage, product: Product) -> bool:
        """Whether its operand is there before the exchange that the stage waits for."""
        awaited = self.sent[self.kernel.stages[self.kernel.stages.index(stage) - 1]]
        return bool(awaited) and all(image.slot is not self.operands[product].slot for _, image in awaited)

    def register(self, stage: Stage, access: Read | Write) -> Register | None:
        register = self._as_register(stage, access)
        return register if register in self.registers else None

    def image(self, read: Read) -> Image:
        """Blocks send each other nothing narrower than 4 bytes."""
        dtype = read.dtype if read.dtype.itemsize >= 4 else DType.I32
        return Image(self._following.get(read.slot, read.slot), dtype)

    def _as_register(self, stage: Stage, access: Read | Write) -> Register | None:
        if stage in self.replicated or not symbols_of(access.unit) <= {stage.unit}:
            return None
        width = width_of(stage.unit)
        unit = substitute(access.unit, {stage.unit: own_axis(width).dim})
        return Register(self._following.get(access.slot, access.slot), width, unit)

    def _operand(self, stage: Stage, product: Product) -> Image:
        assert isinstance(product.operand, Read)
        dtype = next(total.dtype for total in sums_of(stage.scalars) if total.number in product.weights)
        return Image(self.image(product.operand).slot, self.cores or dtype)

    def _add(self, image: Image, reader: Stage, read: Read) -> None:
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
