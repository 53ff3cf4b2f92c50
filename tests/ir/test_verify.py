"""The verifier finds what a faulty pass could leave behind."""

from dataclasses import replace

import pytest

from recurro.ir.guards import Guards
from recurro.ir.verify import VerificationError
from recurro.ops.verify import verify
from support.ir import parsed

TEXT = """
    def main(x: float32[s0, 3], h: float32[3]):
        a: float32[s0, 3] = pointwise(x, function='tanh')
        def step(old: float32[3], now: float32[3]):
            return now
        b: float32[3] = scan(step, h, a, steps=s0, carries=1, sequences=1, reverse=(False,), masked=False,
            yields=(), yield_dtypes=(), longest=0)
        return b
"""


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("a: float32", "a: float64", r"results float32\[s0, 3\], but has float64"),
        ("old: float32[3]", "old: float32[4]", "region inputs"),
        ("'tanh'", "'and'", "not defined for operands"),
        ("pointwise", "conjure", "conjure"),
    ],
)
def test_wrong_types_are_found(old, new, words):
    verify(parsed(TEXT), Guards())
    with pytest.raises(VerificationError, match=words):
        verify(parsed(TEXT.replace(old, new)), Guards())


@pytest.mark.parametrize(
    ("order", "words"), [((1, 0), "not defined before"), ((0, 0, 1), "already defined"), ((0,), "an output")]
)
def test_wrong_structure_is_found(order, words):
    graph = parsed(TEXT)
    with pytest.raises(VerificationError, match=words):
        verify(replace(graph, nodes=tuple(graph.nodes[n] for n in order)), Guards())
