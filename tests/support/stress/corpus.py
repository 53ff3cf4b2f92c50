"""The sound models and graphs that mutants are made from. All are the tests' own."""

import functools
import runpy
from pathlib import Path

import numpy as np
import onnx.parser

from support.layers import Layer, optional_operands
from support.nodes import SIZES, Case
from support.plans import MAKES
from support.stress.onnx_graphs import random_model

TESTS = Path(__file__).parents[2]
_WITH_FUNCTIONS = """
<ir_version: 10, opset_import: ["": 23, "own": 1]>
g (float[2, 2, 4, 8] x) => (float[] y, float[] d, float[] h) {
    a = own.Twice <slope = 0.5> (x)
    y = Attention(a, x, x)
    square = Einsum <equation = "abij,abkj->abik"> (x, x)
    d = Det(square)
    ten = Constant <value_int = 10> ()
    h = HannWindow(ten)
}
<domain: "own", opset_import: ["": 23]>
Twice <slope> (x) => (y) { z = LeakyRelu <alpha: float = @slope> (x)  y = Add(z, z) }
"""


def sound_model(rng):
    """A new ModelProto, and feeds that suit it."""
    kind = rng.random()
    if kind < 0.55:
        case = pick(rng, pick(rng, _cases_by_op()))
        return case.model(), case.feeds(SIZES[0])
    if kind < 0.8:
        model, calls = random_model(int(rng.integers(1 << 30)))
        return model, calls[0]
    if kind < 0.9:
        op, direction = pick(rng, ["RNN", "GRU", "LSTM"]), pick(rng, ["forward", "bidirectional"])
        layer = Layer(op, attributes={"direction": direction}, optional=optional_operands(op))
        return layer.model(), layer.feeds(3, 2)
    if kind < 0.93:
        return onnx.parser.parse_model(_WITH_FUNCTIONS), {"x": rng.random((2, 2, 4, 8), np.float32)}
    model, calls = pick(rng, list(MAKES.values()))
    return onnx.load_from_string(model.SerializeToString()), calls[0]


def pick(rng, options):
    return options[rng.integers(len(options))]


@functools.cache
def _cases_by_op():
    """The rows of the ops' own tests, but for the few that are large."""
    by_op = {}
    for path in sorted((TESTS / "ops/composites").rglob("test_*.py")):
        marks = (mark for test in runpy.run_path(path).values() for mark in getattr(test, "pytestmark", ()))
        for case in (row for mark in marks if mark.args[:1] == ("case",) for row in mark.args[1]):
            if isinstance(case, Case) and sum(x.size for x in case.feeds(SIZES[0]).values()) < 2000:
                by_op.setdefault(case.op, []).append(case)
    return list(by_op.values())
