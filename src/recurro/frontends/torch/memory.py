"""Knows the term that each fake tensor holds now, through views and in-place writes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from recurro.errors import UnsupportedError
from recurro.frontends.torch.rules import Lens
from recurro.frontends.torch.rules.views import DETACHED, unrecorded
from recurro.frontends.torch.sketch import Sketch, Term


@dataclass(eq=False)
class _Storage:
    """`depth` is that of the region that made it. `name` is set on one that belongs to the module."""

    term: Term
    depth: int
    name: str | None = None


@dataclass(eq=False)
class _View:
    """A view of `parent`. It held `term` when that held `source`.

    A detached view that has been written to shares its parent's values, but has a gradient of its own.
    Every tensor that a factory such as `torch.zeros` returns is a detached view.
    """

    parent: _Storage | _View
    lens: Lens
    source: Term | None = None
    term: Term | None = None
    has_gradient: bool = False


class FakeMemory:
    def __init__(self, sketch: Sketch) -> None:
        self._sketch = sketch
        #: By the tensor's id, which keeping the tensor keeps unique.
        self._places: dict[int, tuple[torch.Tensor, _Storage | _View]] = {}

    def bind(self, tensor: torch.Tensor, term: Term, name: str | None = None) -> None:
        self._places[id(tensor)] = tensor, _Storage(term, self._sketch.depth, name)

    def bind_view(self, tensor: torch.Tensor, of: torch.Tensor, lens: Lens) -> None:
        if id(of) in self._places:
            view = _View(self._place(of), lens)
            self._places[id(tensor)] = tensor, view
            _read(view)  # so that its nodes go by the op that made it

    def read(self, tensor: torch.Tensor) -> Term:
        return replace(_read(self._place(tensor)), like=tensor)

    def stored(self, tensor: torch.Tensor) -> Term:
        """What all of the tensor's storage holds. A write through any view makes it another."""
        place = self._place(tensor)
        while isinstance(place, _View):
            place = place.parent
        return place.term

    def write(self, tensor: torch.Tensor, term: Term) -> None:
        place, detached = self._place(tensor), []
        while isinstance(place, _View):
            if place.lens is DETACHED:
                detached.append((place, term))
            term = place.lens.put(_read(place.parent), term)
            place = place.parent
        if place.name is not None:
            raise UnsupportedError(f"it writes to {place.name}; keep what changes in the state")
        if place.depth < self._sketch.depth:
            raise UnsupportedError(
                "it writes to a tensor that all steps share; keep what changes in the state"
            )
        place.term = term
        for view, own in reversed(detached):
            view.source, view.term, view.has_gradient = _read(view.parent), own, True

    def _place(self, tensor: torch.Tensor) -> _Storage | _View:
        if id(tensor) not in self._places:
            raise UnsupportedError("it uses a side result that torch keeps for its own backward pass")
        return self._places[id(tensor)][1]


def _read(place: _Storage | _View) -> Term:
    if isinstance(place, _View) and (whole := _read(place.parent)) is not place.source:
        own = place.term if place.has_gradient else None
        place.source, place.term = whole, place.lens.get(whole) if own is None else unrecorded(own, whole)
    assert place.term is not None
    return place.term
