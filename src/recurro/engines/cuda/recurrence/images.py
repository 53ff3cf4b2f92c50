"""Spells the addresses of images. The text uses the emitter's variable `shared`."""

from dataclasses import dataclass

from recurro.engines.cuda.recurrence.layout import Layout
from recurro.engines.cuda.recurrence.schedule import WORD_BYTES, Schedule
from recurro.engines.cuda.recurrence.slots import Image, Slots
from recurro.engines.cuda.writer import type_name
from recurro.lower.scalar import Slot


@dataclass(frozen=True)
class Images:
    """Step t writes version t + 1 of an image. Version 0 of a carry is its initial value."""

    slots: Slots
    schedule: Schedule
    layout: Layout

    def version_read(self, slot: Slot, step: str) -> str:
        return step if self.slots.is_current(slot) else f"{step} + 1"

    def start(self, image: Image, tile: str, version: str) -> str:
        """The offset in `shared` of one tile."""
        copy = f"u32({version}) % {self.slots.images[image]}"
        stride = self.layout.image_strides[image]
        return f"({self.layout.images[image]} + ({copy} * {self.schedule.tiles} + {tile}) * {stride})"

    def offset(self, image: Image, row: str, unit: str) -> str:
        """The offset of an element within its tile."""
        if image.dtype is self.schedule.cores:
            size = image.dtype.itemsize
            word = f"{unit} / {WORD_BYTES // size} * {self.schedule.rows} + {row}"
            return f"(({word}) * {WORD_BYTES} + {unit} % {WORD_BYTES // size} * {size})"
        return f"({row} * {self.schedule.pitch(image)} + {unit}) * {image.dtype.itemsize}"

    def element(self, image: Image, tile: str, version: str, offset: str) -> str:
        return f"*({type_name(image.dtype)}*)(shared + {self.start(image, tile, version)} + {offset})"
