"""A scan that is not fused says what in its cell stands in the way, and at which node."""

import numpy as np
import pytest

import recurro
from support.graphs import parse_model

STORED = {
    "w": np.ones((8, 8), np.float32),
    "by_head": np.arange(2 * 600 * 600, dtype=np.float32).reshape(2, 600, 600),
    "taps": np.ones((8, 8, 3), np.float32),
    "in_heads": np.array([0, 2, 1, 600]),
    "flat": np.array([0, 1200]),
    "zero": np.array([0]),
    "last": np.array([-1]),
    "far": np.array([-(2**62)]),
    "eight": np.array([8]),
}


def recurrences(body, state=(8,), batches=(4,)):
    """`body` computes `next` from the state `h` and the input `x`, which have one shape."""
    dims = ", ".join(map(str, ("B", *state)))
    text = f"""g (float[T, {dims}] xs, float[{dims}] first) => (float[] final) {{
        final = Scan <num_scan_inputs = 1, body = cell (h, x) => (next) {{ {body} }}> (first, xs)
    }}"""
    model = recurro.compile(parse_model(text, STORED), fallback=False)
    for batch in batches:
        shape = (batch, *state)
        model.prepare({"xs": np.ones((3, *shape), np.float32), "first": np.ones(shape, np.float32)})
    return model.explain().recurrences


@pytest.mark.parametrize("batches", [(4,), (4, 5)], ids=["fixed", "symbolic"])
@pytest.mark.parametrize(
    ("state", "body", "reason"),
    [
        ((96, 96), "at = MatMul(x, h) next = Tanh(at)", "two large matrices that both change"),
        ((96, 96), "at = MatMul(h, x) next = Tanh(at)", "two large matrices that both change"),
        ((8, 5), "at = Conv <pads = [1, 1]> (h, taps) next = Add(at, x)", "it has a convolution"),
        ((8,), "p = MatMul(h, w) at = ReduceSum(p, zero) next = Sub(p, at)", "across rows"),
        ((8,), "at = Slice(h, last, far, zero, last) next = MatMul(at, w)", "moves values between rows"),
        ((8,), "at, i = TopK(h, eight) next = Add(at, x)", "it sorts"),
        ((8,), "at = CumSum(h, last) next = Add(at, x)", "it has a loop of its own"),
        ((8,), "i = Cast <to = 7> (x) at = GatherElements <axis = 1> (h, i) next = Add(at, x)", "a gather"),
        ((8,), "i = Cast <to = 7> (x) at = ScatterElements <axis = 1> (h, i, x) next = Neg(at)", "a scatter"),
        (
            (1200,),
            "s = Reshape(h, in_heads) at = MatMul(s, by_head) j = Reshape(at, flat) next = Softmax(j)",
            "several vectors of each row",
        ),
    ],
)
def test_the_reason_names_the_obstacle_and_its_node(state, body, reason, batches):
    entry = recurrences(body, state, batches)[0]
    assert not entry.fused and reason in entry.reason and "at" in entry.culprits


@pytest.mark.parametrize(("batch", "units"), [(1, 1), (3, 2)])
def test_directions_of_very_few_units_are_still_groups(batch, units):
    shapes = {"x": [3, batch, 8], "w": [2, units, 8], "r": [2, units, units]}
    text = f"""g ({", ".join(f"float{shape} {name}" for name, shape in shapes.items())}) => (float[] y) {{
        y = RNN <hidden_size = {units}, direction = "bidirectional"> (x, w, r)
    }}"""
    model = recurro.compile(parse_model(text, {}), fallback=False)
    model.prepare({name: np.ones(shape, np.float32) for name, shape in shapes.items()})
    assert model.explain().recurrences[0].fused


def test_the_rows_may_be_the_last_axis_of_a_state():
    assert recurrences("at = MatMul(w, h) next = Add(at, x)", (8, 5))[0].fused


def test_a_large_matrix_that_several_rows_share_stands_in_the_way_only_when_the_batch_is_symbolic():
    body = "both = Add(h, x) at = MatMul(both, first) next = Tanh(at)"
    assert recurrences(body, (96, 96))[0].fused and recurrences(body, (8, 8), (4, 5))[0].fused
    assert "the number of rows is not fixed" in recurrences(body, (96, 96), (4, 5))[0].reason
