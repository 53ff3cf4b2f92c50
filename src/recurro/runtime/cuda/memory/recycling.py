"""Hands the blocks that only the legacy stream has used from one owner straight to the next.

They are in order for that stream's next work. That spares the driver two calls for each array, and gives a
call's scratch memory a steady address.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from recurro.runtime.cuda.driver.device import LEGACY_NUMBER, LEGACY_STREAM
from recurro.runtime.cuda.driver.handles import Allocation

#: No larger block is recycled.
RECYCLED_BYTES = 32 << 20
#: When a new block is needed while the idle ones have this size, they are all given up.
_MOST_IDLE_BYTES = 256 << 20
_LEGACY_ALONE = frozenset({LEGACY_NUMBER})


class _Tenancy(weakref.ref[Any]):
    """A reference to the owner of a block. When that dies, a method of `list` puts it among the idle ones."""

    block: Allocation | None = None


def kind_of(size: int, is_scratch: bool = False) -> int:
    """Blocks of one kind serve each other. It is their size, rounded up by at most an eighth, and a bit."""
    shift = max(size.bit_length() - 4, 9)
    return ((max(size, 1) - 1 >> shift) + 1 << shift) + is_scratch


class Recycler:
    """The recycled blocks of one GPU. Threads may share it. It puts those that it gives up in `abandoned`."""

    def __init__(self, abandoned: dict[Allocation, None]) -> None:
        self._abandoned = abandoned
        self._tenancies: dict[Allocation, _Tenancy] = {}
        self._idle: defaultdict[int, list[_Tenancy]] = defaultdict(list)

    def take(self, owner: object, kind: int, allocate: Callable[[Allocation, int], int]) -> Allocation:
        """A block for as long as `owner` lives. `allocate` gives memory to a new one.

        No call comes between a block's leaving one place and its reaching the next, so Ctrl-C loses none.
        """
        idle = self._idle[kind]
        tenancy = _Tenancy(owner, idle.append)
        while idle:
            try:
                [last] = map(list.pop, [idle])
            except IndexError:  # Another thread took it.
                break
            if (block := last.block) is None:
                continue
            if block.users == _LEGACY_ALONE and block.address:
                tenancy.block, self._tenancies[block] = block, tenancy
                return block
            self._abandoned[block] = None
            del self._tenancies[block]
        if sum(size * len(blocks) for size, blocks in self._idle.copy().items()) > _MOST_IDLE_BYTES:
            self.abandon_idle()
        block = Allocation(kind & ~1, LEGACY_NUMBER)
        tenancy.block, self._tenancies[block], block.written = block, tenancy, LEGACY_STREAM
        block.address = allocate(block, LEGACY_STREAM)
        return block

    def has(self, block: Allocation) -> bool:
        return block in self._tenancies

    def abandon_idle(self) -> None:
        for idle in self._idle.copy().values():
            while idle:
                try:
                    [last] = map(list.pop, [idle])
                except IndexError:
                    break
                if last.block is not None:
                    self._abandoned[last.block] = None
                    del self._tenancies[last.block]
