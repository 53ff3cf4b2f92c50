"""Spells the addresses of images. The text uses the emitter's variables `shared` and `own_share`."""

from dataclasses import dataclass

from recurro.engines.cuda.recurrence.schedule.layout import SharedLayout
from recurro.engines.cuda.recurrence.schedule.schedule import WORD_BYTES, GpuSchedule
from recurro.engines.cuda.recurrence.schedule.slots import Replica, StepSlots
from recurro.engines.cuda.writer import type_name
from recurro.lower.scalar import Slot


@dataclass(frozen=True)
class Images:
    """Step t writes version t + 1 of an image. Version 0 of a carry is its initial value."""

    slots: StepSlots
    schedule: GpuSchedule
    layout: SharedLayout

    def version_read(self, slot: Slot, step: str) -> str:
        return step if self.slots.is_current(slot) else f"{step} + 1"

    def start(self, image: Replica, tile: str, version: str) -> str:
        """The offset in `shared` of one tile."""
        copy = f"u32({version}) % {self.slots.images[image]}"
        stride = self.layout.image_strides[image]
        return f"({self.layout.images[image]} + ({copy} * {self.schedule.tiles} + {tile}) * {stride})"

    def offset(self, image: Replica, row: str, unit: str) -> str:
        """The offset of an element within its tile."""
        if image.kind == "totals":
            return f"(({unit}) * {self.schedule.rows} + {row}) * {image.dtype.itemsize}"
        if self.schedule.is_in_words(image):
            size = image.dtype.itemsize
            word = f"{unit} / {WORD_BYTES // size} * {self.schedule.rows} + {row}"
            return f"(({word}) * {WORD_BYTES} + {unit} % {WORD_BYTES // size} * {size})"
        return f"({row} * {self.schedule.pitch(image)} + {unit}) * {image.dtype.itemsize}"

    def share(self, image: Replica, section: str, gate: str) -> str:
        """The offset within a tile of one sum for a thread's cells, which lie together."""
        size = self.schedule.units * self.schedule.rows * image.dtype.itemsize
        return f"own_share + {section} * {image.slot.width * size} + {gate} * {size}"

    def converted(self, image: Replica, value: str) -> str:
        is_byte = self.schedule.is_in_words(image) and not image.dtype.is_float
        return f"u16(u8({value}))" if is_byte else f"convert<{type_name(image.dtype)}>({value})"

    def element(self, image: Replica, tile: str, version: str, offset: str) -> str:
        return f"*({type_name(image.dtype)}*)(shared + {self.start(image, tile, version)} + {offset})"
