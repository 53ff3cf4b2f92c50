"""Leaves a call of a `Recurrent` to a plain loop, if it needs a rehearsal and is too short to pay for one."""

from collections.abc import Sequence

import torch

from recurro.frontends.torch.internals import has_saved_tensor_hooks

#: A call is short if its loop makes at most so many calls of torch. Without gradients it may have a few steps
#: more, since the rehearsal spends that long on each of one step's calls.
_SHORT_CALLS, _SHORT_STEPS = 40, {False: 6, True: 0}
#: It must also have at most about so many multiply-adds. Fewer rows than `_LEAST_ROWS` take no less time.
_SHORT_WORK, _LEAST_ROWS = 1 << 23, 8
#: A cell with slots is watched closely for two steps. That costs as much as so many steps of a small x.
_WATCHED_STEPS, _WATCHED_ELEMENTS = 64, 1 << 18
#: So many short calls get kernels all the same: those that try a cell out, or warm it up for a CUDA graph.
_TRIAL_CALLS = 16


class ShortCalls:
    """The short calls of the program `key`, whose cell has `held` tensors and makes so many `calls`."""

    def __init__(self, key: str, held: Sequence[torch.Tensor], calls: int, has_slots: bool) -> None:
        self._has_slots = has_slots
        self.key, self._weights, self._trials = key, sum(x.numel() for x in held), 0
        self._steps = {mode: max(1, n + _SHORT_CALLS // max(calls, 1)) for mode, n in _SHORT_STEPS.items()}

    def prefers_loop(self, x: torch.Tensor, batch_first: bool) -> bool:
        """Whether a call on `x` is short, and the kernels have had their trial. It counts the call."""
        shape = x.shape
        steps, rows = shape[batch_first], max(shape[not batch_first], _LEAST_ROWS)
        is_small = self._has_slots and x.numel() <= _WATCHED_ELEMENTS
        most = _WATCHED_STEPS if is_small else self._steps[torch.is_grad_enabled()]
        if type(x) is not torch.Tensor or not 0 < steps <= most:
            return False
        if steps * rows * self._weights > _SHORT_WORK:
            return False
        if self._trials < _TRIAL_CALLS:
            self._trials += 1
            return False
        # The two passes of a checkpoint must save the same, and a CUDA graph's replay rehearses nothing.
        return not (has_saved_tensor_hooks() or (x.is_cuda and torch.cuda.is_current_stream_capturing()))
