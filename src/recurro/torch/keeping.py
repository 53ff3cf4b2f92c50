"""Gives the tensors that a cell has kept, in an attribute or a hook's list, the values that its loop would.

They are stand-ins when the rehearsals end. torch makes the calls of those steps again with data, and each
stand-in turns into its result where it lies, so nobody has to find the places.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from recurro.frontends.torch.nests import replacing, tensors_in
from recurro.frontends.torch.recorder import unrecorded_calls
from recurro.frontends.torch.rehearsal import Rehearsal
from recurro.frontends.torch.scans import Loop
from recurro.frontends.torch.survey import Survey
from recurro.torch.scanning import looped


def fill_kept(survey: Survey, loop: Loop, compiled: Callable[[Loop], Any]) -> None:
    """`compiled` gives the last state of a loop. It takes the steps before the first that kept anything."""
    rehearsals = survey.rehearsals
    keepers = [t for t, x in enumerate(rehearsals) if x.kept_tensors()]
    try:
        if keepers:
            pending = rehearsals[keepers[0] : keepers[-1] + 1]
            start = keepers[0] + survey.skipped if pending[0].keeps_what_varies() or pending[1:] else 0
            state = compiled(_part(loop, 0, start)) if start else loop.state
            _replay(pending, replace(_part(loop, start, start + len(pending)), state=state))
    finally:
        fill_kept_without_data(rehearsals)


def fill_kept_after_failure(survey: Survey, loop: Loop) -> None:
    """They get what a loop that broke off at the same place would have left."""
    with contextlib.suppress(Exception):  # The first failure is the one to report.
        try:
            if any(x.kept_tensors() for x in survey.rehearsals):
                _replay(survey.rehearsals, _part(loop, 0, len(survey.rehearsals)))
        finally:
            fill_kept_without_data(survey.rehearsals)


def take_back(survey: Survey) -> None:
    """Leaves the cell's objects as they were before the rehearsals."""
    survey.undo()
    with unrecorded_calls():
        fill_kept_without_data(survey.rehearsals)


def fill_kept_without_data(rehearsals: Sequence[Rehearsal]) -> None:
    """Takes zeros for the inputs where there are none. That is right for what a cache holds."""
    for rehearsal in rehearsals:
        if rehearsal.kept_tensors():
            step = rehearsal.step
            _fill(rehearsal, [torch.zeros(shape, dtype=x, device=step.device) for shape, x in step.kinds])


def _replay(rehearsals: Sequence[Rehearsal], loop: Loop) -> None:
    waiting = iter(rehearsals)

    def cell(x: Any, state: Any, *static: Any) -> Any:
        returned = _fill(next(waiting), tensors_in((x, state, static)))
        return (), state if returned is None else returned[1]

    if rehearsals and loop.steps:
        looped(replace(loop, cell=cell))


def _fill(rehearsal: Rehearsal, inputs: list[torch.Tensor]) -> Any:
    """Gives what the step returns. If torch fails, the tensors that it has not made become zeros."""
    script, values = rehearsal.script, [x.clone() for x in inputs] if rehearsal.script.writes else inputs
    try:
        return script.run(values, rehearsal.held, rehearsal.step.device.type)
    finally:
        for n, x in _taken(rehearsal).items():
            real = values[n] if n < len(values) else torch.zeros(x.shape, dtype=x.dtype, device=x.device)
            torch.utils.swap_tensors(x, real.clone())
            if x.requires_grad:  # torch copies no tensor with a history, and so no cell that holds one.
                plain = x.detach()
                vars(x).update(__deepcopy__=plain.__deepcopy__, __reduce_ex__=plain.__reduce_ex__)


def _taken(rehearsal: Rehearsal) -> dict[int, torch.Tensor]:
    """A tensor cannot be swapped while a weak reference to it lives."""
    tensors, rehearsal.kept = rehearsal.kept_tensors(), {}
    return tensors


def _part(loop: Loop, start: int, stop: int) -> Loop:
    """Those steps, counted in the order in which they run."""
    stop = min(stop, loop.steps)
    first, size = loop.steps - stop if loop.reverse else start, stop - start
    x = replacing(loop.x, [y.narrow(int(loop.batch_first), first, size) for y in tensors_in(loop.x)])
    return replace(loop, x=x, lengths=None if loop.lengths is None else (loop.lengths - first).clamp(0, size))
