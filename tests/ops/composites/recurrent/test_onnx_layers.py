"""What the recurrent builders make, and what they refuse. The acceptance tests check their values."""

import numpy as np
import pytest

from recurro.errors import ModelError
from recurro.ir.dtype import DType
from support.graphs import TYPE_NAMES, parse_model
from support.variants import Variant, floats

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, attributes='direction="forward"', *, groups=1, dtype="float32", lengths="", before=""):
    units = GATES[op] * 4
    weights = {"w": floats(groups, units, 3).astype(dtype), "r": floats(groups, units, 4).astype(dtype)}
    name = TYPE_NAMES[dtype]
    node = f'y = {op}<{attributes}>(x, w, r, "", "{lengths}")'
    model = parse_model(f"g ({name}[T, B, 3] x) => ({name}[] y) {{ {before} {node} }}", weights)
    return Variant(model, floats(5, 2, 3).astype(dtype))


@pytest.mark.parametrize("op", GATES)
def test_both_directions_are_groups_of_one_scan_for_any_length_and_batch(op):
    variant = layer(op, 'direction="bidirectional"', groups=2)
    assert variant.only("scan").attributes["reverse"] == (False, True)
    assert variant.signature.guards == ()


def test_sixteen_bit_states_are_carried_in_float32():
    scan = layer("LSTM", dtype="float16").only("scan")
    assert [value.dtype for value in scan.outputs] == [DType.F32, DType.F32, DType.F16]


def test_lengths_that_are_known_to_be_whole_mask_nothing():
    before = "t = Shape<end=1>(x)  b = Shape<start=1, end=2>(x)  t32 = Cast<to=6>(t)  l = Expand(t32, b)"
    masked, plain, x = layer("GRU", lengths="l", before=before), layer("GRU"), floats(7, 3, 3)
    assert not masked.only("scan").attributes["masked"]
    np.testing.assert_array_equal(masked.run(x), plain.run(x))


@pytest.mark.parametrize(
    ("op", "attributes", "cause"),
    [
        ("GRU", 'activations=["Relu", "Relu", "Relu"]', "at most 2 names, got 3"),
        ("RNN", 'activations=["Affine"], activation_alpha=[1.0]', "Affine needs a value in activation_beta"),
        ("LSTM", 'activations=["Wobble"]', "unknown activation 'Wobble'"),
        ("LSTM", "hidden_size=5", r"W: expected shape \[1, 20, 3\] .* hidden_size 5, got \[1, 16, 3\]"),
        ("LSTM", "layout=2", "layout: expected one of 0, 1, got 2"),
        ("RNN", "clip=-1.0", "clip: expected a positive number"),
        ("RNN", "linear_before_reset=1", "unknown attribute 'linear_before_reset'"),
    ],
)
def test_a_faulty_attribute_is_refused_by_name(op, attributes, cause):
    with pytest.raises(ModelError, match=cause):
        layer(op, attributes)
