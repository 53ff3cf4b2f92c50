"""ONNX's RNN, LSTM and GRU in float64, one row and one step at a time, sharing no code with recurro."""

import ml_dtypes
import numpy as np

OPERANDS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
DEFAULT_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}

# Each function, with the default of every parameter that it takes; None where there is no default.
ACTIVATIONS = {
    "relu": (lambda v: np.maximum(v, 0), {}),
    "tanh": (np.tanh, {}),
    "sigmoid": (lambda v: 0.5 + 0.5 * np.tanh(0.5 * v), {}),
    "affine": (lambda v, alpha, beta: alpha * v + beta, {"alpha": None, "beta": None}),
    "leakyrelu": (lambda v, alpha: np.where(v < 0, alpha * v, v), {"alpha": 0.01}),
    "thresholdedrelu": (lambda v, alpha: np.where(v <= alpha, 0, v), {"alpha": 1.0}),
    "scaledtanh": (lambda v, alpha, beta: alpha * np.tanh(beta * v), {"alpha": None, "beta": None}),
    "hardsigmoid": (lambda v, alpha, beta: np.clip(alpha * v + beta, 0, 1), {"alpha": 0.2, "beta": 0.5}),
    "elu": (lambda v, alpha: np.where(v < 0, alpha * np.expm1(np.minimum(v, 0)), v), {"alpha": 1.0}),
    "softsign": (lambda v: v / (1 + np.abs(v)), {}),
    "softplus": (lambda v: np.maximum(v, 0) + np.log1p(np.exp(-np.abs(v))), {}),
}


def fill_activations(listed, per_direction, directions):
    """One entry for each activation of each direction, from a list that may be short."""
    if len(listed) <= per_direction:
        return (listed + listed[-1:] * (per_direction - len(listed))) * directions
    total = per_direction * directions
    return (listed + listed[-1:] * (total - len(listed)))[:total]


def _activations(op, attributes, directions):
    """For each direction, its activations with their parameters bound."""
    count = len(DEFAULT_ACTIVATIONS[op])
    listed = [name.lower() for name in attributes.get("activations") or DEFAULT_ACTIVATIONS[op]]
    queues = {key: iter(attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")}

    def bind(name):
        function, defaults = ACTIVATIONS[name]
        parameters = {key: next(queues[key], default) for key, default in defaults.items()}
        return lambda v: function(v, **parameters)

    bound = [bind(name) for name in fill_activations(listed, count, directions)]
    return [bound[d * count : (d + 1) * count] for d in range(directions)]


def _rnn_step(x, state, weights, activations, clip, attributes):
    (h,), (w, r, wb, rb, _), (f,) = state, weights, activations
    return (f(clip(w @ x + r @ h + wb + rb)),)


def _gru_step(x, state, weights, activations, clip, attributes):
    (h,), (w, r, wb, rb, _), (f, g) = state, weights, activations
    xz, xr, xn = np.split(w @ x + wb, 3)
    hz, hr, hn = np.split(r @ h + rb, 3)
    update, reset = f(clip(xz + hz)), f(clip(xr + hr))
    if attributes.get("linear_before_reset"):
        recurrent = reset * hn
    else:
        recurrent = np.split(r, 3)[2] @ (reset * h) + np.split(rb, 3)[2]
    return ((1 - update) * g(clip(xn + recurrent)) + update * h,)


def _lstm_step(x, state, weights, activations, clip, attributes):
    (h, c), (w, r, wb, rb, peepholes), (f, g, squash) = state, weights, activations
    zi, zo, zf, zc = np.split(w @ x + r @ h + wb + rb, 4)
    pi, po, pf = np.split(peepholes, 3)
    input_gate = f(clip(zi + pi * c))
    forget_gate = 1 - input_gate if attributes.get("input_forget") else f(clip(zf + pf * c))
    c = forget_gate * c + input_gate * g(clip(zc))
    return f(clip(zo + po * c)) * squash(c), c


STEPS = {"RNN": _rnn_step, "GRU": _gru_step, "LSTM": _lstm_step}


class _Rounding(np.ndarray):
    """A matrix that rounds the vectors that it multiplies to bfloat16."""

    def __matmul__(self, vector):
        return np.asarray(self) @ vector.astype(ml_dtypes.bfloat16).astype(np.float64)


def evaluate_layer(op, attributes, operands, rounds_vectors=False):
    """Y, Y_h and, for an LSTM, Y_c. `operands` holds those of `OPERANDS` that are present."""
    given = {name: np.asarray(value, np.float64) for name, value in operands.items()}
    batch_first = attributes.get("layout", 0) == 1
    if batch_first:
        given |= {name: given[name].swapaxes(0, 1) for name in {"X", "initial_h", "initial_c"} & set(given)}
    x, w, r = given["X"], given["W"], given["R"]
    if rounds_vectors:
        w, r = w.view(_Rounding), r.view(_Rounding)
    (steps, batch, _), (directions, gate_rows, hidden) = x.shape, r.shape
    bias = given.get("B", np.zeros((directions, 2 * gate_rows)))
    peepholes = given.get("P", np.zeros((directions, 3 * hidden)))
    lengths = given.get("sequence_lens", np.full(batch, steps)).astype(int)
    states = ("initial_h", "initial_c") if op == "LSTM" else ("initial_h",)
    initial = [given.get(name, np.zeros((directions, batch, hidden))) for name in states]
    bound = attributes.get("clip", np.inf)

    y = np.zeros((steps, directions, batch, hidden))
    finals = np.zeros((len(states), directions, batch, hidden))
    for d, activations in enumerate(_activations(op, attributes, directions)):
        backwards = d == 1 or attributes.get("direction", "forward").lower() == "reverse"
        weights = (w[d], r[d], *np.split(bias[d], 2), peepholes[d])
        for row, length in enumerate(lengths):
            state = [start[d, row] for start in initial]
            for t in reversed(range(length)) if backwards else range(length):
                state = STEPS[op](
                    x[t, row], state, weights, activations, lambda v: np.clip(v, -bound, bound), attributes
                )
                y[t, d, row], finals[:, d, row] = state[0], state
    if batch_first:
        y, finals = y.transpose(2, 0, 1, 3), finals.swapaxes(1, 2)
    return dict(zip(("Y", "Y_h", "Y_c"), (y, *finals), strict=False))
