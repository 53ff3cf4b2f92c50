"""Gives a GPU's memory to arrays, and takes it back once every stream that used it is done.

A caller may destroy its stream as soon as a call returns, so no handle is kept. Streams go by their numbers,
which are never reused, and a dead array's memory waits until each of its streams is given to a call again.
If too much piles up, one wait for the whole GPU frees it all.
"""

from collections.abc import Callable

from recurro.errors import DeviceError
from recurro.runtime.cuda.driver.device import LEGACY_NUMBER, LEGACY_STREAM, Device
from recurro.runtime.cuda.driver.handles import Allocation
from recurro.runtime.cuda.driver.leftovers import Leftovers
from recurro.runtime.cuda.memory.recycling import RECYCLED_BYTES, Recycler, kind_of
from recurro.runtime.interrupts import Lock

_MOST_WAITING_BLOCKS, _MOST_WAITING_BYTES = 256, 1 << 30


class Lease:
    """Memory from the pool is held for as long as one of these lives."""


class GpuMemory:
    """The pool memory of one GPU's arrays. Threads may share it, and use it inside `Device.current`."""

    def __init__(self, device: Device) -> None:
        self._device, self._lock = device, Lock()
        self._dead = Leftovers[Allocation]()
        self._waiting: dict[Allocation, None] = {}
        self._recycler = Recycler(self._waiting)

    def recycled(self, owner: object, kind: int) -> Allocation:
        """A block of that kind for work on the legacy stream. It is held while `owner` lives."""
        if self._waiting:
            self.collect(LEGACY_STREAM, LEGACY_NUMBER)
        return self._recycler.take(owner, kind, self._allocate)

    def block(
        self,
        owner: object,
        size: int,
        stream: int,
        number: int | None,
        is_scratch: bool = False,
        is_rare: bool = False,
    ) -> Allocation:
        """A block for work on `stream`, which has that number. It is held while `owner` lives."""
        if number == LEGACY_NUMBER and size <= RECYCLED_BYTES and not is_rare:
            return self.recycled(owner, kind_of(size, is_scratch))
        block = Allocation(size, number, is_rare)
        block.written = LEGACY_STREAM if number == LEGACY_NUMBER else None
        if number is not None:  # Or else the graph that is being captured owns it.
            self._dead.watch(owner, block)
        block.address = self._allocate(block, stream)
        return block

    def release(self, block: Allocation, stream: int) -> None:
        """Frees a block that only `stream` has used, unless it is recycled once its owner has died."""
        if not self._recycler.has(block):
            self._device.free(block, stream)

    def collect(self, stream: int, number: int) -> None:
        """Strikes a stream from the dead blocks, and frees those that wait for nothing but it, their home."""
        if not self._gather():
            return
        device = self._device
        with self._lock:
            for block in [block for block in self._waiting.copy() if number in block.users]:
                if number != block.home:
                    block.marks.append(device.mark(stream))
                    block.users.discard(number)
                elif len(block.users) == 1:
                    for mark in block.marks:
                        device.follow(mark, stream)
                    self._free(block, stream)
            sizes = [block.size for block in self._waiting.copy()]
        if len(sizes) > _MOST_WAITING_BLOCKS or sum(sizes) > _MOST_WAITING_BYTES:
            self.reclaim(device.drain)

    def reclaim(self, wait_for_all: Callable[[], None]) -> bool:
        """Frees all the dead blocks, after calling `wait_for_all`. It says whether there were any."""
        self._recycler.abandon_idle()
        if not self._gather():
            return False
        blocks, stream = list(self._waiting.copy()), self._device.own_stream.handle
        wait_for_all()
        with self._lock:
            for block in blocks:
                self._free(block, stream)
        self._device.wait(stream)
        return True

    def _allocate(self, block: Allocation, stream: int) -> int:
        device = self._device
        if block.home is None:
            return device.allocate(block, stream)
        self.collect(stream, block.home)
        try:
            return device.allocate(block, stream)
        except DeviceError:
            if not self.reclaim(device.wait_for_all):
                raise
        return device.allocate(block, stream)

    def _gather(self) -> bool:
        """Whether any dead block waits."""
        while True:  # With `take` in its condition, the jump back could lose a block to Ctrl-C.
            if (block := self._dead.take()) is None:
                return bool(self._waiting)
            if block.pointer is not None:
                self._waiting[block] = None

    def _free(self, block: Allocation, stream: int) -> None:
        self._device.free(block, stream)
        self._waiting.pop(block, None)


_memories: dict[Device, GpuMemory] = {}


def memory_of(device: Device) -> GpuMemory:
    return _memories.get(device) or _memories.setdefault(device, GpuMemory(device))
