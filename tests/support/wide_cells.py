"""Cells with heads or a matrix state, in several spellings, as scans of primitives."""

import numpy as np

from recurro.engines.reference import ReferenceEngine
from recurro.ir.dims import Symbol
from recurro.ops import array as a
from recurro.ops.builder import broadcast_to, pointwise, reshape
from recurro.ops.control import scan
from support.random_graphs import Draft
from support.slopes import Problem

STEPS, BATCH = Symbol("T", 2), Symbol("B", 2)


def tanh(x):
    return pointwise("tanh", x)


def sigmoid(x):
    return pointwise("sigmoid", x)


def column(x):
    return a.unsqueeze(x, x.rank)


def row(x):
    return a.unsqueeze(x, x.rank - 1)


def swapped(x, first=0):
    return a.move_axis(x, first, first + 1)


def times(x, y):
    """A product whose batch axes are broadcast."""
    batch = max(x.shape[:-2], y.shape[:-2], key=len)
    x, y = (
        broadcast_to(reshape(z, (1,) * (len(batch) + 2 - z.rank) + z.shape), (*batch, *z.shape[-2:]))
        for z in (x, y)
    )
    return x @ y


#: Ways to write a vector [..., k] times a matrix [..., k, n].
SPELLINGS = {
    "row": lambda x, m: a.squeeze(times(row(x), m), x.rank - 1),
    "column": lambda x, m: a.squeeze(times(swapped(m, m.rank - 2), column(x)), x.rank),
    "sum": lambda x, m: a.reduce("add", column(x) * m, [x.rank - 1], keep=False),
    "bmm": lambda x, m: swapped(swapped(x) @ m),
}


def heads(draft, batch, layout, spelling, count=3, size=8):
    """A gated cell whose heads have their own weights. In its state they are flat, first or second."""
    weights = draft.input(count, size, 2 * size) * 0.3
    shape = {"flat": (batch, count * size), "first": (count, batch, size), "second": (batch, count, size)}[
        layout
    ]

    def step(state, current):
        h, x = (
            swapped(x) if layout == "first" else reshape(x, (batch, count, size)) for x in (*state, *current)
        )
        gate, new = a.split(SPELLINGS[spelling](h, weights), 2)
        h = sigmoid(gate) * tanh(new + x)
        return [h := swapped(h) if layout == "first" else reshape(h, shape)], [h]

    return step, [shape], [shape]


def mamba(draft, batch, channels=48, size=16):
    rates = -sigmoid(draft.input(channels, size))

    def step(state, current):
        x, dt, b, c = current
        dt = sigmoid(dt)
        h = pointwise("exp", column(dt) * rates) * state[0] + column(dt * x) * row(tanh(b))
        return [h], [a.reduce("add", h * row(c), [2], keep=False)]

    return step, [(batch, channels, size)], [(batch, n) for n in (channels, channels, size, size)]


def mamba_block(draft, batch, channels=32):
    """Mamba between two projections. The first also takes the input before, which is one more state."""
    inner, states, _ = mamba(draft, batch, channels)
    before, after = (draft.input(channels, n) * 0.2 for n in (2 * channels + 32, 8))

    def step(state, current):
        (h,), (y,) = inner(state, a.split((current[0] + state[1]) @ before, [channels, channels, 16, 16]))
        return [h, current[0]], [y @ after]

    return step, [*states, (batch, channels)], [(batch, channels)]


def projected_heads(draft, batch):
    inner, states, sequences = heads(draft, batch, "flat", "bmm")
    weights = draft.input(states[0][1], 8)

    def step(state, current):
        following, (h,) = inner(state, current)
        return following, [h @ weights]

    return step, states, sequences


def delta_rule(draft, batch, spelling, transposed=False, count=2, keys=12, values=32):
    def step(state, current):
        (q, k, v, g), product = current, SPELLINGS[spelling]
        memory = column(sigmoid(g)) * (swapped(state[0], 2) if transposed else state[0])
        memory += column(k := k * 0.2) * row(v - product(k, memory))
        return [swapped(memory, 2) if transposed else memory], [product(q, memory)]

    state = (batch, count, *((values, keys) if transposed else (keys, values)))
    return step, [state], [(batch, count, n) for n in (keys, keys, values, keys)]


def matrix_rnn(draft, batch, count=2, keys=32, values=20):
    """tanh(S W + k v^T), read by a query."""
    weights = draft.input(count, values, values) * 0.2

    def step(state, current):
        q, k, v = current
        memory = tanh(times(state[0], weights) + column(k) * row(v))
        return [memory], [SPELLINGS["row"](q, memory)]

    return step, [(batch, count, keys, values)], [(batch, count, n) for n in (keys, keys, values)]


def problem(cell, *arguments, batch=3, steps=STEPS.dim, lengths=None, reverse=False, **options):
    """A scan of 5 steps over the cell, with its gradients."""
    draft = Draft(sizes={STEPS: 5, BATCH: 3})
    step, states, sequences = cell(draft, batch, *arguments, **options)
    first, sequences = [draft.input(*x) for x in states], [draft.input(steps, *x) for x in sequences]
    if lengths is not None:
        lengths = a.bounded(draft.input(batch, values=np.array(lengths)), 0, steps, "lengths")
    last, stacks = scan(draft.builder, step, first, sequences, steps, reverse=[reverse], lengths=lengths)
    return Problem(draft, [*last, *stacks])


def check_gradients(given, engine):
    for actual, expected in zip(given.gradients(engine), given.gradients(ReferenceEngine()), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.abs(expected).max())
