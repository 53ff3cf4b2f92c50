"""Finds the new numbers of a cell that writes to slots, for much less than a survey costs.

No route through a write is trusted, since another object might take it unseen. But where a cell's footprint
has changed in its floats alone, the same route writes to the same objects.
"""

from __future__ import annotations

from typing import Any

from recurro.frontends.torch.effects.journal import Journal
from recurro.frontends.torch.effects.monitoring import route_through
from recurro.frontends.torch.effects.routes import Interrupted, Tree, grown
from recurro.frontends.torch.leftovers import StepWrites
from recurro.frontends.torch.rehearsal import Rehearsal
from recurro.frontends.torch.script import Code
from recurro.frontends.torch.survey import Survey


class Precedent:
    """The route that both steps of a survey took, and the objects that the first one wrote to."""

    def __init__(self, survey: Survey) -> None:
        self._step, self._script = survey.rehearsals[0].step, survey.rehearsals[0].script
        self._touched, self._codes = survey.touched, survey.routes[0].codes
        self._tree: Tree = {}
        self._end = grown(self._tree, survey.routes[0].marks)

    @staticmethod
    def of(survey: Survey) -> Precedent | None:
        is_even = survey.leftovers.slots and survey.routes[0].marks == survey.routes[1].marks
        return Precedent(survey) if is_even and survey.rehearsals[0].numbers else None

    def numbers(self, cell: Any, nest: Any) -> tuple[Code, ...] | None:
        """Those of a step now, or None if it differs in more. The cell is left as it was."""
        journal, route = Journal(), route_through(self._tree)
        for note in self._touched:
            journal.add(note.target, note.line, 0, of_attributes=note.of_attributes)
        rehearsal = Rehearsal(self._step._replace(cell=cell, nest=nest), [self._script], None)
        try:
            rehearsal.run(route)
            notes = list(journal.notes.values())
            StepWrites(rehearsal, notes).undo()
            is_same = route.place is self._end and rehearsal.script is self._script
            return rehearsal.numbers if is_same and not any(x.has_changed() for x in notes) else None
        except (Exception, Interrupted):  # noqa: BLE001 (the survey meets the error again)
            return None
        finally:
            journal.undo()
