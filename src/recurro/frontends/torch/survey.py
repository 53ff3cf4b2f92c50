"""Rehearses as many steps of a call as it takes to know that one script serves them all.

A step that changes no Python value, and calls nothing that could give another one, is followed by steps just
like it. Most cells are so, and are rehearsed once a call. Any other is rehearsed for every step.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from recurro.errors import UnsupportedError
from recurro.frontends.torch.cell import recorder_for
from recurro.frontends.torch.effects import Effects, Route
from recurro.frontends.torch.rehearsal import Rehearsal, StandIn, Step
from recurro.frontends.torch.script import Script

_MAX_FORMS, _MAX_SCRIPTS, _MAX_ROUTES = 1024, 32, 64


class Repertoire:
    """What is known of one cell: its scripts, and the routes through its Python that have no effects."""

    def __init__(self) -> None:
        #: Each with the code that it names.
        self.pure_routes: dict[tuple[int, ...], Any] = {}
        self._scripts: dict[Any, list[Script]] = {}

    def scripts_for(self, step: Step) -> list[Script]:
        """The most recently used comes first."""
        return self._scripts.get((step.kinds, torch.get_default_dtype()), [])

    def add(self, step: Step, script: Script) -> None:
        known = self.scripts_for(step)
        if not known or known[0] is not script:
            scripts = [script, *(x for x in known if x is not script)][:_MAX_SCRIPTS]
            self._scripts = with_item(
                self._scripts, (step.kinds, torch.get_default_dtype()), scripts, _MAX_FORMS
            )

    def is_empty(self) -> bool:
        return not self._scripts


def with_item(table: dict[Any, Any], key: Any, value: Any, most: int) -> dict[Any, Any]:
    """A copy of a table that other threads may be reading, with one more item, less the oldest."""
    return dict([*table.copy().items(), (key, value)][-most:])


class Survey:
    """The rehearsals of one call.

    If it is `undoable`, `undo` takes back what the cell writes. If it is `tentative`, the cell is also
    interrupted before it does anything that could not be taken back.
    """

    def __init__(self, repertoire: Repertoire, *, undoable: bool = False, tentative: bool = False) -> None:
        self.rehearsals: list[Rehearsal] = []
        self.routes: list[Effects] = []
        #: How many steps were left out before the last rehearsal, since each would have been just like it.
        self.skipped = 0
        #: Whether the cell is known to follow the chosen script, with no effects, if it runs again.
        self.is_pure = False
        #: Whether each rehearsal was free of effects.
        self.purities: list[bool] = []
        self._repertoire, self._is_undoable, self._tentative = repertoire, undoable or tentative, tentative
        self._effect: str | None = None
        #: By a stand-in's id, the rehearsal that made it and its number there.
        self._makers: dict[int, tuple[Rehearsal, int]] = {}
        self._names: dict[Any, int] = {}

    def run(self, step: Step, steps: int) -> Rehearsal:
        """Gives the rehearsal that stands for all, or refuses the cell."""
        repertoire, chosen, was_pure = self._repertoire, None, False
        for t in range(max(steps, 1)):
            # Looking at effects is slow, so a cell that has them is looked at ever more rarely.
            is_careful = self._is_undoable or (
                not was_pure and not t & (t - 1) if t else repertoire.is_empty()
            )
            now, route = self._rehearse(step, Effects(tentative=self._tentative) if is_careful else Route())
            is_steady, is_pure = self._judge(now, route)
            self.purities.append(is_pure)
            if chosen is None or (was_pure and step.kinds != self.rehearsals[-2].step.kinds and self.is_pure):
                chosen = now
            elif now.script is not chosen.script or list(map(id, now.held)) != list(map(id, chosen.held)):
                self._require_the_same(chosen, now)
            self.is_pure, was_pure = is_pure and now.script is chosen.script, is_pure
            if is_steady and now.following[2:] == step[2:]:
                self.skipped = max(steps - 1 - t, 0) if now.kept else 0
                break
            step = now.following if is_steady or is_careful else step
        assert chosen is not None
        return chosen

    def undo(self) -> None:
        for route in reversed(self.routes):
            route.undo()

    def _rehearse(self, step: Step, route: Route) -> tuple[Rehearsal, Route]:
        now = Rehearsal(step, self._repertoire.scripts_for(step), functools.partial(recorder_for, step.cell))
        self.rehearsals.append(now)
        if isinstance(route, Effects):
            route.replacing = now.refuse_replacing
            self.routes.append(route)
        now.run(route)
        self._repertoire.add(step, now.script)
        self._makers |= {id(x): (now, n) for n, x in now.kept_tensors().items()}
        return now, route

    def _judge(self, now: Rehearsal, route: Route) -> tuple[bool, bool]:
        """Whether the next step must be the same, and whether that is because this one changed nothing."""
        repertoire, marks = self._repertoire, tuple(route.marks)
        if not isinstance(route, Effects):
            is_pure = marks in repertoire.pure_routes and not now.kept
            return is_pure, is_pure
        effect, writes = route.verdict(self._are_alike)
        if not self._is_undoable:  # The notes would keep alive what the step has replaced.
            route.journal.notes.clear()
        self._effect = effect or self._effect
        if not effect and not writes and not now.kept:
            repertoire.pure_routes = with_item(repertoire.pure_routes, marks, route.codes, _MAX_ROUTES)
            return True, True
        is_alone = not now.kept or not any(x.kept_tensors() for x in self.rehearsals[:-1])
        return not effect and writes and is_alone, False

    def _are_alike(self, old: Any, new: Any) -> bool:
        """Whether they are the same result of one script, in two steps."""
        if not isinstance(old, StandIn) or not {id(old), id(new)} <= self._makers.keys():
            return False
        (first, n), (second, m) = self._makers[id(old)], self._makers[id(new)]
        return first.script is second.script and n == m

    def _require_the_same(self, chosen: Rehearsal, now: Rehearsal) -> None:
        if self._named(chosen)[1] == self._named(now)[1]:
            return
        pairs = zip(now.script.calls, chosen.script.calls, strict=False)
        line = next((a.line for a, b in pairs if a.key != b.key), None)
        what = self._effect or "a step that differs from the one before" + (f" at {line}" if line else "")
        raise UnsupportedError(f"cannot trace {what}: keep what changes in the state")

    def _named(self, rehearsal: Rehearsal, *, is_earlier: bool = False) -> tuple[list[Any], Any]:
        """Names its tensors and its results so that equal names mean equal values.

        So a step may take from a cache what the first one computed, or compute more for a log.
        """

        def name(form: Any, operands: list[int], position: int) -> int:
            return self._names.setdefault((form, tuple(operands), position), len(self._names))

        def name_of_held(tensor: torch.Tensor) -> int:
            if is_earlier or not isinstance(tensor, StandIn) or id(tensor) not in self._makers:
                return name("held", [], id(tensor))
            maker, number = self._makers[id(tensor)]
            return int(self._named(maker, is_earlier=True)[0][number])

        inputs = [name("input", [is_earlier], n) for n in range(len(rehearsal.step.kinds))]
        return rehearsal.script.numbered(inputs, list(map(name_of_held, rehearsal.held)), name)
