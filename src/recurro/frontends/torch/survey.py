"""Rehearses as many steps of a call as it takes to know that one script serves them all.

A step that changes no Python value, and calls nothing that could give another one, is followed by steps just
like it. Most cells are so, and are rehearsed once a call. The first step may also fill a cache, and each
step may overwrite what the one before it has left in an attribute. Any other cell is interrupted before it
does what could not be taken back, and is left to a plain loop.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import Any

import torch

from recurro.bounded import with_item
from recurro.errors import UnsupportedError
from recurro.frontends.torch.effects.journal import Note
from recurro.frontends.torch.effects.monitoring import route_through
from recurro.frontends.torch.effects.routes import FirstStepDiffers, Interrupted, Tree, grown
from recurro.frontends.torch.effects.watcher import Effects
from recurro.frontends.torch.free_numbers import generalised
from recurro.frontends.torch.layers import recorder_for
from recurro.frontends.torch.leftovers import Extra, KeptValues, StepWrites
from recurro.frontends.torch.rehearsal import CellCall, Rehearsal
from recurro.frontends.torch.script import Script

_MAX_FORMS, _MAX_SCRIPTS, _MAX_ROUTES = 1024, 32, 64
#: The notes in a tree: that a route ends here, and how many marks lead here.
END, _DEPTH = "end", "depth"
#: An effect that lies in torch's code has no mark of its own, and so may be gone unseen. It is looked for
#: again after this many calls.
_PATIENCE = 64
_KEPT = "a tensor that the cell keeps"


class Repertoire:
    """What is known of one cell: its scripts, and the routes through its Python that have no effects."""

    def __init__(self) -> None:
        #: The routes with no effects, and the others as far as their first.
        self.tree: Tree = {}
        #: The code that the tree's marks name, for each route.
        self._codes: list[Any] = []
        self._scripts: dict[Any, list[Script]] = {}

    def scripts_for(self, step: CellCall) -> list[Script]:
        """The most recently used comes first."""
        return self._scripts.get((step.kinds, torch.get_default_dtype()), [])

    def add(self, step: CellCall, script: Script) -> None:
        known = self.scripts_for(step)
        if not known or known[0] is not script:
            scripts = [script, *(x for x in known if x is not script)][:_MAX_SCRIPTS]
            self._scripts = with_item(
                self._scripts, (step.kinds, torch.get_default_dtype()), scripts, _MAX_FORMS
            )

    def add_route(self, effects: Effects, length: int) -> Tree:
        """Takes that many of the run's marks, and gives the place where they end."""
        if len(self._codes) >= _MAX_ROUTES:
            self.tree, self._codes = {}, []
        self._codes.append(effects.codes)
        place = self.tree
        for depth, mark in enumerate(effects.marks[:length], 1):
            place = grown(place, [mark])
            place[_DEPTH] = depth
        return place


