"""Seeded arrays for a `recurro.RNN`, with the results and gradients that autograd gives in float64."""

from dataclasses import dataclass

import ml_dtypes  # noqa: F401
import numpy as np
import pytest

import recurro

torch = pytest.importorskip("torch")
from support.layer_autograd import run_layers  # noqa: E402

#: Of an error, as a share of the largest right value in its tensor.
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 8e-3, "bfloat16": 6e-2}


def leaves(nested):
    if isinstance(nested, dict | tuple | list):
        return [x for part in (nested.values() if isinstance(nested, dict) else nested) for x in leaves(part)]
    return [nested]


def mapped(function, nested):
    if isinstance(nested, dict):
        return {name: function(x) for name, x in nested.items()}
    return tuple(mapped(function, x) for x in nested) if isinstance(nested, tuple) else function(nested)


@dataclass
class Call:
    rnn: recurro.RNN
    weights: dict
    x: object
    state: object
    lengths: object
    dy: object
    dfinal: object

    @staticmethod
    def of(rnn, steps=5, batch=3, *, ragged=False, seed=0):
        """With lengths, the padding is NaN."""
        rng = np.random.default_rng(seed)

        def normal(shape, dtype, scale=1.0):
            return (rng.normal(size=shape) * scale).astype(dtype)

        def states(h_dtype, c_dtype):
            h = normal((count, batch, shown), h_dtype, 0.5)
            return (h, normal((count, batch, rnn.hidden_size), c_dtype, 0.5)) if rnn.cell == "lstm" else h

        count, shown = rnn.layers * (1 + ("bi" in rnn.direction)), rnn.projection_size or rnn.hidden_size
        weights = {w.name: normal(w.shape, w.dtype, 0.7 / w.shape[-1] ** 0.5) for w in rnn.weight_specs}
        x = normal((steps, batch, rnn.input_size), rnn.dtype)
        x = (x, rng.random((steps, batch)).astype(rnn.dtype)) if rnn.cell == "augru" else x
        dy = normal((steps, batch, shown * (1 + (rnn.direction == "bi_concat"))), rnn.gradient_dtype)
        lengths = rng.integers(0, steps + 1, batch, np.int32) if ragged else None
        for array in [*leaves(x), dy] if ragged else ():
            array[np.arange(steps)[:, None] >= lengths] = np.nan
        wide = rnn.gradient_dtype != rnn.dtype
        dfinal = states(rnn.gradient_dtype, rnn.gradient_dtype if wide else rnn.cell_dtype)
        return Call(rnn, weights, x, states(rnn.dtype, rnn.cell_dtype), lengths, dy, dfinal)

    def workspace(self):
        return np.full(self.rnn.workspace_size(*leaves(self.x)[0].shape[:2]), 255, np.uint8)

    def trained(self, **backward):
        """(y, final), and (dx, dstate, grads)."""
        rnn, workspace = self.rnn, self.workspace()
        packed = rnn.pack(self.weights)
        y, final = rnn.forward(packed, self.x, self.state, self.lengths, workspace)
        arguments = (packed, self.x, self.state, y, self.dy, self.dfinal)
        return (y, final), rnn.backward(*arguments, workspace=workspace, **backward)

    def expected(self):
        def tensor(array):
            return torch.tensor(array.astype(np.float64), requires_grad=True)

        x, state, weights = (mapped(tensor, given) for given in (self.x, self.state, self.weights))
        lengths = None if self.lengths is None else torch.tensor(self.lengths)
        y, final = run_layers(self.rnn, weights, leaves(x)[0], leaves(state), lengths, *leaves(x)[1:])
        pairs = zip([y, *final], leaves((self.dy, self.dfinal)), strict=True)
        sum((a * tensor(np.nan_to_num(b.astype(np.float64)))).sum() for a, b in pairs).backward()
        gradients = [torch.zeros_like(t) if t.grad is None else t.grad for t in leaves((x, state, weights))]
        return [t.detach().numpy() for t in (y, *final)], [t.numpy() for t in gradients]

    def assert_close(self, got, expected):
        for n, (a, b) in enumerate(zip(leaves(got), leaves(expected), strict=True)):
            limit = TOLERANCES[self.rnn.dtype] * np.abs(b).max(initial=0.1)
            np.testing.assert_allclose(
                np.asarray(a).astype(np.float64), b, 0, limit, strict=True, err_msg=f"{n}"
            )
