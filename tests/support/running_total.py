"""A stream model with exact answers: its state is the running total of each frame's weighted sums."""

import numpy as np
import onnx

import recurro
from support.graphs import parse_model

GRAPH = """g (float[?, 6] x, float[1, ?, 2] total) => (float[?, 2] y, float[?, ?, ?] next) {
    product = MatMul(x, w)
    next = Add(total, product)
    y = Squeeze(next, zero)
}"""
W = np.arange(12, dtype=np.float32).reshape(6, 2)
PAIRS = {"next": "total"}


def compiled(device="reference", metadata=None, **options):
    proto = parse_model(GRAPH, {"w": W, "zero": [0]})
    onnx.helper.set_model_props(proto, metadata or {})
    return recurro.compile(proto, device=device, **options)


def frames_of(count, batch, width=6, seed=0):
    return np.random.default_rng(seed).integers(-9, 9, (count, batch, width)).astype(np.float32)
