"""Orders the tasks of a block without loops so that their buffers fit in a given room.

A search first finds an order whose greatest need is small. Each task then comes as early as the room allows.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from recurro.engines.cuda.block.memory import words_of, working_words
from recurro.engines.cuda.block.phases import TouchedBuffers
from recurro.engines.cuda.block.tasks import Barrier, Part, Task
from recurro.lower.scalar import Buffer

#: The search keeps this many orders of each length.
_BEAM = 16


class Room(NamedTuple):
    """The bytes of shared memory, and the registers of each of the threads."""

    shared: int
    registers: int
    threads: int


class _Progress(NamedTuple):
    """The tasks that are `done`, as bits, and the bytes and the registers that are then live."""

    done: int = 0
    shared: int = 0
    registers: int = 0


def in_lean_phases(
    tasks: Sequence[Task], private: Mapping[Buffer, int], sizes: Mapping[Buffer, int], room: Room
) -> tuple[Part, ...]:
    """The tasks with their barriers. If no order fits, it is one that comes close."""
    lives = _Lives(tasks, private, sizes, room)
    left = lives.lean_order()
    limit, progress, parts = max(lives.peak(_Progress(), left), room.shared), _Progress(), list[Part]()
    while left:
        # What a phase frees can be used again only after its barrier.
        phase, freed, first = TouchedBuffers(), 0, left[0]
        for n in list(left):
            if not lives.is_ready(progress, n) or phase.race(tasks[n], private):
                continue
            need, following = lives.after(progress, n)
            rest = [m for m in left if m != n]
            if n == first or max(need + freed, lives.peak(following, rest)) <= limit:
                freed += progress.shared + lives.made(progress, n).shared - following.shared
                progress, left = following, rest
                phase.add(tasks[n])
                parts.append(tasks[n])
        parts.append(Barrier())
    return tuple(parts[:-1])


class _Lives:
    """Tasks go by their numbers. A need is in bytes, and counts registers that overflow as shared memory."""

    def __init__(
        self, tasks: Sequence[Task], private: Mapping[Buffer, int], sizes: Mapping[Buffer, int], room: Room
    ) -> None:
        words, users, earlier = words_of(private), dict.fromkeys(sizes, 0), list[TouchedBuffers]()
        self._room, self._before = room, list[int]()
        for n, task in enumerate(tasks):
            users |= {x: users[x] | 1 << n for x in task.loads | task.stores if x in users}
            self._before.append(sum(1 << m for m, other in enumerate(earlier) if other.precede(task)))
            earlier.append(TouchedBuffers())
            earlier[-1].add(task)
        buffers = {x: _Progress(users[x], 0 if x in words else sizes[x], words.get(x, 0)) for x in users}
        self._buffers = [[buffers[x] for x in task.loads | task.stores if x in users] for task in tasks]
        self._working = [working_words(task, words) for task in tasks]

    def is_ready(self, progress: _Progress, n: int) -> bool:
        return not progress.done >> n & 1 and not self._before[n] & ~progress.done

    def made(self, progress: _Progress, n: int) -> _Progress:
        new = [x for x in self._buffers[n] if not x.done & progress.done]
        return _Progress(1 << n, sum(x.shared for x in new), sum(x.registers for x in new))

    def after(self, progress: _Progress, n: int) -> tuple[int, _Progress]:
        """The need while that task runs, and the progress after it."""
        done, shared, registers = map(sum, zip(progress, self.made(progress, n), strict=True))
        need = shared + 4 * self._room.threads * max(registers + self._working[n] - self._room.registers, 0)
        for x in self._buffers[n]:
            if not x.done & ~done:
                shared, registers = shared - x.shared, registers - x.registers
        return need, _Progress(done, shared, registers)

    def peak(self, progress: _Progress, order: Sequence[int]) -> int:
        most = 0
        for n in order:
            need, progress = self.after(progress, n)
            most = max(most, need)
        return most

    def lean_order(self) -> list[int]:
        def rank(item: tuple[_Progress, tuple[int, list[int]]]) -> tuple[int, int]:
            progress, (peak, _) = item
            return max(peak, self._room.shared), progress.shared + 4 * self._room.threads * progress.registers

        beam = {_Progress(): (0, list[int]())}
        for _ in self._before:
            longer: dict[_Progress, tuple[int, list[int]]] = {}
            for progress, (peak, order) in beam.items():
                for n in (n for n in range(len(self._before)) if self.is_ready(progress, n)):
                    need, following = self.after(progress, n)
                    if following not in longer or max(peak, need) < longer[following][0]:
                        longer[following] = max(peak, need), [*order, n]
            beam = dict(sorted(longer.items(), key=rank)[:_BEAM])
        return next(iter(beam.values()))[1]
