"""Outputs agree only when names, types, NaNs and values all do."""

import ml_dtypes
import numpy as np
import pytest

from recurro.bench.agreement import Tolerance, compare


def difference(got, want, dtype="float32", **tolerance):
    (found,) = compare({"y": np.array(got, dtype)}, {"y": np.array(want, dtype)}, Tolerance(**tolerance))
    return found


def test_the_limit_scales_with_the_largest_right_value():
    assert difference([100, 0.005], [100, 0]).ok
    assert not difference([1, 0.005], [1, 0]).ok
    found = difference([4, 0.5], [4, 0], atol=0.25, rtol=0.125)
    assert (found.error, found.limit, found.ok) == (0.5, 0.75, True)


def test_a_narrow_dtype_or_precision_widens_the_limit():
    assert not difference([1.004], [1]).ok
    assert difference([1.004], [1], "float16").ok
    assert difference([1.004], [1], precision="tf32").ok
    assert difference([1.03], [1], ml_dtypes.bfloat16, precision="fp32").ok
    assert not difference([1 + 1e-8], [1], "float64").ok


@pytest.mark.parametrize(
    ("got", "want", "ok"),
    [
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], True),
        ([np.nan], [1], False),
        ([1], [np.nan], False),
        ([-np.inf], [np.inf], False),
        ([np.inf, 2], [np.inf, 1], False),
        ([], [], True),
        (1, 1, True),
    ],
)
def test_nan_and_infinity_must_stand_where_they_are_right(got, want, ok):
    assert difference(got, want).ok is ok


def test_integers_booleans_and_text_must_be_exact():
    assert difference([2**62 + 1], [2**62], "int64", precision="bf16").error == 1
    assert not difference([2**62 + 1], [2**62], "int64", precision="bf16").ok
    assert difference([0], [255], "uint8").error == 255
    assert not difference([True], [False], "bool").ok
    assert difference(["a"], ["a"], object).ok
    assert not difference(["a"], ["b"], object).ok


@pytest.mark.parametrize(
    ("got", "words"),
    [({}, "is missing"), ({"y": np.zeros(2)}, "is float64[2]"), ({"y": np.zeros((1, 2), "f")}, "[1, 2]")],
)
def test_a_missing_or_differently_typed_output_is_a_mismatch(got, words):
    (found,) = compare(got, {"y": np.zeros(2, np.float32)}, Tolerance())
    assert not found.ok
    assert words in str(found)


def test_a_quantized_model_is_judged_by_rms():
    want, tolerance = {"y": np.ones(400, np.float32)}, Tolerance(precision="int8")
    one_flipped = want["y"] + np.float32(0.5) * (np.arange(400) == 7)
    assert compare({"y": one_flipped}, want, tolerance)[0].ok
    assert not compare({"y": want["y"] * np.float32(1.1)}, want, tolerance)[0].ok
