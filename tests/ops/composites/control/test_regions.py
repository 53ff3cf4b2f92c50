"""If and Scan."""

import itertools

import numpy as np
import pytest

from recurro.errors import ModelError, NeedsDataError
from support.graphs import parse_model
from support.variants import Variant, floats

BODY = """body = b (float[3] s, float[3] p, float[3] q) => (float[3] n, float[3] y) {
    m = Mul(s, p)  n = Add(m, q)  y = Neg(n) }"""


def choosing(condition, otherwise="Abs(x)"):
    return parse_model(
        f"""g (float[n] x, int64 rate) => (float[] y) {{
            {condition}
            y = If(c) <then_branch = a () => (float[] r) {{ r = Neg(x) }},
                       else_branch = b () => (float[] r) {{ r = {otherwise} }}>
        }}""",
        {"fast": 16, "nought": np.float32(0)},
    )


ON_DATA = "sum = ReduceSum<keepdims=0>(x)  c = Greater(sum, nought)"


def test_an_if_on_an_integer_input_is_resolved_and_guarded():
    x, fast, slow = floats(4), np.array(16), np.array(8)
    variant = Variant(choosing("c = Equal(rate, fast)"), x, fast)
    assert variant.ops == ["pointwise"]
    variant.assert_gives([x, fast], [-x])
    assert not variant.accepts(x, slow)


def test_an_if_on_a_size_is_resolved_and_guarded():
    rate = np.array(0)
    variant = Variant(choosing("n = Size(x)  c = Less(n, fast)"), floats(4), rate)
    variant.assert_gives([floats(15), rate], [-floats(15)])
    assert not variant.accepts(floats(16), rate)


def test_an_if_on_data_chooses_at_run_time():
    rate = np.array(0)
    variant = Variant(choosing(ON_DATA), floats(4), rate)
    for x in (np.float32([3, -1]), np.float32([1, -3, 1])):
        variant.assert_gives([x, rate], [-x if x.sum() > 0 else abs(x)])


def test_arms_of_different_shapes_need_the_data():
    with pytest.raises(NeedsDataError, match="shapes depend on a condition"):
        Variant(choosing(ON_DATA, "Concat<axis=0>(x, x)"), floats(4), np.array(0))


@pytest.mark.parametrize(("first", "second", "out"), list(itertools.product([0, 1], repeat=3)))
def test_a_scan_honours_every_axis_and_direction(first, second, out):
    model = parse_model(f"""g (float[3] s, float[T, 3] p, float[3, T] q) => (float[] n, float[] y) {{
        n, y = Scan(s, p, q) <num_scan_inputs=2, scan_input_axes=[0, -1], scan_output_axes=[1],
            scan_input_directions=[{first}, {second}], scan_output_directions=[{out}], {BODY}>
    }}""")
    variant = Variant(model, floats(3), floats(4, 3), floats(3, 4))
    variant.assert_agrees_with_onnxruntime(floats(3), floats(7, 3), floats(3, 7))


def test_the_scan_of_opset_8_has_a_batch_and_lengths():
    model = parse_model(
        f"""g (int64[B] l, float[B, 3] s, float[B, T, 3] p, float[B, T, 3] q) => (float[] n, float[] y) {{
            n, y = Scan(l, s, p, q) <num_scan_inputs=2, directions=[0, 1], {BODY}>
        }}""",
        opset=8,
    )
    lengths, states, p, q = arrays = np.array([4, 2]), floats(2, 3), floats(2, 4, 3), -floats(2, 4, 3)
    finals, ys = states.copy(), np.zeros_like(p)
    for row, length in enumerate(lengths):
        for t in range(length):
            finals[row] = finals[row] * p[row, t] + q[row, length - 1 - t]
            ys[row, t] = -finals[row]
    Variant(model, *arrays).assert_gives(arrays, [finals, ys])


def test_sequences_of_different_lengths_are_refused():
    model = parse_model(f"""g (float[3] s, float[4, 3] p, float[5, 3] q) => (float[] n, float[] y) {{
        n, y = Scan(s, p, q) <num_scan_inputs=2, {BODY}>
    }}""")
    with pytest.raises(ModelError, match=r"expected sequences of length \[4\], got shape \[5, 3\]"):
        Variant(model, floats(3), floats(4, 3), floats(5, 3))
