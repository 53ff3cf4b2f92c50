"""The way from `RNN.forward` straight to the entry of its code, which checks the arrays itself."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from recurro.api.rnn.memory import StridedArray
from recurro.compiler.training.jobs import Job

#: What the states that the caller has left out are called.
ZEROS = "zeros"
#: The name of that input in a layer's source.
_LENGTHS = "lengths"


class ShortInference:
    """Runs a job again with the weights among its `inputs`, on a new x, `count` new states and any lengths.

    States that were left out stay so.
    """

    def __init__(self, job: Job, inputs: Sequence[StridedArray], count: int, gpu: int | None) -> None:
        try_run: Any = job.executable.try_run
        self._try_run = try_run if gpu is None else partial(try_run, raises_late=True)
        self._count, own = count, 1 if inputs[1].what == ZEROS else 1 + count
        names = [x.name for x in job.executable.signature.inputs]
        self._names = names[:own]
        pairs = zip(names[own:], inputs[own:], strict=True)
        self._fixed = {name: x.array for name, x in pairs if name != _LENGTHS}

    def run(self, x: Any, state: Any, lengths: Any) -> tuple[Any, Any] | None:
        """As `RNN.forward`. It gives None if the arrays need checks."""
        if self._count == 1 or state is None:
            state = (state,)
        elif type(state) not in (tuple, list) or len(state) != self._count:
            return None
        feeds = self._fixed.copy()
        feeds.update(zip(self._names, (x, *state)))  # noqa: B905 - a keyword would slow the smallest calls
        if lengths is not None:
            feeds[_LENGTHS] = lengths
        if (outputs := self._try_run(feeds)) is None:
            return None
        y, *final = outputs.values()
        return y, final[0] if self._count == 1 else tuple(final)


def short_way_for(
    job: Job, inputs: Sequence[StridedArray], outputs: Sequence[StridedArray], count: int, gpu: int | None
) -> ShortInference | None:
    """The short way after an inference of a layer with `count` states, if its arrays were all row-major."""
    given = [x for x in inputs if x.what != ZEROS]
    is_plain = len(inputs) - len(given) in (0, count) and not any(x.strides for x in (*given, *outputs))
    return ShortInference(job, inputs, count, gpu) if is_plain else None
