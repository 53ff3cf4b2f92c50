"""Sequences and optionals leave nothing but tensors behind."""

import numpy as np
import pytest

from recurro.errors import InputError
from support.graphs import parse_model
from support.variants import Variant, floats

CONSTANTS = {"one": 1, "two": 2, "back": -2, "sizes": [1, 2], "far": 99}


def using(text, result="float[] y"):
    return parse_model(f"g (float[n, 3] x) => ({result}) {{ {text} }}", CONSTANTS, opset=18)


@pytest.mark.parametrize(
    "text",
    [
        "s = SplitToSequence(x)  y = SequenceAt(s, back)",
        "s = SplitToSequence(x, two)  y = SequenceAt(s, two)",
        "s = SplitToSequence<keepdims=0>(x, one)  y = ConcatFromSequence<axis=-1, new_axis=1>(s)",
        "s = SplitToSequence<axis=1>(x, sizes)  r = SequenceErase(s)  y = ConcatFromSequence<axis=0>(r)",
        "s = SplitToSequence(x)  r = SequenceErase(s, one)  y = ConcatFromSequence<axis=1>(r)",
        "s = SplitToSequence(x)  r = SequenceInsert(s, x, back)  y = ConcatFromSequence<axis=0>(r)",
        "s = SplitToSequence(x)  n = SequenceLength(s)  y = Cast<to=1>(n)",
        "o = Optional(x)  y = OptionalGetElement(o)",
        "o = Optional(x)  has = OptionalHasElement(o)  y = Cast<to=1>(has)",
        """s = SplitToSequence(x)
        r = SequenceMap(s) <body = b (float[1, 3] p) => (float[1, 3] q) { q = Neg(p) }>
        y = ConcatFromSequence<axis=0>(r)""",
    ],
)
def test_one_variant_suits_sequences_of_other_lengths(text):
    variant = Variant(using(text), floats(7, 3))
    for length in (7, 9, 41):
        variant.assert_agrees_with_onnxruntime(floats(length, 3))


def test_an_empty_optional_has_no_element():
    x = floats(2, 3)
    Variant(using("y = OptionalHasElement()", "bool y"), x).assert_gives([x], [np.False_])


def test_a_position_outside_a_sequence_is_refused():
    with pytest.raises(InputError, match=r"position \[99\] is outside a sequence of \[4\]"):
        Variant(using("s = SplitToSequence(x)  y = SequenceAt(s, far)"), floats(4, 3))
