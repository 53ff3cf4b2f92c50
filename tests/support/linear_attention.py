"""Operands of the linear attention ops, and their equations as a loop in float64."""

import numpy as np

from support.nodes import Fed


def keys(*shape, dtype="float32"):
    """Short enough that a delta rule does not diverge."""
    return Fed(shape, dtype, lambda rng, shape, sizes: rng.uniform(-0.5, 0.5, shape))


def decays(*shape, dtype="float32"):
    """Logarithms of gates, some of which are exactly 1, tiny, or exactly 0."""
    return Fed(
        shape, dtype, lambda rng, shape, sizes: rng.choice([0, -0.05, -0.3, -1, -80, -np.inf], shape, p=_ODDS)
    )


def rates(*shape, dtype="float32"):
    return Fed(shape, dtype, lambda rng, shape, sizes: rng.random(shape))


_ODDS = [0.2, 0.4, 0.2, 0.14, 0.03, 0.03]


def attention_loop(q, k, v, state=None, decay=None, beta=None, *, queries, heads, scale=None):
    """Gives the output, the last state and all the states, of operands [B, T, heads * size]."""
    (batch, steps), depth, width = q.shape[:2], q.shape[2] // queries, v.shape[2] // heads
    dtype, state_dtype, reads = q.dtype, (q if state is None else state).dtype, max(queries, heads)

    def spread(x, size, count):
        x = x.astype(np.float64).reshape(batch, steps, x.shape[2] // size, size)
        return np.repeat(x, count // x.shape[2], 2)

    q, k, v = spread(q, depth, reads), spread(k, depth, heads), spread(v, width, heads)
    s = np.zeros((batch, heads, depth, width)) if state is None else state.astype(np.float64)
    y, states = np.zeros((batch, steps, reads, width)), np.zeros((batch, steps, *s.shape[1:]))
    for t in range(steps):
        if decay is not None:
            s = np.exp(spread(decay, decay.shape[2] // heads, heads)[:, t, ..., None]) * s
        u = v[:, t]
        if beta is not None:
            u = spread(beta, 1, heads)[:, t] * (u - np.einsum("bhk,bhkv->bhv", k[:, t], s))
        states[:, t] = s = s + np.einsum("bhk,bhv->bhkv", k[:, t], u)
        y[:, t] = np.einsum("bhk,bhkv->bhv", q[:, t], np.repeat(s, reads // heads, 1)) * (
            scale or depth**-0.5
        )
    y = y.reshape(batch, steps, reads * width)
    return y.astype(dtype), s.astype(state_dtype), states.astype(state_dtype)
