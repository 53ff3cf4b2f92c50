"""Small float models in the forms that exporters write, for quantizing."""

import numpy as np

from support.graphs import parse_model

_CELL = """
    from_x = MatMul(x, w)
    from_h = Gemm <transB = 1> (h, r)
    sums = Add(from_x, from_h)
    h_next = Tanh(sums)
    y = Identity(h_next)
"""


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def weights(**shapes):
    return {name: normal(*shape, seed=n) / 8 for n, (name, shape) in enumerate(shapes.items())}


def layers(opset=11):
    """W is cut from a larger constant, and the declared output shape is wrong."""
    text = """g (float[T, B, 12] X) => (float[7] Y) {
        W = Slice(whole, start, stop, axes)
        states = LSTM <hidden_size = 16, direction = "bidirectional"> (X, W, R)
        last = Gather <axis = 1> (states, one)
        unused, h = GRU <hidden_size = 8, linear_before_reset = 1> (last, GW, GR)
        Y = MatMul(h, dense)
    }"""
    stored = weights(whole=(2, 64, 20), R=(2, 64, 16), GW=(1, 24, 16), GR=(1, 24, 8), dense=(8, 5))
    return parse_model(text, stored | {"start": [3], "stop": [15], "axes": [2], "one": 1}, opset=opset)


def loop():
    """As Keras exports it: the weights are carries."""
    text = f"""g (float[6, 3, 12] X) => (float[6, 3, 16] Y) {{
        w_last, h_last, r_last, Y = Loop <body = step (
            int64 t, bool going, float[12, 16] w, float[3, 16] h, float[16, 16] r
        ) => (bool still, float[12, 16] w_next, float[3, 16] h_next, float[16, 16] r_next, float[3, 16] y) {{
            still = Identity(going)
            w_next = Identity(w)
            r_next = Identity(r)
            x = Gather(X, t)
            {_CELL}
        }}> (steps, yes, W, first, R)
    }}"""
    stored = weights(W=(12, 16), R=(16, 16), first=(3, 16)) | {"steps": 6, "yes": True}
    return parse_model(text, stored, opset=12)


def scan():
    text = f"""g (float[6, 3, 12] X) => (float[6, 3, 16] Y) {{
        h_last, Y = Scan <num_scan_inputs = 1, body = step (float[3, 16] h, float[3, 12] x)
            => (float[3, 16] h_next, float[3, 16] y) {{ {_CELL} }}> (first, X)
    }}"""
    return parse_model(text, weights(w=(12, 16), r=(16, 16), first=(3, 16)))


def frame():
    """One step, with the state in and out."""
    text = f"""g (float[B, 12] x, float[B, 16] h) => (float[B, 5] out, float[B, 16] h_next) {{
        {_CELL}
        out = MatMul(y, dense)
    }}"""
    return parse_model(text, weights(w=(12, 16), r=(16, 16), dense=(16, 5)))


def products():
    """Every other kind of product, one of them inside a function."""
    text = """g (float[6, 3, 12] X) => (float[6, 9, 5] Y) {
        wide = Conv <pads = [1, 1]> (X, filters)
        long = ConvTranspose <strides = [2], group = 2> (wide, spread)
        mixed = MatMul(left, long)
        Y = local.project(mixed, right)
    }
    <domain: "local", opset_import: ["" : 17]>
    project (a, b) => (c) { c = Einsum <equation = "nct,ut->ncu"> (a, b) }"""
    model = parse_model(text, weights(filters=(8, 3, 3), spread=(8, 5, 3), left=(9, 10), right=(5, 25)))
    model.opset_import.add(domain="local", version=1)
    return model
