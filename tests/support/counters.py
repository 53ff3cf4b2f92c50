"""A stream model whose two states and whose context each tell how many frames it has had."""

import numpy as np

import recurro
from support.graphs import parse_model

GRAPH = """g (float[3] x, float[1] a, float[1] b) => (float[1] y, float[1] next_a, float[1] next_b) {
    total = ReduceSum(x)
    next_a = Add(a, total)
    next_b = Sub(b, total)
    y = Sub(next_a, next_b)
}"""
PAIRS, CONTEXT = {"next_a": "a", "next_b": "b"}, {"x": 2}
#: With this, frames go one at a time.
SPLIT = {"nodes": [{"op": "Add", "engine": "reference"}]}


def compiled(device="cpu", **options):
    return recurro.compile(parse_model(GRAPH), device=device, **options)


def frames_after(count, length):
    """Frame n holds n, from 1 on."""
    return np.arange(count + 1, count + length + 1, dtype=np.float32).reshape(-1, 1)


def state_after(count):
    total = sum(max(n - back, 0) for n in range(1, count + 1) for back in range(3))
    return {"a": np.float32([total]), "b": np.float32([-total]), "x": np.float32([max(count - 1, 0), count])}


def output_after(count):
    return 2 * state_after(count)["a"]
