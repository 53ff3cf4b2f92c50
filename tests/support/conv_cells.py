"""A convolutional cell, as a scan of primitives."""

import numpy as np

from recurro.ops import array as a
from recurro.ops import primitives as p
from recurro.ops.builder import broadcast_to, pointwise
from recurro.ops.control import scan
from support.random_graphs import zero_padded

STEPS = 3


def conv_gru(draft, shape, hidden, dtype=None, *, ragged=False):
    """The last state and all states, for inputs [N, C, *space]. Factors are rounded to `dtype`."""
    batch, channels, *space = shape
    x, first = draft.input(STEPS, *shape), draft.input(batch, hidden, *space)
    ones = (1,) * len(space)

    def convolution(outputs):
        size = (outputs, channels + hidden, *[3] * len(space))
        w = a.cast(
            draft.input(*size, values=draft.numbers(size, np.prod(size[1:]) ** -0.5)), dtype or x.dtype
        )
        bias = broadcast_to(draft.input(1, outputs, *ones), (batch, outputs, *space))
        op = p.Conv(ones, ones, ones, ones, 1)
        return lambda *parts: draft.builder.emit(op, a.cast(a.concat(parts, 1), w.dtype), w) + bias

    gates, new = convolution(2 * hidden), convolution(hidden)

    def step(state, current):
        (h,), (x_t,) = state, current
        r, z = a.split(pointwise("sigmoid", gates(x_t, h)), 2, 1)
        h = (1 - z) * h + z * pointwise("tanh", new(x_t, r * h))
        return [h], [h]

    lengths = np.arange(draft.size(batch)) % STEPS + 1
    ends = a.bounded(draft.input(batch, values=lengths), 0, STEPS, "lengths") if ragged else None
    last, stacks = scan(
        draft.builder, step, [first], [zero_padded(x, ends) if ragged else x], STEPS, lengths=ends
    )
    return [*last, *stacks]
