"""Cells spelled as plain ops for the body of an ONNX Scan, each with its equations in NumPy beside it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

EPSILON = 2.0**-10


@dataclass(frozen=True)
class Cell:
    """Sizes are letters: I input, H hidden, P projection, and D and G for two and four times H."""

    carries: dict  # name to width; the body computes NAME_next
    sequences: dict  # name to width
    output: str  # the width of the body's y
    weights: dict  # name to shape
    body: str
    step: Callable  # (weights, *carries, *sequences) -> (*carries, y)
    reverse: bool = False


def _sigmoid(v):
    return 1 / (1 + np.exp(-v))


def _normalise(v):
    return (v - v.mean(-1, keepdims=True)) / np.sqrt(v.var(-1, keepdims=True) + EPSILON)


def _norm_ops(value, gain):
    """Ops that compute VALUE_norm."""
    return f"""
        {value}_mean = ReduceMean <axes = [-1]> ({value})
        {value}_centred = Sub({value}, {value}_mean)
        {value}_square = Mul({value}_centred, {value}_centred)
        {value}_variance = ReduceMean <axes = [-1]> ({value}_square)
        {value}_padded = Add({value}_variance, epsilon)
        {value}_deviation = Sqrt({value}_padded)
        {value}_unit = Div({value}_centred, {value}_deviation)
        {value}_norm = Mul({value}_unit, {gain})
    """


def _cell_update_ops(suffix=""):
    """Ops that compute o and c_next from the four gates' inputs."""
    return f"""
        i = Sigmoid(zi{suffix})
        f = Sigmoid(zf{suffix})
        g = Tanh(zg{suffix})
        o = Sigmoid(zo{suffix})
        kept = Mul(f, c)
        added = Mul(i, g)
        c_next = Add(kept, added)
    """


def _cell_update(c, zi, zf, zg, zo):
    return _sigmoid(zo), _sigmoid(zf) * c + _sigmoid(zi) * np.tanh(zg)


_GATE_OPS = """
    xw = MatMul(x, W)
    hr = MatMul(h, R)
    both = Add(xw, hr)
    z = Add(both, bias)
    zi, zf, zg, zo = Split <axis = 1> (z)
"""

_NORMALISED_OUTPUT_OPS = f"""
    {_norm_ops("c_next", "gain_c")}
    squashed = Tanh(c_next_norm)
    h_next = Mul(o, squashed)
    y = Identity(h_next)
"""


def _classic_gru(p, h, x):
    z, r = np.split(_sigmoid(x @ p.W + h @ p.R + p.bias), 2, axis=1)
    h = (1 - z) * np.tanh(x @ p.Wn + (r * h) @ p.Rn) + z * h
    return h, h


CLASSIC_GRU = Cell(
    carries={"h": "H"},
    sequences={"x": "I"},
    output="H",
    weights={"W": "ID", "R": "HD", "bias": "D", "Wn": "IH", "Rn": "HH"},
    body="""
        xw = MatMul(x, W)
        hr = MatMul(h, R)
        both = Add(xw, hr)
        biased = Add(both, bias)
        gates = Sigmoid(biased)
        z, r = Split <axis = 1> (gates)
        reset = Mul(r, h)
        xn = MatMul(x, Wn)
        hn = MatMul(reset, Rn)
        zn = Add(xn, hn)
        n = Tanh(zn)
        share = Sub(one, z)
        added = Mul(share, n)
        kept = Mul(z, h)
        h_next = Add(added, kept)
        y = Identity(h_next)
    """,
    step=_classic_gru,
)


def _projected_lstm(p, h, c, x):
    o, c = _cell_update(c, *np.split(x @ p.W + h @ p.R + p.bias, 4, axis=1))
    h = (o * np.tanh(c)) @ p.projection
    return h, c, h


PROJECTED_LSTM = Cell(
    carries={"h": "P", "c": "H"},
    sequences={"x": "I"},
    output="P",
    weights={"W": "IG", "R": "PG", "bias": "G", "projection": "HP"},
    body=f"""
        {_GATE_OPS}
        {_cell_update_ops()}
        squashed = Tanh(c_next)
        wide = Mul(o, squashed)
        h_next = MatMul(wide, projection)
        y = Identity(h_next)
    """,
    step=_projected_lstm,
)


def _layer_norm_lstm(p, h, c, x):
    z = _normalise(x @ p.W) * p.gain_x + _normalise(h @ p.R) * p.gain_h + p.bias
    o, c = _cell_update(c, *np.split(z, 4, axis=1))
    h = o * np.tanh(_normalise(c) * p.gain_c)
    return h, c, h