class Survey:
    """The rehearsals of one call. If it is `careful`, it trusts no route, and `undo` takes back all."""

    def __init__(self, repertoire: Repertoire, *, careful: bool = False) -> None:
        self.rehearsals: list[Rehearsal] = []
        self.routes: list[Effects] = []
        #: Whether the cell is known to follow the chosen script, with no effects, if it runs again.
        self.is_pure = False
        #: Whether each rehearsal was free of effects.
        self.purities: list[bool] = []
        #: What the call must leave in the cell's objects. They hold what they did before, until it does.
        self.leftovers = KeptValues()
        #: Then also the objects that a step writes to, without what they held.
        self.touched: list[Note] = []
        self._writes_only_slots = False
        self._repertoire, self._is_careful = repertoire, careful
        #: How many marks a run has passed on trust before it was interrupted.
        self._trusted = 0
        #: By a stand-in's id, the rehearsal that made it and its number there.
        self._makers: dict[int, tuple[Rehearsal, int]] = {}
        self._names: dict[Any, int] = {}

    @property
    def has_filled_a_cache(self) -> bool:
        """Whether an early step had effects and the last had none, so that a new survey may find none."""
        return not all(self.purities) and self.purities[-1]

    @property
    def has_seen_all(self) -> bool:
        """Whether it has watched every rehearsal closely, and none was curious or wrote but to slots."""
        is_whole = len(self.purities) == len(self.rehearsals) > 0 and all(self.purities)
        return (is_whole or self._writes_only_slots) and not any(
            x.is_curious or x.updates_state for x in self.rehearsals
        )

    def run(self, step: CellCall, steps: int) -> Rehearsal:
        """Gives the rehearsal that stands for all, or raises `Interrupted` with the reason that none does."""
        if not self._is_careful and (now := self._quick(step, steps)) is not None:
            return now
        try:
            return self._careful(step, steps)
        except FirstStepDiffers:
            raise
        except Interrupted as interruption:
            self._remember(str(interruption), steps)
            raise

    def undo(self) -> None:
        for route in reversed(self.routes):
            route.undo()

    def commit(self) -> None:
        """Lets go of what the cell has replaced, so that nothing can be taken back."""
        for route in self.routes:
            route.journal.notes.clear()

    def _quick(self, step: CellCall, steps: int) -> Rehearsal | None:
        """Follows known routes and scripts, until the state's dtypes have settled."""
        chosen: Rehearsal | None = None
        if not self._repertoire.tree:
            return None
        for _ in range(max(steps, 1)):
            now = Rehearsal(step, self._repertoire.scripts_for(step), None)
            route = route_through(self._repertoire.tree)
            try:
                now.run(route)
            except Interrupted:
                place = route.place if route.fork is None else route.fork
                if (known := place.get((route.stray, steps > 1))) and next(known[1], None):
                    raise Interrupted(known[0]) from None
                self._trusted = place.get(_DEPTH, 0)
                return None
            finally:
                self.rehearsals += [now] if now.kept else []
            if now.kept or END not in route.place or now.script not in self._repertoire.scripts_for(step):
                return None
            self._repertoire.add(step, now.script)
            if chosen is not None and step.kinds == chosen.step.kinds and not now.follows(chosen):
                return None
            chosen, self.is_pure = now, True
            if now.is_settled:
                break
            step = now.following
        return chosen

    def _careful(self, step: CellCall, steps: int) -> Rehearsal:
        chosen, self.is_pure = None, False
        for t in range(max(steps, 1)):
            now = self._rehearse(step)
            writes = StepWrites(now, list(self.routes[-1].journal.notes.values()))
            effect, is_pure = self._judge(now, self.routes[-1])
            if writes.varying:
                return self._with_slots(now, writes, effect or _KEPT, steps)
            if effect is not None and (t > 0 or steps < 2):
                raise Interrupted(effect)
            self.purities.append(is_pure)
            if chosen is None or (self.is_pure and step.kinds != self.rehearsals[-2].step.kinds):
                chosen = now
            elif not now.follows(chosen) or list(map(id, now.held)) != list(map(id, chosen.held)):
                self._require_the_same(chosen, now)
            self.is_pure = is_pure and now.follows(chosen)
            if effect is None and now.is_settled:
                break
            step = now.following
        assert chosen is not None
        return chosen

    def _with_slots(self, first: Rehearsal, writes: StepWrites, effect: str, steps: int) -> Rehearsal:
        """Goes on from a first step that keeps tensors which vary.

        If a second follows the same script, and only puts its own tensors in their slots, so do all others.
        """
        if not steps or not writes.varying <= writes.numbers:
            raise Interrupted(effect)
        if len(self.routes) > 1:
            raise FirstStepDiffers(effect)
        try:
            second = self._rehearse(first.following)
        except Exception:  # noqa: BLE001 (the loop meets the error again, if it is one there)
            raise Interrupted(effect) from None
        again = StepWrites(second, list(self.routes[1].journal.notes.values()))
        if not second.follows(first) or not second.is_settled:
            raise FirstStepDiffers(effect)
        if lasting := self._judge(second, self.routes[1])[0]:
            raise Interrupted(lasting)
        makers = {n: self._maker(x) for n, x in enumerate(second.held) if x is not first.held[n]}
        carried = [Extra(x[1], n) for n, x in makers.items() if x is not None and x[1] in writes.numbers]
        if len(carried) < len(makers) or not again.is_like(writes) or not again.varying <= again.numbers:
            raise FirstStepDiffers(effect)
        if carried and second.is_curious:
            raise Interrupted(effect)
        writes.undo()
        others = any(note.has_changed() for note in self.routes[0].journal.notes.values())
        if others and steps < 2:
            raise Interrupted(effect)
        self.leftovers, self.purities = KeptValues.of(writes.slots, first, carried), [False, False]
        for rehearsal in (first, second):
            rehearsal.held = first.held
            rehearsal.kept = {n: x for n, x in rehearsal.kept.items() if n not in writes.numbers}
        self.touched = [replace(note, before=None) for note in self.routes[0].journal.notes.values()]
        self._writes_only_slots = not others and not second.kept_tensors()
        return first

    def _rehearse(self, step: CellCall) -> Rehearsal:
        now = Rehearsal(step, self._repertoire.scripts_for(step), functools.partial(recorder_for, step.cell))
        self.rehearsals.append(now)
        self.routes.append(Effects(now, tentative=True))
        try:
            now.run(self.routes[-1])
        except UnsupportedError:
            if self.routes[-1].carrying is None:
                raise
            raise Interrupted(self.routes[-1].carrying) from None
        if now.script not in (known := self._repertoire.scripts_for(step)):
            now.adopt(generalised(now.exact_script, known))
        self._repertoire.add(step, now.script)
        self._makers |= {id(x): (now, n) for n, x in now.kept_tensors().items()}
        return now

    def _judge(self, now: Rehearsal, route: Effects) -> tuple[str | None, bool]:
        """By what the next step may differ, and whether this one has written nothing at all."""
        overwriting: set[int] = set()

        def are_alike(old: Any, new: Any) -> bool:
            """Whether they are the same result of one script, in two steps."""
            first, second = self._maker(old), self._maker(new)
            overwriting.add(id(new))
            return bool(first and second and first[0].follows(second[0]) and first[1] == second[1])

        effect, writes = route.verdict(are_alike)
        is_pure = not effect and not writes and not now.kept
        if is_pure and route.is_repeatable:
            self._repertoire.add_route(route, len(route.marks))[END] = True
        is_alone = overwriting.issuperset(map(id, now.kept_tensors().values()))
        return effect or (None if is_alone else _KEPT), is_pure

    def _remember(self, reason: str, steps: int) -> None:
        """Has later calls stop where this one first touched anything, and go to the loop at once."""
        route = self.routes[0]
        touched = route.first_effect()
        if (position := len(route.marks) - 1 if touched is None else touched) >= 0:
            place, mark = self._repertoire.add_route(route, position), route.marks[position]
            place.pop(mark, None)
            place[mark, steps > 1] = reason, itertools.repeat(True, _PATIENCE)
        if touched is not None and touched + 1 < self._trusted:
            raise UnsupportedError(
                f"cannot trace {reason}, where the cell had no effect before: call it again"
            )

    def _maker(self, value: Any) -> tuple[Rehearsal, int] | None:
        found = self._makers.get(id(value))
        return found if found and found[0].kept_tensors().get(found[1]) is value else None

    def _require_the_same(self, chosen: Rehearsal, now: Rehearsal) -> None:
        if self._named(chosen)[1] != self._named(now)[1]:
            pairs = zip(now.exact_script.calls, chosen.exact_script.calls, strict=False)
            line = next((a.line for a, b in pairs if a.key != b.key), None)
            raise Interrupted("a step that differs from the one before" + (f" at {line}" if line else ""))

    def _named(self, rehearsal: Rehearsal, *, is_earlier: bool = False) -> tuple[list[Any], Any]:
        """Names its tensors and its results so that equal names mean equal values.

        So a step may take from a cache what the first one computed, or compute more for a log.
        """

        def name(form: Any, operands: list[int], position: int) -> int:
            return self._names.setdefault((form, tuple(operands), position), len(self._names))

        def name_of_held(tensor: torch.Tensor) -> int:
            if is_earlier or (found := self._maker(tensor)) is None:
                return name("held", [], id(tensor))
            maker, number = found
            return int(self._named(maker, is_earlier=True)[0][number])

        inputs = [name("input", [is_earlier], n) for n in range(len(rehearsal.step.kinds))]
        return rehearsal.exact_script.numbered(inputs, list(map(name_of_held, rehearsal.held)), name)
