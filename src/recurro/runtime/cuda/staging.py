"""Passes a call's arrays through its scratch memory, so that one graph serves wherever they lie.

A graph is tied to addresses, and those of a signal's frames and of new outputs seldom recur. So the arrays
that have been seen to move are copied in by one launch, and out by another.
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from recurro.runtime.cuda.commands import Geometry
from recurro.runtime.cuda.driver.device import Device
from recurro.runtime.cuda.driver.handles import Function
from recurro.runtime.cuda.replay import offsets_of

#: One launch copies this many arrays. A block has that many threads, and is given about that many bytes.
_ARRAYS, _THREADS, _BLOCK_BYTES = 8, 256, 8192

#: One launch: its blocks, its fixed arguments, and what picks its arrays from the addresses of all the ports.
_Copy = tuple[int, tuple[int, ...], Callable[[Sequence[int]], Any]]


class StagedPorts:
    """The `moving` ports of the calls of one footprint, whose inputs and outputs have these `sizes` in bytes.

    The `watched` ones join them once they leave the `addresses` that they had. An array on the host has the
    address 0, and is not staged.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        input_count: int,
        watched: Sequence[int],
        addresses: Sequence[int],
        moving: Sequence[int] = (),
    ) -> None:
        self._sizes, self._input_count, self._watched, self._before = sizes, input_count, watched, addresses
        self._pick: Callable[[Sequence[int]], Any] = itemgetter(*watched) if watched else len
        self._picked = self._pick(addresses)
        #: `bytes` is the scratch memory that they take.
        *starts, self.bytes = offsets_of([sizes[n] for n in moving])
        self._starts = dict(zip(moving, starts, strict=True))
        self._inward = self._copies([n for n in moving if n < input_count], inward=True)
        self._outward = self._copies([n for n in moving if n >= input_count], inward=False)

    def after(self, addresses: Sequence[int]) -> "StagedPorts":
        """The ports to stage in a call whose arrays have these addresses."""
        if self._pick(addresses) == self._picked:
            return self
        moved = [n for n in self._watched if self._before[n] and addresses[n] not in (0, self._before[n])]
        watched = [n for n in self._watched if n not in moved]
        return StagedPorts(self._sizes, self._input_count, watched, addresses, [*self._starts, *moved])

    def copy_in(self, device: Device, addresses: Sequence[int], scratch: int, stream: int) -> list[int]:
        """Gives the ports' addresses for the kernels."""
        for blocks, fixed, pick in self._inward:
            device.launch(_kernel(device), blocks, (scratch, *fixed, *pick(addresses)), stream)
        places = [*addresses]
        for n, start in self._starts.items():
            places[n] = scratch + start
        return places

    def copy_out(self, device: Device, addresses: Sequence[int], scratch: int, stream: int) -> None:
        for blocks, fixed, pick in self._outward:
            device.launch(_kernel(device), blocks, (scratch, *fixed, *pick(addresses)), stream)

    def _copies(self, ports: Sequence[int], inward: bool) -> list[_Copy]:
        copies: list[_Copy] = []
        for group in (ports[n : n + _ARRAYS] for n in range(0, len(ports), _ARRAYS)):
            share = -(-max(self._sizes[n] for n in group) // _BLOCK_BYTES)
            full = [*group, *[group[0]] * (_ARRAYS - len(group))]
            slots = (self._starts[n] << 32 | self._sizes[n] for n in full)
            copies.append((share * len(group), (inward, share, *slots), itemgetter(*full)))
        return copies


@functools.cache
def _kernel(device: Device) -> Function:
    slots, arrays = ([f"{name}{n}" for n in range(_ARRAYS)] for name in ("slot", "array"))
    parameters = ", ".join(f"i64 {name}" for name in ("scratch", "inward", "share", *slots, *arrays))
    source = f"""#include <copies.cuh>
        extern "C" __global__ void copies({parameters}) {{
          copy_each<{_ARRAYS}>(inward, share, scratch, {{{", ".join(slots)}}}, {{{", ".join(arrays)}}});
        }}"""
    return device.load(source, "copies", Geometry(_THREADS))
