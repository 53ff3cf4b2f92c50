"""Calls a random layer or product of odd sizes many times on several threads, and wants the same bits."""

import numpy as np

import recurro
from support.graphs import parse_model
from support.layers import Layer, optional_operands

_CALLS = 30


def trial(seed):
    rng = np.random.default_rng(seed)
    batch, hidden = (int(np.exp(rng.uniform(0, np.log(most)))) | 1 for most in (140, 260))
    threads, symbolic = int(rng.choice([2, 2, 3, 4, 7, 16])), rng.random() < 0.4
    if seed % 4 == 3:
        w = rng.standard_normal((hidden + 40, hidden), np.float32)
        text = "g (float[T, N, K] X) => (float[] Y) { p = MatMul(X, w) Y = Softmax(p) }"
        proto, feeds = parse_model(text, {"w": w}), {"X": rng.standard_normal((9, batch, len(w)), np.float32)}
        want = None
    else:
        op = ("RNN", "GRU", "LSTM")[seed % 4]
        direction = str(rng.choice(["forward", "reverse", "bidirectional"]))
        optional = tuple(x for x in optional_operands(op) if rng.random() < 0.5)
        layer = Layer(op, 16, hidden, {"direction": direction}, optional, seed=seed)
        proto, feeds = layer.model(), layer.feeds(steps=int(rng.integers(8, 40)), batch=batch)
        want = layer.expected(feeds)["Y"]
    shapes = {"X": ("T", "N", feeds["X"].shape[2])} if symbolic else None
    model = recurro.compile(proto, threads=threads, shapes=shapes)
    results = {b"".join(y.tobytes() for y in model.run(feeds).values()) for _ in range(_CALLS)}
    if len(results) > 1:
        return f"FAULT {len(results)} results: batch {batch}, {hidden} units, {threads} threads"
    if want is not None and not (error := np.abs(model.run(feeds)["Y"] - want).max()) < 1e-4:
        return f"FAULT differs by {error:.3g}: batch {batch}, {hidden} units, {threads} threads"
    return None
