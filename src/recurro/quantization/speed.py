"""Times one call of a model before and after quantizing, on this machine's CPU."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from recurro.api.generating import completed_shapes, generate
from recurro.api.model import Model
from recurro.errors import InputError
from recurro.quantization.calibration import Calibration, Feeds
from recurro.runtime.race import race

_ROUNDS, _BURST_SECONDS = 9, 1e-3


@dataclass(frozen=True)
class Speed:
    """The median seconds of a call, on inputs of these `shapes`."""

    before: float
    after: float
    shapes: dict[str, list[int]]


def speed_of(before: Model, after: Model, data: Calibration | None) -> Speed:
    """On the first feed of the calibration `data`, or without any, on generated inputs.

    Raises an InputError if no inputs can be found that the model takes."""
    feeds = data.first_call(before) if data else _generated_feeds(before)
    times = race(
        {"before": partial(before.run, feeds), "after": partial(after.run, feeds)},
        rounds=_ROUNDS,
        burst=_BURST_SECONDS,
    )
    shapes = {name: list(x.shape) for name, x in feeds.items() if isinstance(x, np.ndarray)}
    return Speed(times.median("before"), times.median("after"), shapes)


def _generated_feeds(model: Model) -> Feeds:
    if any(node.op == "loop" for node in model.core.source.graph.walk()):
        raise InputError("a Loop may never end on generated inputs")
    shapes, rng = completed_shapes(model.inputs, {}), np.random.default_rng(0)
    return {x.name: generate(x, shapes[x.name], rng)[0] for x in model.inputs}
