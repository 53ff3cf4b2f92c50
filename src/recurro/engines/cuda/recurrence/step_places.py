"""The buffers that hold a recurrence's slots between the kernels of its steps."""

from collections.abc import Container, Iterator
from dataclasses import replace

from recurro.engines.cuda.context import HALVES
from recurro.engines.cuda.contraction.bulk.tile_order import EIGHT, Tiled, TileOrder, held_as, stage_depth
from recurro.engines.cuda.contraction.matrices import pitch_for
from recurro.engines.cuda.packing import zero
from recurro.engines.cuda.scalars import guarded
from recurro.ir.dims import Dim, ceil_divide
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map, Recurrence, Stage, Store
from recurro.lower.offsets import flat, points
from recurro.lower.scalar import (
    Buffer,
    Load,
    Read,
    Rewriter,
    Scalar,
    Slot,
    extent,
    moving,
    new_axis,
    position,
    walk,
)
from recurro.lower.views import converted


class StepPlaces:
    """A slot is kept in each form that is read: as it is, as an operand of 16 bits, and in tile order.

    The last is for the products of the `bulk` stages. A carry has two copies, which the steps take in turn.
    If the loop `is_rotated`, what its first stage writes has one more. A slot of which each thread reads only
    the element that it then writes needs only one.
    """

    def __init__(
        self, kernel: Recurrence, cores: DType | None, bulk: Container[Stage], is_rotated: bool
    ) -> None:
        self._kernel, self._cores = kernel, cores
        self._current = {carry.following: carry.current for carry in kernel.carries}
        self._early = {self._home(x.slot) for x in kernel.stages[0].writes} if is_rotated else set()
        self._buffers: dict[tuple[Slot, DType | None], Buffer] = {}
        #: The forms of each slot: a dtype, or None for tile order.
        self._forms: dict[Slot, dict[DType | None, None]] = {x.current: {} for x in kernel.carries}
        self._operands: set[Slot] = set()
        self._shared: set[Slot] = set()
        written: set[Slot] = set()
        #: What a rotated step takes from registers, where it would else load it.
        handed = {self._home(x.slot) for x in kernel.stages[-1].writes} if is_rotated else set()
        at_ends = {x.current for x in kernel.carries if x.finals}
        for stage in kernel.stages:
            for slot in (self._home(x.operand.slot) for x in stage.products if isinstance(x.operand, Read)):
                # A split product may need its operand as it is, too.
                forms = [None] * (stage in bulk) + [self._operand_type(slot)] * (
                    stage not in bulk or not cores
                )
                self._forms.setdefault(slot, {}).update(dict.fromkeys(forms))
                self._operands.add(slot)
            for x in (x for x in walk(replace(stage, products=()).scalars) if isinstance(x, Read)):
                if (slot := self._home(x.slot)) in handed and stage is kernel.stages[0]:
                    at_ends.add(slot)
                else:
                    self._forms.setdefault(slot, {})[slot.dtype] = None
                is_stale = x.slot in self._current.values() and slot in written
                self._shared |= {slot} if is_stale or not _is_own(stage, slot, x.unit) else set()
            written |= {self._home(x.slot) for x in stage.writes}
            self._shared |= {self._home(x.slot) for x in stage.writes if not _is_own(stage, x.slot, x.unit)}
        #: The carries that are loaded as they are only before the first step or after the last.
        self._rare = {x for x in at_ends if x.dtype not in self._forms[x]}
        for slot in self._rare:
            self._forms[slot][slot.dtype] = None

    def stores(self, slot: Slot, unit: Dim, value: Scalar, step: Dim) -> Iterator[Store]:
        home, rounded = self._home(slot), converted(value, slot.dtype)
        for form in self._forms.get(home, ()):
            buffer, offsets = self._locate(slot, form, unit, step)
            is_rare = form is slot.dtype and home in self._rare and slot is not home
            for offset, part in zip(
                offsets, [rounded] if form else held_as(rounded, self._cores), strict=True
            ):
                store = Store(buffer, offset, part)
                yield guarded(store, step - self._kernel.time.high) if is_rare else store

    def operand(self, read: Read, step: Dim) -> Scalar:
        form = self._operand_type(read.slot)
        return self._load(read, form if form in self._forms[self._home(read.slot)] else None, step)

    def tiled(self, slot: Slot, step: Dim) -> Tiled:
        buffer, (offset, *_) = self._locate(slot, None, 0, step)
        return Tiled(buffer, Rewriter({self._kernel.row: 0}).index(offset), self._order(slot))

    def rewriter(self, step: Dim, given: dict[Scalar, Scalar] | None = None) -> Rewriter:
        """A rewriter that turns each read of a slot into a load from its buffer, unless it is `given`."""

        def loaded(x: Scalar) -> Scalar:
            return self._load(x, x.slot.dtype, step) if isinstance(x, Read) else x

        return Rewriter(replace=loaded, given=given)

    def paddings(self) -> Iterator[Map]:
        """The maps that fill the last stage of each operand in tile order with zeros."""
        for slot in (slot for slot, forms in self._forms.items() if None in forms):
            if spare := -slot.width % stage_depth(self._cores):
                copy, k = new_axis("copy", self._copies(slot, None)), new_axis("spare", spare)
                buffer, offsets = self._locate(slot, None, slot.width + position(k), position(copy))
                axes = moving(copy, self._kernel.group, self._kernel.row, k)
                yield Map(axes, tuple(Store(buffer, offset, zero(buffer.dtype)) for offset in offsets))

    def _load(self, read: Read, form: DType | None, step: Dim) -> Load:
        buffer, (offset,) = self._locate(read.slot, form, read.unit, step)
        return Load(buffer, offset)

    def _home(self, slot: Slot) -> Slot:
        return self._current.get(slot, slot)

    def _operand_type(self, slot: Slot) -> DType:
        return self._cores if self._cores and self._cores in HALVES else slot.dtype

    def _order(self, slot: Slot) -> TileOrder:
        return TileOrder(ceil_divide(extent(self._kernel.row), EIGHT) * EIGHT, slot.width, self._cores)

    def _copies(self, home: Slot, form: DType | None) -> int:
        if home not in self._shared and (
            home not in self._operands or form not in (None, self._operand_type(home))
        ):
            return 1
        return 1 + (home in self._current.values()) + (home in self._early)

    def _locate(self, slot: Slot, form: DType | None, unit: Dim, step: Dim) -> tuple[Buffer, list[Dim]]:
        """The buffer of a form, and the offsets of an element's parts."""
        home, group, row = self._home(slot), self._kernel.group, self._kernel.row
        if form is None:
            order = self._order(slot)
            dtype, size = order.dtype, extent(group) * order.size
            offsets = [position(group) * order.size + x for x in order.offsets(position(row), unit)]
        else:
            # The rows of an operand start at whole words.
            pitch = pitch_for(slot.width, form) if home in self._operands else slot.width
            dtype, size, offsets = form, points((group, row)) * pitch, [flat((group, row)) * pitch + unit]
        copies = self._copies(home, form)
        buffer = self._buffers.setdefault((home, form), Buffer(dtype, copies * size))
        return buffer, [(step + (slot is not home)) % copies * size + x for x in offsets]


def _is_own(stage: Stage, slot: Slot, unit: Dim) -> bool:
    return unit == position(stage.unit) and slot.width == extent(stage.unit)
