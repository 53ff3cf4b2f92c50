"""The way from `RNN.forward` straight to the entry of its code, which checks the arrays itself."""

from collections.abc import Sequence
from typing import Any

from recurro.api.rnn.memory import StridedArray
from recurro.compiler.training.jobs import Job

#: What the states that the caller has left out are called.
ZEROS = "zeros"


class ShortInference:
    """Runs a job again with the weights among its `inputs`, on a new x and `count` new states.

    If it `is_from_zero`, the states stay too.
    """

    def __init__(self, job: Job, inputs: Sequence[StridedArray], count: int) -> None:
        self._try_run, self._count, self.is_from_zero = job.executable.try_run, count, inputs[1].what == ZEROS
        names, own = [x.name for x in job.executable.signature.inputs], 1 if self.is_from_zero else 1 + count
        self._names = names[:own]
        self._fixed = {name: x.array for name, x in zip(names[own:], inputs[own:], strict=True)}

    def run(self, x: Any, state: Any) -> tuple[Any, Any] | None:
        """As `RNN.forward`. It gives None if the arrays need checks."""
        if self._count == 1 or state is None:
            state = (state,)
        elif type(state) not in (tuple, list) or len(state) != self._count:
            return None
        feeds = self._fixed.copy()
        feeds.update(zip(self._names, (x, *state)))  # noqa: B905 - a keyword would slow the smallest calls
        if (outputs := self._try_run(feeds)) is None:
            return None
        y, *final = outputs.values()
        return y, final[0] if self._count == 1 else tuple(final)


def short_way_for(
    job: Job, inputs: Sequence[StridedArray], outputs: Sequence[StridedArray], count: int
) -> ShortInference | None:
    """The short way after an inference of a layer with `count` states, if its arrays were all row-major."""
    given = [x for x in inputs[: 1 + count] if x.what != ZEROS]
    is_plain = len(given) in (1, 1 + count) and not any(x.strides for x in (*given, *outputs))
    return ShortInference(job, inputs, count) if is_plain else None