# Each product is normalised across all four gates.
LAYER_NORM_LSTM = Cell(
    carries={"h": "H", "c": "H"},
    sequences={"x": "I"},
    output="H",
    weights={"W": "IG", "R": "HG", "bias": "G", "gain_x": "G", "gain_h": "G", "gain_c": "H"},
    body=f"""
        xw = MatMul(x, W)
        hr = MatMul(h, R)
        {_norm_ops("xw", "gain_x")}
        {_norm_ops("hr", "gain_h")}
        both = Add(xw_norm, hr_norm)
        z = Add(both, bias)
        zi, zf, zg, zo = Split <axis = 1> (z)
        {_cell_update_ops()}
        {_NORMALISED_OUTPUT_OPS}
    """,
    step=_layer_norm_lstm,
)


def _gate_norm_lstm(p, h, c, x):
    gates = np.split(x @ p.W + h @ p.R + p.bias, 4, axis=1)
    gains = (p.gain_i, p.gain_f, p.gain_g, p.gain_o)
    o, c = _cell_update(c, *(_normalise(z) * gain for z, gain in zip(gates, gains, strict=True)))
    h = o * np.tanh(_normalise(c) * p.gain_c)
    return h, c, h


# The other common layer-norm LSTM: each gate is normalised by itself.
GATE_NORM_LSTM = Cell(
    carries={"h": "H", "c": "H"},
    sequences={"x": "I"},
    output="H",
    weights={"W": "IG", "R": "HG", "bias": "G"} | {f"gain_{gate}": "H" for gate in "ifgoc"},
    body=f"""
        {_GATE_OPS}
        {"".join(_norm_ops(f"z{gate}", f"gain_{gate}") for gate in "ifgo")}
        {_cell_update_ops("_norm")}
        {_NORMALISED_OUTPUT_OPS}
    """,
    step=_gate_norm_lstm,
)


def _ind_rnn(p, h, x):
    h = np.maximum(x @ p.W + p.u * h + p.bias, 0)
    return h, h


IND_RNN = Cell(
    carries={"h": "H"},
    sequences={"x": "I"},
    output="H",
    weights={"W": "IH", "u": "H", "bias": "H"},
    body="""
        xw = MatMul(x, W)
        kept = Mul(u, h)
        both = Add(xw, kept)
        z = Add(both, bias)
        h_next = Relu(z)
        y = Identity(h_next)
    """,
    step=_ind_rnn,
)


def _lstm_backward(p, dh, dc, dy, gates, c, c_before):
    i, f, g, o = np.split(gates, 4, axis=1)
    dh = dh + dy
    dc = dc + dh * o * (1 - np.tanh(c) ** 2)
    parts = (
        dc * g * i * (1 - i),
        dc * c_before * f * (1 - f),
        dc * i * (1 - g**2),
        dh * np.tanh(c) * o * (1 - o),
    )
    dz = np.concatenate(parts, axis=1)
    return dz @ p.R, dc * f, dz


def _sigmoid_gradient_ops(gate):
    """Ops that compute dzGATE from dGATE."""
    return f"""
        {gate}_rest = Sub(one, {gate})
        {gate}_slope = Mul({gate}, {gate}_rest)
        dz{gate} = Mul(d{gate}, {gate}_slope)
    """


LSTM_BACKWARD = Cell(
    carries={"dh": "H", "dc": "H"},
    sequences={"dy": "H", "gates": "G", "c": "H", "c_before": "H"},
    output="G",
    weights={"R": "GH"},
    body=f"""
        i, f, g, o = Split <axis = 1> (gates)
        dh_total = Add(dh, dy)
        squashed = Tanh(c)
        squashed_square = Mul(squashed, squashed)
        squashed_slope = Sub(one, squashed_square)
        dsquashed = Mul(dh_total, o)
        dc_added = Mul(dsquashed, squashed_slope)
        dc_total = Add(dc, dc_added)
        di = Mul(dc_total, g)
        df = Mul(dc_total, c_before)
        dg = Mul(dc_total, i)
        do = Mul(dh_total, squashed)
        {"".join(_sigmoid_gradient_ops(gate) for gate in "ifo")}
        g_square = Mul(g, g)
        g_slope = Sub(one, g_square)
        dzg = Mul(dg, g_slope)
        y = Concat <axis = 1> (dzi, dzf, dzg, dzo)
        dh_next = MatMul(y, R)
        dc_next = Mul(dc_total, f)
    """,
    step=_lstm_backward,
    reverse=True,
)

CELLS = {
    "classic_gru": CLASSIC_GRU,
    "projected_lstm": PROJECTED_LSTM,
    "layer_norm_lstm": LAYER_NORM_LSTM,
    "gate_norm_lstm": GATE_NORM_LSTM,
    "ind_rnn": IND_RNN,
    "lstm_backward": LSTM_BACKWARD,
}
