"""Passes a call's arrays through its scratch memory, so that one graph serves wherever they lie.

A graph is tied to addresses, and those of a signal's frames and of new outputs seldom recur. So the arrays
that have been seen to move get slots in the scratch memory. One launch before the graph copies in the inputs,
and notes the outputs' addresses there. The graph ends by copying the outputs to those addresses.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from recurro.ir.dtype import Array
from recurro.runtime.cuda.commands import Geometry
from recurro.runtime.cuda.driver.device import Device
from recurro.runtime.cuda.driver.handles import Function
from recurro.runtime.cuda.memory.arrays import StreamWork
from recurro.runtime.cuda.replay import ALIGNMENT, offsets_of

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
        *starts, self.bytes = offsets_of([ALIGNMENT + sizes[n] for n in moving])
        self._starts = {n: start + ALIGNMENT for n, start in zip(moving, starts, strict=True)}
        self._inward = self._copies(sorted(moving), is_outward=False)
        self._outward = self._copies([n for n in moving if n >= input_count], is_outward=True)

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

    def copy_out(self, device: Device, scratch: int, stream: int) -> None:
        for blocks, fixed, _ in self._outward:
            device.launch(_kernel(device), blocks, (scratch, *fixed, *[0] * _ARRAYS), stream)

    def _copies(self, ports: Sequence[int], is_outward: bool) -> list[_Copy]:
        copies: list[_Copy] = []
        for group in (ports[n : n + _ARRAYS] for n in range(0, len(ports), _ARRAYS)):
            copied = [n for n in group if is_outward or n < self._input_count]
            share = -(-max((self._sizes[n] for n in copied), default=1) // _BLOCK_BYTES)
            full = [*group, *[group[0]] * (_ARRAYS - len(group))]
            slots = (self._starts[n] << 32 | self._sizes[n] for n in full)
            fixed = (-1 if is_outward else len(copied), share, *slots)
            copies.append((share * len(group), fixed, itemgetter(*full)))
        return copies


class HostCopies:
    """The `arrays` of one call that lie on the host, by their ports. They take `bytes` of scratch memory.

    If the call `is_awaited`, they need not have been read when it has been queued.
    """

    def __init__(
        self,
        work: StreamWork,
        arrays: Mapping[int, Array],
        sizes: Sequence[int],
        input_count: int,
        is_awaited: bool,
    ) -> None:
        self._work, self._arrays, self._input_count, self._is_awaited = work, arrays, input_count, is_awaited
        *self._starts, self.bytes = offsets_of([sizes[n] for n in arrays])

    def copy_in(self, places: list[int], scratch: int) -> None:
        """Also puts their addresses for the kernels into `places`."""
        for (n, array), start in zip(self._arrays.items(), self._starts, strict=True):
            places[n] = scratch + start
            if n < self._input_count:
                self._work.upload(places[n], array, self._is_awaited)

    def copy_out(self, device: Device, places: Sequence[int]) -> None:
        for n, array in self._arrays.items():
            if n >= self._input_count:
                device.download(array, places[n], self._work.stream)


@functools.cache
def _kernel(device: Device) -> Function:
    slots, arrays = ([f"{name}{n}" for n in range(_ARRAYS)] for name in ("slot", "array"))
    parameters = ", ".join(f"i64 {name}" for name in ("scratch", "inputs", "share", *slots, *arrays))
    source = f"""#include <copies.cuh>
        extern "C" __global__ void copies({parameters}) {{
          copy_each<{_ARRAYS}>(inputs, share, scratch, {{{", ".join(slots)}}}, {{{", ".join(arrays)}}});
        }}"""
    return device.load(source, "copies", Geometry(_THREADS))
