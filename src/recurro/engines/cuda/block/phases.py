"""Orders a block's tasks, and puts barriers where a thread needs what others have stored or loaded."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from recurro.engines.cuda.block.steps import Copy, is_chunk_loop, is_in_order, most_points
from recurro.engines.cuda.block.tasks import Barrier, Part, Passes, Task
from recurro.lower.scalar import Buffer

#: A task that stores no more bytes than this is always done as early as it can be.
_SMALL = 1024


def copies_among(parts: Sequence[Part], own: Collection[Buffer], *, inward: bool) -> tuple[Task, ...]:
    """The widest come first, since a thread waits for a narrow one before it starts the next."""
    copies = (x for x in parts if isinstance(x, Task) and isinstance(x.kernel, Copy))
    found = [x for x in copies if x.stores.isdisjoint(own) != inward]
    return tuple(sorted(found, key=lambda x: -most_points(x.spread.turns[-1:])))


def with_early_copies(parts: Sequence[Part], own: Collection[Buffer]) -> list[Part]:
    """Starts the copies into the block at its start. Those of a loop over chunks go to couriers."""
    loaded = frozenset().union(*(part.loads for part in parts))

    def changed(part: Part) -> Part:
        if not (isinstance(part, Passes) and is_chunk_loop(part.loop)):
            return part
        ahead, others = copies_among(part.parts, own, inward=True), [x for x in parts if x is not part]
        taken = frozenset().union(*(x.stores for x in ahead), *(x.loads | x.stores for x in others))
        behind = tuple(
            x
            for x in copies_among(part.parts, own, inward=False)
            if not (x.loads & taken or x.stores & loaded)
        )
        return Passes(part.loop, tuple(x for x in part.parts if x not in ahead + behind), ahead, behind)

    early = copies_among(parts, own, inward=True)
    return [*early, *(changed(part) for part in parts if part not in early)]


def in_phases(
    parts: Sequence[Part], private: Collection[Buffer], sizes: Mapping[Buffer, int], hurry: int
) -> tuple[Part, ...]:
    """Before each barrier come also the later tasks that need none, if they add at most `hurry` bytes to
    those that are live. The `private` buffers need no barriers. A loop begins each pass with one.
    """
    left = [x for x in parts if not isinstance(x, Barrier)]
    readers = Counter(buffer for part in left for buffer in part.loads)
    result: list[Part] = []
    while left:
        if isinstance(first := left[0], Passes):
            result += [replace(first, parts=in_phases(first.parts, private, sizes, hurry)), Barrier()]
            readers.subtract(left.pop(0).loads)
            continue
        done, passed = TouchedBuffers(), TouchedBuffers()
        for part in list(left):
            growth = sum(sizes.get(x, 0) for x in part.stores)
            growth -= sum(sizes.get(x, 0) for x in part.loads if readers[x] == 1)
            is_due = part is left[0] or growth <= max(hurry, _SMALL)
            is_free = isinstance(part, Task) and not passed.precede(part) and not done.race(part, private)
            if is_due and is_free:
                left.remove(part)
                result.append(part)
                readers.subtract(part.loads)
            (done if is_due and is_free else passed).add(part)
        result.append(Barrier())
    return tuple(result[:-1])


def phases_of(parts: Sequence[Part]) -> list[list[Part]]:
    """What lies before each barrier, and after the last. A loop has a phase to itself."""
    phases: list[list[Part]] = [[]]
    for part in parts:
        if isinstance(part, Barrier):
            phases.append([])
        else:
            phases[-1].append(part)
    return phases


class TouchedBuffers:
    """The buffers that some parts load and store."""

    def __init__(self) -> None:
        self._loads, self._stores = set[Buffer](), set[Buffer]()

    def add(self, part: Part) -> None:
        self._loads |= part.loads
        self._stores |= part.stores

    def precede(self, part: Part) -> bool:
        """Whether they must be done before that part."""
        return bool(self._stores & (part.loads | part.stores) or self._loads & part.stores)

    def race(self, task: Task, private: Collection[Buffer]) -> bool:
        """Whether a barrier must part them from that task. Only a scatter stores where another task did."""
        shared = self._stores & (task.loads | task.stores if is_in_order(task.kernel) else task.loads)
        return any(x not in private for x in shared | self._loads & task.stores)
