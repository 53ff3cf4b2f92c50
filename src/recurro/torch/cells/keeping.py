"""Looks after the tensors that a cell leaves in the user's objects.

Those in a cache, such as a mask, are stand-ins when the rehearsals end, and depend on no input. torch makes
the calls of the step again with data, and each stand-in turns into its result where it lies, so nobody has to
find the places.
"""

import contextlib
import gc
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from recurro.frontends.torch.effects.watcher import young_objects
from recurro.frontends.torch.internals import has_saved_tensor_hooks
from recurro.frontends.torch.leftovers import KeptValues
from recurro.frontends.torch.nests import tensors_in
from recurro.frontends.torch.recorder import unrecorded_calls
from recurro.frontends.torch.rehearsal import Rehearsal
from recurro.frontends.torch.survey import Survey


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
    # Nothing that is drawn here is kept, and that second run must find the generator as the first did.
    device, draws = rehearsal.step.device, any(call.draws for call in rehearsal.script.calls)
    forked = torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=draws)
    try:
        with own if has_saved_tensor_hooks() else contextlib.nullcontext(), forked:
            rehearsal.exact_script.run(values, rehearsal.held, rehearsal.step.device.type)
    finally:
        for n, x in _taken(rehearsal).items():
            real = values[n] if n < len(values) else torch.zeros(x.shape, dtype=x.dtype, device=x.device)
            torch.utils.swap_tensors(x, real.clone())
            _let_copy(x)


def leaving(leftovers: KeptValues, results: Sequence[Any]) -> tuple[Any, Any]:
    """Gives y and the last state of a trace's results, once the cell's slots hold their parts of those."""
    if leftovers.slots:
        for tensor in leftovers.store(tensors_in(results[1:])):
            _let_copy(tensor)
    return results[0], results[1]


@contextlib.contextmanager
def leaving_copiable() -> Iterator[None]:
    """Lets `deepcopy` take the tensors that the code inside keeps. They are among the youngest objects."""
    collects = gc.isenabled()
    gc.disable()
    try:
        earlier = young_objects()
        yield
        for x in gc.get_objects(0) if torch.is_grad_enabled() else ():
            if type(x) is torch.Tensor and id(x) not in earlier:
                _let_copy(x)
    finally:
        if collects:
            gc.enable()


def _let_copy(tensor: torch.Tensor) -> None:
    """torch copies no tensor with a history, and so no cell that holds one. Its copy is to be detached."""
    if not tensor.is_leaf:
        detached = _Detached(tensor)
        vars(tensor).update(__deepcopy__=detached.copied, __reduce_ex__=detached.reduced)


class _Detached(weakref.ref[torch.Tensor]):
    def copied(self, memo: dict[int, Any]) -> Any:
        return torch.Tensor.detach(self()).clone()

    def reduced(self, protocol: int) -> Any:
        """As torch's own, which would take these two methods for attributes to save."""
        return torch.Tensor.detach(self()).requires_grad_().__reduce_ex__(protocol)


def _taken(rehearsal: Rehearsal) -> dict[int, torch.Tensor]:
    """A tensor cannot be swapped while a weak reference to it lives."""
    tensors, rehearsal.kept = rehearsal.kept_tensors(), {}
    return tensors
