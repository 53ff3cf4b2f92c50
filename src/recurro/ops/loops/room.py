"""The room that the host gives a loop whose sizes nothing bounds, and the checks that the host acts on.

If such a check fails, the host runs the loop again: with more room, or a trip at a time.
"""

from collections.abc import Callable
from itertools import combinations

from recurro.errors import NeedsDataError
from recurro.ir.dims import Dim, Shape, symbols_of
from recurro.ir.graph import Value
from recurro.ops.array import bounded
from recurro.ops.builder import Builder, Tensor
from recurro.ops.items import Item, tensors_in
from recurro.ops.measuring import depth_of, note, noted, unless_empty

#: Each depth of nesting has its own, or an inner loop's short sequences would cost as much as a long one.
#: The last is for one entry of a sequence whose entries differ in size.
ROOMS = ("room of its loop", "room inside its loop", "room further inside", "room of an entry")
#: The name of the check on a size that rests on some of the rooms, which are given by position.
_CHECKS = {
    rooms: " and ".join(ROOMS[n] for n in rooms) or "the length of a sequence"
    for count in range(len(ROOMS) + 1)
    for rooms in combinations(range(len(ROOMS)), count)
}
#: The rooms that were too small, by the name of the check that failed.
OUTGROWN = {what: rooms for rooms, what in _CHECKS.items() if rooms}
#: The name of the check that fails if the code does not suit a call.
ASSUMPTION = "a size that was assumed not to be 0"


def give_room(builder: Builder, rooms: Shape) -> None:
    """Sets the size of each of the `ROOMS`, for the open graph."""
    note(builder, ROOMS, rooms)
    note(builder, ASSUMPTION, list[Value]())


def room_in(builder: Builder) -> Dim:
    """How many entries the host lets a loop add, if it takes results whose sizes the data decides."""
    rooms = _rooms(builder, "the length of a sequence or an output depends on the data")
    return rooms[min(depth_of(builder), len(rooms) - 2)]


def room_of_entry(builder: Builder) -> Dim:
    """How long the host lets an entry be that is read from a sequence of unequal ones."""
    return _rooms(builder, "the entries of a sequence differ in shape")[-1]


def within_room(places: Tensor, size: Dim) -> Tensor:
    """`places`, in a call in which they lie below a size that rests on the room."""
    rooms = enumerate(noted(places.builder, ROOMS) or ())
    used = tuple(n for n, room in rooms if not symbols_of(room).isdisjoint(symbols_of(size)))
    return bounded(places, 0, size - 1, _CHECKS[used])


def assuming_some(x: Tensor, size: Dim, reason: str) -> Tensor:
    """`x`, in a call in which `size` is not 0. The host drives the loop in any other call, for `reason`."""
    _rooms(x.builder, reason)
    checked = unless_empty(x, size, ASSUMPTION)
    noted(x.builder, ASSUMPTION).append(checked.value)
    return checked


def keeping_checks(builder: Builder, expand: Callable[[], list[Item]]) -> list[Item]:
    """Expands a subgraph. A check runs only if a result needs its tensor, and not merely that one's shape."""
    if (pending := noted(builder, ASSUMPTION)) is None:
        return expand()
    count = len(pending)
    try:
        results = expand()
        needed = (builder.lineage(x) for item in results for x in tensors_in(item))
        if pending[count:] and not set(pending[count:]) <= set().union(*needed):
            raise NeedsDataError("it uses only the shape of a tensor whose size may be 0")
        return results
    finally:
        del pending[count:]


def _rooms(builder: Builder, reason: str) -> Shape:
    rooms: Shape | None = noted(builder, ROOMS)
    if rooms is None:
        raise NeedsDataError(reason)
    return rooms
