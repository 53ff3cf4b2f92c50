"""Calls the function of an earlier kernel for one of the same form, so that it is not written again."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from recurro.engines.cpu.kernel.frame import Argument, Frame, KernelCall
from recurro.lower.kernels import Map, relocated
from recurro.lower.scalar import Buffer


class WrittenKernel(NamedTuple):
    """What a kernel's emitter has left in its frame, and how it has described the schedule."""

    #: Its buffers with their origins, as `form_of` gives them.
    origins: Mapping[Buffer, int]
    call: KernelCall
    packings: Sequence[tuple[Map, Buffer]]
    anchored: Collection[Buffer]
    note: str

    def serves(self, origins: Mapping[Buffer, int]) -> bool:
        """Whether its function is right for a kernel of its form with these origins."""
        pairs = zip(self.origins.items(), origins.values(), strict=True)
        return all(own == other or buffer not in self.anchored for (buffer, own), other in pairs)

    def repeat(self, frame: Frame, origins: Mapping[Buffer, int]) -> None:
        """Gives a new frame the same call on other memory, and packs its weights in the same way."""
        places = dict(zip(self.origins, origins, strict=True))
        shifts = {old: origins[new] - self.origins[old] for old, new in places.items()}

        def moved(buffer: Buffer) -> Buffer:
            """One that is not the kernel's was made by its emitter."""
            return places.get(buffer) or places.setdefault(buffer, replace(buffer))

        for packing, packed in self.packings:
            places[packed] = frame.packed(relocated(packing, lambda x, at: (moved(x), at + shifts.get(x, 0))))
        arguments: dict[Argument, int] = {
            moved(x) if isinstance(x, Buffer) else x: n for x, n in self.call.arguments.items()
        }
        ahead: dict[Argument, int] = {
            places[x]: shift * x.dtype.itemsize for x, shift in shifts.items() if shift
        }
        frame.call = replace(self.call, arguments=arguments, shifts=ahead)
