"""Gives their values to the tensors that a cell has put in a cache, such as a mask or a normalised weight.

They are stand-ins when the rehearsals end, and depend on no input. torch makes the calls of the step again
with data, and each stand-in turns into its result where it lies, so nobody has to find the places.
"""

import contextlib
from collections.abc import Sequence

import torch

from recurro.frontends.torch.recorder import unrecorded_calls
from recurro.frontends.torch.rehearsal import Rehearsal
from recurro.frontends.torch.survey import Survey
from recurro.torch.internals import saved_tensor_hooks


def take_back(survey: Survey) -> None:
    """Leaves the cell's objects as they were before the rehearsals."""
    survey.undo()
    # If the calls fail with data too, the first failure is the one to report.
    with unrecorded_calls(), contextlib.suppress(Exception):
        fill_kept(survey.rehearsals)


def fill_kept(rehearsals: Sequence[Rehearsal]) -> None:
    for rehearsal in rehearsals:
        if rehearsal.kept_tensors():
            step = rehearsal.step
            _fill(rehearsal, [torch.zeros(shape, dtype=x, device=step.device) for shape, x in step.kinds])


def _fill(rehearsal: Rehearsal, values: list[torch.Tensor]) -> None:
    """If torch fails, the tensors that it has not made become zeros."""
    # A checkpoint counts what is saved, and its second run finds the cache full.
    own = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)
    try:
        with contextlib.nullcontext() if saved_tensor_hooks(True) is None else own:
            rehearsal.script.run(values, rehearsal.held, rehearsal.step.device.type)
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
