"""Writes the addresses of replicas. The text uses the emitter's variables `shared` and `own_share`."""

from dataclasses import dataclass

from recurro.engines.cuda.recurrence.schedule.layout import SharedLayout
from recurro.engines.cuda.recurrence.schedule.schedule import WORD_BYTES, GpuSchedule
from recurro.engines.cuda.recurrence.schedule.slots import Feed, Replica, StepSlots, width_of
from recurro.engines.cuda.writer import type_name
from recurro.ir.dtype import DType
from recurro.lower.kernels import Product
from recurro.lower.scalar import Read, Slot


@dataclass(frozen=True)
class Replicas:
    """Finds the elements of a block's replicas in its shared memory.

    Step t writes version t + 1 of a replica. Version 0 of a carry is its initial value.
    """

    slots: StepSlots
    schedule: GpuSchedule
    layout: SharedLayout

    def version_read(self, slot: Slot, step: str) -> str:
        return step if self.slots.is_current(slot) or isinstance(slot, Feed) else f"{step} + 1"

    def start(self, replica: Replica, tile: str, version: str) -> str:
        """The offset in `shared` of one tile."""
        copy = f"u32({version}) % {self.layout.copies[replica]}"
        stride = self.layout.replica_strides[replica]
        return f"({self.layout.replicas[replica]} + ({copy} * {self.schedule.tiles} + {tile}) * {stride})"

    def split_tile(self, product: Product, tile: str, step: str) -> str:
        """The `SplitTile` that has a product's operand."""
        schedule, operand = self.schedule, self.slots.operands[product]
        copy = tile if schedule.has_couriers else f"u32(({step}) * {schedule.tiles} + {tile})"
        first, size = self.layout.split_tiles[product], schedule.split_bytes(operand)
        start = f"{first} + {copy} % {schedule.split_copies} * {size}"
        return f"SplitTile<{schedule.rows}, {schedule.pitch(operand) // 4}>{{(Word*)(shared + {start})}}"

    def offset(self, replica: Replica, row: str, unit: str) -> str:
        """The offset of an element within its tile."""
        if replica.kind == "totals":
            return f"(({unit}) * {self.schedule.rows} + {row}) * {replica.dtype.itemsize}"
        if self.schedule.is_in_words(replica):
            size = replica.dtype.itemsize
            if self.schedule.is_grouped:  # A thread gets the sums of two neighbours, and has rows 4 apart.
                row = f"(({row}) / 8 * 8 + ({row}) % 4 * 2 + ({row}) % 8 / 4)"
            word = f"{unit} / {WORD_BYTES // size} * {self.schedule.word_pitch(replica)} + {row}"
            return f"(({word}) * {WORD_BYTES} + {unit} % {WORD_BYTES // size} * {size})"
        return f"({row} * {self.schedule.pitch(replica)} + {unit}) * {replica.dtype.itemsize}"

    def share(self, replica: Replica, section: str, gate: str) -> str:
        """The offset within a tile of one sum for a thread's cells, which lie together."""
        size = self.schedule.units * self.schedule.rows * replica.dtype.itemsize
        return f"own_share + {section} * {width_of(replica.slot) * size} + {gate} * {size}"

    def converted(self, replica: Replica, value: str) -> str:
        is_byte = self.schedule.is_in_words(replica) and replica.dtype is DType.U16
        return f"u16(u8({value}))" if is_byte else f"convert<{type_name(replica.dtype)}>({value})"

    def read(self, replica: Replica, read: Read, tile: str, step: str, row: str, unit: str) -> str:
        """The element that is read, in the version that it has at `step`."""
        return self.element(
            replica, tile, self.version_read(read.slot, step), self.offset(replica, row, unit)
        )

    def element(self, replica: Replica, tile: str, version: str, offset: str) -> str:
        return f"*({type_name(replica.dtype)}*)(shared + {self.start(replica, tile, version)} + {offset})"
