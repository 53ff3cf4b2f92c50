"""Calibration carries a stream's state, however the feeds say so."""

import numpy as np
import pytest
from onnx import numpy_helper

import recurro
from recurro.quantization.calibration import calibration_of
from recurro.quantization.codes import HEADROOM
from support.float_models import frame, normal, weights
from support.graphs import parse_model

FRAMES = [{"x": x} for x in normal(8, 2, 12)]
ZERO = np.zeros((2, 16), np.float32)


def recorded(frames):
    """With the state that each frame meets."""
    stored, h, feeds = {x.name: numpy_helper.to_array(x) for x in frame().graph.initializer}, ZERO, []
    for own in frames:
        feeds.append(own | {"h": h})
        h = np.tanh(own["x"] @ stored["w"] + h @ stored["r"].T)
    return feeds


@pytest.fixture(scope="module")
def model():
    return recurro.compile(frame(), device="reference")


@pytest.mark.parametrize(
    ("feeds", "lengths"),
    [
        pytest.param(FRAMES, [8], id="omitted"),
        pytest.param([x | {"h": ZERO} for x in FRAMES], [8], id="zeros"),
        pytest.param(recorded(FRAMES), [8], id="recorded"),
        pytest.param(recorded(FRAMES[:5]) + recorded(FRAMES[5:]), [5, 3], id="two-recorded"),
        pytest.param([FRAMES[:2], iter(FRAMES[2:])], [2, 6], id="two-lists"),
        pytest.param([*FRAMES[:3], {"x": normal(5, 12)}], [3, 1], id="another-batch"),
        pytest.param(
            [x | {"h": normal(2, 16, seed=n)} for n, x in enumerate(FRAMES[:3])], [1, 1, 1], id="own"
        ),
    ],
)
def test_feeds_are_cut_into_recordings(model, feeds, lengths):
    assert [len(x.feeds) for x in calibration_of(model, feeds, None, None).recordings] == lengths


@pytest.mark.parametrize(("h", "pairs"), [(ZERO, {"h_next": "h"}), (ZERO + 1, {})])
def test_a_single_feed_shows_a_state_by_leaving_it_at_zero(model, h, pairs):
    assert calibration_of(model, [FRAMES[0] | {"h": h}], None, None).pairs == pairs


def test_a_generator_may_fill_the_same_array_again(model):
    def feeds():
        x = np.empty((2, 12), np.float32)
        for own in FRAMES:
            x[...] = own["x"]
            yield {"x": x}

    np.testing.assert_equal(calibration_of(model, feeds(), None, None).recordings[0].feeds, FRAMES)


def test_the_scale_of_a_state_spans_the_values_that_were_carried():
    small = recurro.quantize(frame(), FRAMES, state={"h_next": "h"}, verbose=False)
    (node,) = (x for x in small.graph.node if x.op_type == "QuantizeLinear" and x.input[0] == "h")
    (scale,) = (numpy_helper.to_array(x) for x in small.graph.initializer if x.name == node.input[1])
    assert scale == pytest.approx(HEADROOM * np.ptp([x["h"] for x in recorded(FRAMES)]) / 255, rel=1e-4)


def test_a_cache_that_grows_may_start_empty():
    text = """g (float[2, 12] x, float[n, 12] past) => (float[m, 16] y, float[m, 12] present) {
        present = Concat <axis = 0> (past, x)
        y = MatMul(present, w)
    }"""
    feeds, original = (
        [FRAMES[0] | {"past": normal(0, 12)}, *FRAMES[1:3]],
        parse_model(text, weights(w=(12, 16))),
    )
    small = recurro.quantize(original, feeds, state={"present": "past"}, verbose=False)
    assert "QuantizeLinear" in [x.op_type for x in small.graph.node]
