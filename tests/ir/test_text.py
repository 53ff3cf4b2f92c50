"""A graph's text parses back to the same graph."""

import numpy as np
import pytest

from recurro.errors import ModelError
from recurro.frontends.onnx import import_model
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.ir.signature import Port
from recurro.ir.text import to_text
from recurro.passes.specialise import specialise
from support.ir import results_of
from support.ir_parser import from_text
from support.layers import Layer

TEXT = """\
s1 = symbol(0, 9)
def main(v0: bool, v1: float32[div(s1, 4) + 2*s0 - 1]):
    v2: float16[2, 2] = constant(value=float16[2, 2](0.5, -0.0, inf, nan), sources={1, 20})
    v3: int64[3] = constant(value=int64[3](-9223372036854775808))
    v4: int64[3] = bounded(v3, low=-s0, high=min(4, s0), what="it's\\n\\x1b")
    def region0(v5: bool):
        return v5
    v6: bool = while_(region0, v0, carries=1)
    v7: bfloat16[2, 2] = cast(v2, dtype=bfloat16)
    return v4, v7
"""


def test_text_survives_parsing_and_printing():
    assert to_text(from_text(TEXT)) == TEXT


def test_a_printed_layer_computes_the_same_bits():
    layer, steps = Layer("LSTM", attributes={"direction": "bidirectional", "clip": 0.7}), Symbol("s0")
    port = Port("X", DType.F32, (steps.dim, 3, layer.input_size))
    graph, _ = specialise(import_model(layer.model()), [port], {steps: 4}, None)
    np.testing.assert_equal(results_of(from_text(to_text(graph))), results_of(graph))


def test_a_large_constant_may_be_left_out():
    assert "float16[2, 2](...)" in to_text(from_text(TEXT), max_elements=3)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("(v3,", "(v9,", "line 5: expected a value of this graph, got 'v9'"),
        ("return v5", "return v2", "line 7: expected a value of this graph"),
        ("v6: bool", "v6: truth", "expected a type"),
        ("carries=1", "carries=open('x').read()", "expected a type"),
        ("0.5, -0.0, inf, nan", "...", "expected a literal"),
        ("def main", "fed main", "invalid syntax"),
    ],
)
def test_other_text_is_refused_with_its_line(old, new, words):
    with pytest.raises(ModelError, match=words):
        from_text(TEXT.replace(old, new))
