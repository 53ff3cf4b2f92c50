"""Gives each of a block's buffers a home: registers, shared memory, or if neither has room, global memory."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from recurro.engines.cuda.block.layouts import SWIZZLE_BYTES
from recurro.engines.cuda.block.spread import GROUP
from recurro.engines.cuda.block.steps import Copy, most_points
from recurro.engines.cuda.block.tasks import Barrier, Part, Passes, Task, tasks_in
from recurro.lower.scalar import Buffer

#: The first and the last moment at which a buffer is needed.
Lives: TypeAlias = dict[Buffer, tuple[int, int]]


def _moments(
    parts: Sequence[Part], around: frozenset[Buffer] = frozenset()
) -> list[tuple[Part, set[Buffer]]]:
    """Each task and barrier in order, with its buffers. A loop's two ends have those that outlive a pass."""
    users = Counter(buffer for part in parts for buffer in part.loads | part.stores)
    moments: list[tuple[Part, set[Buffer]]] = []
    for part in parts:
        touched = set(part.loads | part.stores)
        if isinstance(part, Passes):
            lasting = {x for x in touched if users[x] > 1 or x in around}
            moments += [(part, lasting), *_moments(part.parts, frozenset(lasting)), (part, lasting)]
        else:
            moments.append((part, touched))
    return moments


def _lives(moments: Sequence[set[Buffer]], order: Collection[Buffer]) -> Lives:
    lives: Lives = {}
    for n, buffers in enumerate(moments):
        lives |= {buffer: (lives.get(buffer, (n, n))[0], n) for buffer in buffers}
    return {buffer: lives[buffer] for buffer in order if buffer in lives}


def _evict(
    lives: Lives, sizes: Mapping[Buffer, int], extra: Sequence[int], limit: int, uses: Counter[Buffer]
) -> int:
    """Drops buffers from `lives` until no moment needs more than `limit`. Gives the greatest need."""
    while True:
        needs = list(extra)
        for buffer, (first, last) in lives.items():
            needs[first : last + 1] = [need + sizes[buffer] for need in needs[first : last + 1]]
        worst = max(range(len(needs)), key=needs.__getitem__)
        live = [buffer for buffer, (first, last) in lives.items() if first <= worst <= last]
        if needs[worst] <= limit or not live:
            return needs[worst]
        del lives[max(live, key=lambda x: sizes[x] * (lives[x][1] - lives[x][0] + 1) / uses[x])]


def _uses(parts: Sequence[Part]) -> Counter[Buffer]:
    """Several warps read each element of a factor, so that counts several times."""
    tasks = list(tasks_in(parts))
    factors = [x.buffer for task in tasks for term in task.terms for x in (term.left, term.right)]
    return Counter([*(x for task in tasks for x in (*task.loads, *task.stores)), *factors * GROUP])


def words_of(private: Mapping[Buffer, int]) -> dict[Buffer, int]:
    """The registers that each buffer takes of a thread."""
    return {x: -(-count * x.dtype.itemsize // 4) for x, count in private.items()}


def working_words(part: Part, words: Mapping[Buffer, int]) -> int:
    """The sums of a task, but for those that become a private buffer."""
    if not isinstance(part, Task) or isinstance(part.kernel, Copy):
        return 0
    sums = max(len({term.number for term in part.terms}), 1) * most_points(part.spread.turns)
    return max(sums - sum(words.get(x, 0) for x in part.stores), 0)


def in_registers(
    parts: Sequence[Part], private: Mapping[Buffer, int], limit: int
) -> tuple[dict[Buffer, int], int]:
    """Those of the `private` buffers that fit in so many registers of a thread, and how many are needed."""
    moments = _moments(parts)
    sizes = words_of(private)
    lives = _lives([buffers for _, buffers in moments], private)
    needed = _evict(lives, sizes, [working_words(part, sizes) for part, _ in moments], limit, _uses(parts))
    return {buffer: private[buffer] for buffer in lives}, needed


def in_shared_memory(parts: Sequence[Part], sizes: Mapping[Buffer, int], limit: int) -> dict[Buffer, int]:
    """The addresses of those buffers that fit. Two overlap only if a barrier lies between their uses.

    Couriers meet only some of the barriers, so their tiles overlap nothing.
    """
    phases: list[set[Buffer]] = [set()]
    for part, buffers in _moments(parts):
        if isinstance(part, Barrier):
            phases.append(set())
        phases[-1] |= buffers
    for phase in (phases[0], phases[-1]):
        phase.update(x for part in parts if isinstance(part, Passes) for x in part.rings)
    lives, uses, room = _lives(phases, sizes), _uses(parts), limit
    while True:
        needed = _evict(lives, sizes, [0] * len(phases), room, uses)
        addresses = _packed(lives, sizes)
        if all(address + sizes[buffer] <= limit for buffer, address in addresses.items()):
            return addresses
        room = needed - 1


def _packed(lives: Lives, sizes: Mapping[Buffer, int]) -> dict[Buffer, int]:
    """Gives each buffer the lowest address that is free, from the largest to the smallest."""
    addresses: dict[Buffer, int] = {}
    for buffer in sorted(lives, key=lambda x: (-sizes[x], lives[x][0] - lives[x][1])):
        first, last = lives[buffer]
        address, unit = 0, math.gcd(sizes[buffer], SWIZZLE_BYTES)
        for other in sorted(addresses, key=addresses.__getitem__):
            is_met = lives[other][0] <= last and first <= lives[other][1]
            if is_met and addresses[other] < address + sizes[buffer]:
                address = max(address, -(-(addresses[other] + sizes[other]) // unit) * unit)
        addresses[buffer] = address
    return addresses
