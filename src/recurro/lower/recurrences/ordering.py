"""Brings recurrences together to run at the same time, by moving the steps between them aside."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from recurro.lower.footprint import Footprint
from recurro.lower.kernels import Recurrence, Step

#: Says whether a recurrence may join some earlier ones. Given none, it says whether one may be the first.
Joins: TypeAlias = Callable[[Recurrence, Sequence[Recurrence]], bool]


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
    before, after, of_members, of_after = list[Step](), list[Step](), Footprint.of(*members), Footprint()
    for step in steps:
        own = Footprint.of(step)
        is_held = of_after.conflicts(own)
        if isinstance(step, Recurrence):
            if not is_held and joins(step, members):
                return before, step, after
            if not past_recurrences:
                break
        if is_held or of_members.conflicts(own):
            after.append(step)
            of_after.add(own)
        else:
            before.append(step)
    return None
