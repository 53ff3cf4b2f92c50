"""Calls the function of an earlier kernel for one of the same form, so that it is not written again."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from recurro.engines.cpu.kernel.frame import Alias, Argument, Frame, KernelCall
from recurro.lower.kernels import Map, relocated
from recurro.lower.scalar import Buffer


class WrittenKernel(NamedTuple):
    """What a kernel's emitter has left in its frame, and how it has described the schedule."""

    #: In the order of `form_of`.
    buffers: Sequence[Buffer]
    call: KernelCall
    packings: Sequence[tuple[Map, Buffer]]
    note: str

    def repeat(self, frame: Frame, buffers: Sequence[Buffer]) -> None:
        """Gives a new frame the same call on other buffers, and packs their weights in the same way."""
        places = dict(zip(self.buffers, buffers, strict=True))

        def moved(buffer: Buffer) -> Buffer:
            """One that is not the kernel's was made by its emitter."""
            if buffer not in places:
                places[buffer] = (
                    replace(buffer, of=places[buffer.of]) if isinstance(buffer, Alias) else replace(buffer)
                )
            return places[buffer]

        for packing, packed in self.packings:
            places[packed] = frame.packed(relocated(packing, lambda buffer, at: (moved(buffer), at)))
        arguments: dict[Argument, int] = {
            moved(x) if isinstance(x, Buffer) else x: n for x, n in self.call.arguments.items()
        }
        frame.call = replace(self.call, arguments=arguments)
