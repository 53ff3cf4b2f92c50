"""Runs passes on graphs written in the IR's text form."""

import textwrap

import numpy as np

from recurro.engines.reference import Interpreter
from recurro.ir.dims import evaluate, symbols_of
from recurro.ir.guards import Guards
from recurro.ir.text import to_text
from recurro.ops.verify import verify
from support.ir_parser import from_text


def parsed(text):
    return from_text(textwrap.dedent(text))


def sizes_of(graph, size):
    return {symbol: size for x in graph.inputs for dim in x.shape for symbol in symbols_of(dim)}


def results_of(graph, size=5):
    """On seeded inputs, with every symbol at `size`."""
    rng, sizes = np.random.default_rng(0), sizes_of(graph, size)
    inputs = [
        np.asarray(rng.normal(size=[evaluate(dim, sizes) for dim in x.shape]) * 3).astype(x.dtype.numpy)
        for x in graph.inputs
    ]
    return Interpreter(graph, sizes)(inputs)


def rewritten(graph, graph_pass):
    """The graph after a pass, once it is seen to be well formed, to need no guard, and to mean the same."""
    sizes, guards = (2, 5), Guards()
    want = [results_of(graph, size) for size in sizes]
    after = graph_pass(graph, guards)
    verify(after, guards)
    for size, arrays in zip(sizes, want, strict=True):
        for got, expected in zip(results_of(after, size), arrays, strict=True):
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            assert got.tobytes() == expected.tobytes()
    return after


def assert_same_text(graph, text):
    assert to_text(graph) == to_text(parsed(text))


def ops_of(graph):
    """Each node's op or scalar function, but for constants and their broadcasts."""
    return [
        node.attributes.get("function", node.op) if node.op == "pointwise" else node.op
        for node in graph.walk()
        if node.op not in ("constant", "broadcast")
    ]
