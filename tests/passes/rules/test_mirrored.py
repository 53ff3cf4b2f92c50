"""A bank of mirrored filters is folded, and gives what the convolution does."""

import numpy as np
import pytest

import recurro
from recurro.api.inspection import graphs_after
from recurro.compiler.pipeline import DEFAULT_PASSES
from support.graphs import parse_model

RNG = np.random.default_rng(0)
STRIDE, PADS = 20, (3, 7)


def bank(evens, odds, taps, lone):
    halves = RNG.normal(size=(evens + odds, taps - lone)).astype("f")
    mirrored = halves + np.float32([1] * evens + [-1] * odds)[:, None] * halves[:, ::-1]
    return np.concatenate([RNG.normal(size=(evens + odds, lone)).astype("f"), mirrored], 1)


def is_folded(filters, device="reference"):
    """Once the results are seen to be right, with NaN just where a window holds one."""
    text = f"y = Conv <strides = [{STRIDE}], pads = {list(PADS)}> (x, w)"
    proto = parse_model(f"g (float[N, 1, T] x) => (float[?, ?, ?] y) {{ {text} }}", {"w": filters[:, None]})
    model = recurro.compile(proto, device=device)
    for shape in ((1, 1, 70), (3, 1, 200)):
        x = RNG.normal(size=shape).astype("f")
        x[1:2, 0, 2 * STRIDE - PADS[0]] = np.nan
        signal = np.pad(np.float64(x[:, 0]), ((0, 0), PADS))
        windows = np.lib.stride_tricks.sliding_window_view(signal, filters.shape[1], 1)[:, ::STRIDE]
        np.testing.assert_allclose(model.run({"x": x})["y"], (windows @ filters.T).mT, atol=3e-5)
    return "conv(" not in graphs_after(model, {"x": x}, DEFAULT_PASSES)[0]


@pytest.mark.parametrize(("taps", "lone"), [(64, 0), (64, 1), (65, 0), (65, 1)])
@pytest.mark.parametrize(("evens", "odds"), [(50, 50), (100, 0), (0, 100), (1, 99)])
def test_even_filters_and_then_odd_ones_are_folded(evens, odds, taps, lone):
    assert is_folded(bank(evens, odds, taps, lone))


def test_the_engines_compile_a_folded_bank(native_device):
    assert is_folded(bank(49, 49, 64, 1), native_device)


def test_a_bank_that_is_only_nearly_mirrored_or_in_another_order_is_left_alone():
    filters = bank(50, 50, 64, 0)
    assert not is_folded(filters[::-1])
    filters[70, 9] = np.nextafter(filters[70, 9], 9)
    assert not is_folded(filters)
