"""Spares the calls of a `Recurrent` their rehearsal, which costs as much as a few small steps of a loop.

What one of torch's own cells does is known without a rehearsal. Any other cell is better left to a plain loop
in calls that are too short to pay for one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from recurro.frontends.torch.internals import has_saved_tensor_hooks
from recurro.frontends.torch.nests import Nest, flatten, rebuild
from recurro.frontends.torch.script import autocast_of
from recurro.frontends.torch.standard import is_untouched
from recurro.torch.eager import run_again

#: A call is short if its loop makes at most so many calls of torch. Without gradients it may have a few steps
#: more, since the rehearsal spends that long on each of one step's calls.
_SHORT_CALLS, _SHORT_STEPS = 40, {False: 6, True: 0}
#: It must also have at most about so many multiply-adds. Fewer rows than `_LEAST_ROWS` take no less time.
_SHORT_WORK, _LEAST_ROWS = 1 << 23, 8
#: So many short calls get kernels all the same: those that try a cell out, or warm it up for a CUDA graph.
_TRIAL_CALLS = 16


class _Rehearsed(NamedTuple):
    """A call's program, the form of its results, and what was learnt of the cell's tensors."""

    key: str
    results: Nest
    weights: int
    #: The calls of torch in one step.
    calls: int
    #: For one of torch's own cells: the call's `_form_of`, and the names of the parameters that it takes.
    form: object
    names: Sequence[str]


class ShortCalls:
    """What the latest rehearsal of a layer says about its later calls."""

    def __init__(self) -> None:
        self._latest: _Rehearsed | None = None
        self._trials = 0

    def note(
        self,
        layer: Any,
        nest: Nest,
        key: str,
        results: Nest,
        tensors: Sequence[Any],
        held: Sequence[Any],
        calls: int,
    ) -> None:
        """Hears of a rehearsed call. Its program takes the `tensors` of `nest`, and then those `held`."""
        form, names = _form_of(layer, nest, tensors[0]), []
        if form is not None:
            own = {id(x): name for name, x in layer.cell._parameters.items()}
            names = [own[id(x)] for x in held if id(x) in own]
            # Two parameters that are one tensor now may not be so later.
            form = form if len(set(names)) == len(held) == 2 + 2 * layer.cell.bias else None
        if self._latest is None or self._latest.key != key:
            self._trials = 0
        self._latest = _Rehearsed(key, results, sum(x.numel() for x in held), max(calls, 1), form, names)

    def repeat(self, layer: Any, given: tuple[Any, ...]) -> Any:
        """The results of a call of one of torch's cells, if it is like an earlier one. If not, None.

        `given` is (x, state, static, lengths).
        """
        if (latest := self._latest) is None or latest.form is None:
            return None
        tensors: list[torch.Tensor] = []
        if latest.form != _form_of(layer, flatten(given, tensors), tensors[0]):
            return None
        held = map(layer._modules["cell"]._parameters.get, latest.names)
        results = run_again(latest.key, [*tensors, *held])
        return results and rebuild(latest.results, iter(results))

    def prefers_loop(self, x: torch.Tensor, batch_first: bool) -> bool:
        """Whether a call on `x` is short, and the kernels have had their trial. It counts the call."""
        latest = self._latest
        if latest is None or latest.form is not None or type(x) is not torch.Tensor:
            return False
        steps, rows = x.shape[batch_first], max(x.shape[not batch_first], _LEAST_ROWS)
        most = max(1, _SHORT_STEPS[torch.is_grad_enabled()] + _SHORT_CALLS // latest.calls)
        if not 0 < steps <= most or steps * rows * latest.weights > _SHORT_WORK:
            return False
        if self._trials < _TRIAL_CALLS:
            self._trials += 1
            return False
        # The two passes of a checkpoint must save the same, and a CUDA graph's replay rehearses nothing.
        return not (has_saved_tensor_hooks() or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


def _form_of(layer: Any, nest: Nest, x: torch.Tensor) -> object:
    """All that decides a call's trace beside its tensors' types, or None unless the cell is torch's own."""
    cell, static = layer._modules.get("cell"), nest[2][2][2]
    if static or not is_untouched(cell):
        return None
    absent = tuple([weight is None for weight in cell._parameters.values()])
    autocast = torch._C._is_any_autocast_enabled() and autocast_of(x.device.type)
    return (
        type(cell),
        vars(cell).get("nonlinearity"),
        absent,
        nest,
        layer.reverse,
        layer.batch_first,
        autocast,
    )
