"""Finds the tensors that each step of a cell leaves in the user's objects, in place of the last step's.

Such a place is a slot: an attribute, a buffer, or an item of a list or a dict. The scan keeps what is in the
slots as further states. One that no step reads is scratch, and only its last value matters.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from recurro.frontends.torch.effects.journal import Note
from recurro.frontends.torch.effects.mentions import ATOMS
from recurro.frontends.torch.nests import Nest, constants, flatten, matches, rebuild, tensors_in
from recurro.frontends.torch.rehearsal import Rehearsal
from recurro.frontends.torch.script import tensors_of

_ABSENT = object()


class KeptSlot(NamedTuple):
    """A step leaves its script's tensors of these `numbers`, arranged as `nest`, at `container[key]`."""

    container: Any
    key: Any
    nest: Nest
    numbers: tuple[int, ...]

    def is_like(self, other: KeptSlot) -> bool:
        return self.container is other.container and self[1:] == other[1:]


class Extra(NamedTuple):
    """A further state, which is the script's tensor `number`. If the next step reads it, `place` says
    as which of the held tensors."""

    number: int
    place: int | None = None


@dataclass(frozen=True)
class KeptValues:
    """What a call leaves in `slots`. The `numbers` are those of the state's tensors, then of the extras."""

    slots: tuple[KeptSlot, ...] = ()
    extras: tuple[Extra, ...] = ()
    numbers: tuple[Any, ...] = ()
    #: Those of the extras.
    shapes: tuple[torch.Size, ...] = ()

    @staticmethod
    def of(slots: Sequence[KeptSlot], rehearsal: Rehearsal, carried: Sequence[Extra]) -> KeptValues:
        known = [*tensors_of(rehearsal.script.returned[1][1]), *(x.number for x in carried)]
        scratch = list(dict.fromkeys(n for slot in slots for n in slot.numbers if n not in known))
        extras, kept = (*carried, *map(Extra, scratch)), rehearsal.kept_tensors()
        return KeptValues(
            tuple(slots), extras, (*known, *scratch), tuple(kept[x.number].shape for x in extras)
        )

    def is_like(self, other: KeptValues) -> bool:
        return self.numbers == other.numbers and _are_alike(self.slots, other.slots)

    def present(self) -> list[Any]:
        """What the slots hold now."""
        return [x[key] for x, key, *_ in self.slots if not isinstance(x, dict) or key in x]

    def have_rows(self, batch: int) -> bool:
        return all(batch in shape for shape in self.shapes)

    @functools.cached_property
    def _positions(self) -> list[list[int]]:
        return [list(map(self.numbers.index, slot.numbers)) for slot in self.slots]

    def store(self, last: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Fills the slots from the last state and the last extras, and gives the tensors that it has used."""
        stored = []
        for slot, positions in zip(self.slots, self._positions, strict=True):
            stored += (tensors := [last[n] for n in positions])
            slot.container[slot.key] = rebuild(slot.nest, iter(tensors))
        return stored


class StepWrites:
    """What one rehearsal has put in place of other values, by the `notes` of its journal."""

    def __init__(self, rehearsal: Rehearsal, notes: Sequence[Note]) -> None:
        changes: dict[tuple[int, Any], tuple[Any, Any]] = {}
        for note in notes:
            for key, old in _changed(note):
                changes.setdefault((id(note.container), key), (note.container, old))
        replaced = {id(x) for _, old in changes.values() for x in tensors_in(old)}
        #: The numbers of the kept tensors that may be others in the next step.
        self.varying = rehearsal.varying_kept(replaced)
        numbers = {id(x): n for n, x in rehearsal.kept_tensors().items()}
        self.slots: list[KeptSlot] = []
        self._old: list[Any] = []
        for (_, key), (container, old) in changes.items() if self.varying else ():
            tensors: list[torch.Tensor] = []
            nest = flatten(container[key], tensors)
            found = tuple(numbers.get(id(x), -1) for x in tensors)
            is_plain = all(x is None or type(x) in ATOMS for x in constants(nest))
            is_whole = -1 not in found and matches(container[key], nest, iter(tensors))
            if is_plain and is_whole and not self.varying.isdisjoint(found):
                self.slots.append(KeptSlot(container, key, nest, found))
                self._old.append(old)
        self.numbers = {n for slot in self.slots for n in slot.numbers}

    def is_like(self, other: StepWrites) -> bool:
        return _are_alike(self.slots, other.slots)

    def undo(self) -> None:
        """Puts back what the slots held, and leaves all other writes."""
        for slot, old in zip(self.slots, self._old, strict=True):
            if old is _ABSENT:
                del slot.container[slot.key]
            else:
                slot.container[slot.key] = old


def _are_alike(slots: Sequence[KeptSlot], others: Sequence[KeptSlot]) -> bool:
    return len(slots) == len(others) and all(any(map(slot.is_like, others)) for slot in slots)


def _changed(note: Note) -> Iterator[tuple[Any, Any]]:
    """The key and the old value of each item that has become another."""
    if note.before is None:
        return
    container, before = note.container, note.before
    if type(container) is list and len(container) == len(before):
        yield from ((n, old) for n, old in enumerate(before) if container[n] is not old)
    elif isinstance(container, dict):
        olds = ((key, before.get(key, _ABSENT)) for key in container)
        yield from ((key, old) for key, old in olds if container[key] is not old)
