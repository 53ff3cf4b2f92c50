"""Brings recurrences together to run at the same time, by moving the steps between them aside."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from recurro.lower.kernels import Recurrence, Step, loaded, stored
from recurro.lower.scalar import Buffer

#: Says whether a recurrence may join some earlier ones. Given none, it says whether one may be the first.
Joins: TypeAlias = Callable[[Recurrence, Sequence[Recurrence]], bool]


class Footprint:
    """A footprint is the buffers that some steps load, and those that they store to."""

    def __init__(self, *steps: Step) -> None:
        self._loaded, self._stored = set[Buffer](), set[Buffer]()
        for step in steps:
            self.add(step)

    def add(self, step: Step) -> None:
        self._loaded.update(loaded(step))
        self._stored.update(stored(step))

    def conflicts(self, step: Step) -> bool:
        """Whether the order of `step` and these steps may matter."""
        stores = stored(step)
        return not (self._stored.isdisjoint(stores + loaded(step)) and self._loaded.isdisjoint(stores))


def brought_together(
    steps: Sequence[Step], joins: Joins, reach: int, *, past_recurrences: bool = False
) -> Iterator[Step | list[Recurrence]]:
    """The steps in an order in which they can run, with the recurrences that `joins` unites in lists.

    The next member of a list is looked for among the next `reach` steps, which keeps the search linear.
    Unless `past_recurrences`, the search ends at the first recurrence that cannot join.
    """
    waiting = list(reversed(steps))
    while waiting:
        step = waiting.pop()
        if not (isinstance(step, Recurrence) and joins(step, ())):
            yield step
            continue
        members, earlier = [step], list[Step]()
        while found := _next_member(members, waiting[: -reach - 1 : -1], joins, past_recurrences):
            before, member, after = found
            waiting[-len(before) - 1 - len(after) :] = reversed(after)
            members.append(member)
            earlier += before
        yield from brought_together(earlier, joins, reach, past_recurrences=past_recurrences)
        yield members


def _next_member(
    members: Sequence[Recurrence], steps: Sequence[Step], joins: Joins, past_recurrences: bool
) -> tuple[list[Step], Recurrence, list[Step]] | None:
    """The first of `steps` that can join, between those passed that go before all members and after them."""
    before, after, of_members, of_after = list[Step](), list[Step](), Footprint(*members), Footprint()
    for step in steps:
        is_held = of_after.conflicts(step)
        if isinstance(step, Recurrence):
            if not is_held and joins(step, members):
                return before, step, after
            if not past_recurrences:
                break
        if is_held or of_members.conflicts(step):
            after.append(step)
            of_after.add(step)
        else:
            before.append(step)
    return None
