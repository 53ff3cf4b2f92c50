"""Finds the axes of a recurrence's state again, in the flat indices by which its stages reach their slots.

A loop over units is cut into digits, as a number is. Digits that meet at one place of a slot run along the
same axis. The rest is guesswork that `form.py` checks, so a wrong guess costs speed and nothing else.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from recurro.ir.dims import Dim, Symbol, stride_of, substitute, symbols_of
from recurro.lower.offsets import calls_on, flat
from recurro.lower.rewrite.axes import factors_of
from recurro.lower.scalar import Slot, extent, moving, new_axis

#: A slot, and an index into it.
Access = tuple[Slot, Dim]


class Digits(NamedTuple):
    """The digits of each loop, from the coarsest, and the axis of each digit.

    A digit that has no axis is unrolled: it tells gates apart, or the two halves of a complex number.
    """

    of_loop: Mapping[Symbol, Sequence[Symbol]]
    axis_of: Mapping[Symbol, Symbol]

    def place(self, loop: Symbol) -> Dim:
        """The loop's counter, in terms of its axes and its unrolled digits."""
        return flat([self.axis_of.get(digit, digit) for digit in self.of_loop[loop]])

    def axes(self, loop: Symbol) -> list[Symbol]:
        return [self.axis_of[digit] for digit in self.of_loop[loop] if digit in self.axis_of]

    def unrolled(self, loop: Symbol) -> list[Symbol]:
        return [digit for digit in self.of_loop[loop] if digit not in self.axis_of]


def find_digits(
    nests: Sequence[Sequence[Symbol]], accesses: Sequence[Access], indices: Sequence[Dim]
) -> Digits:
    """Each of `nests` lists loops that are open at once. `indices` are those that address no slot."""
    of_loop = {loop: moving(loop) for nest in nests for loop in nest}
    while True:
        digits = [digit for own in of_loop.values() for digit in own]
        if (cut := next(_cuts(digits, accesses, indices), None)) is None:
            break
        whole, factor = cut
        parts = new_axis(f"{whole.name}a", extent(whole) // factor), new_axis(f"{whole.name}b", factor)
        of_loop = {
            loop: tuple(x for digit in own for x in (parts if digit == whole else [digit]))
            for loop, own in of_loop.items()
        }
        accesses = [(slot, substitute(index, {whole: flat(parts)})) for slot, index in accesses]
        indices = [substitute(index, {whole: flat(parts)}) for index in indices]
    together = [{digit for loop in nest for digit in of_loop[loop]} for nest in nests]
    classes = _merged(_classes(digits, accesses, together), together)
    axes = (new_axis(f"axis{n}", extent(next(iter(x)))) for n, x in enumerate(classes))
    return Digits(
        of_loop, {digit: axis for axis, members in zip(axes, classes, strict=True) for digit in members}
    )


def _spans(index: Dim, digits: Iterable[Symbol]) -> dict[tuple[Dim | None, Dim], Symbol]:
    """The digits in an index, by their stride and extent."""
    return {(stride_of(index, x), extent(x)): x for x in digits if x in symbols_of(index)}


def _cuts(
    digits: Sequence[Symbol], accesses: Sequence[Access], indices: Sequence[Dim]
) -> Iterator[tuple[Symbol, Dim]]:
    """The digits that an index divides, or that span several digits of a slot, with where to cut them."""
    for call in calls_on([*indices, *(index for _, index in accesses)], digits):
        yield from factors_of(call, digits)
    spans = [
        (slot, digit, stride, stride * size)
        for slot, index in accesses
        for (stride, size), digit in _spans(index, digits).items()
        if isinstance(stride, int) and isinstance(size, int) and stride > 0
    ]
    edges = dict.fromkeys((slot, edge) for slot, _, *ends in spans for edge in ends)
    for slot, digit, low, high in spans:
        for edge in (edge for other, edge in edges if other is slot and low < edge < high):
            if edge % low == 0 and high % edge == 0:
                yield digit, edge // low


def _classes(
    digits: Sequence[Symbol], accesses: Sequence[Access], together: Sequence[set[Symbol]]
) -> list[set[Symbol]]:
    """The sets of digits that meet in slots, unless some access lacks them or they meet themselves."""
    class_of, unrolled = {digit: {digit} for digit in digits}, set[Symbol]()
    by_slot = defaultdict(list)
    for slot, index in accesses:
        by_slot[slot].append(_spans(index, digits))
    for spans in by_slot.values():
        for place in dict.fromkeys(place for found in spans for place in found):
            members = set().union(*(class_of[found[place]] for found in spans if place in found))
            class_of |= dict.fromkeys(members, members)
            if any(place not in found for found in spans):
                unrolled |= members
    classes = {id(members): members for members in class_of.values()}.values()
    return [x for x in classes if x.isdisjoint(unrolled) and all(len(x & nest) <= 1 for nest in together)]


def _merged(classes: Sequence[set[Symbol]], together: Sequence[set[Symbol]]) -> list[set[Symbol]]:
    """Joins the classes of one extent that never meet, such as those of two states that run side by side."""
    result: list[set[Symbol]] = []
    for members in classes:
        alike = (x for x in result if extent(next(iter(x))) == extent(next(iter(members))))
        if apart := [x for x in alike if not any(nest & x and nest & members for nest in together)]:
            apart[0].update(members)
        else:
            result.append(members)
    return result
