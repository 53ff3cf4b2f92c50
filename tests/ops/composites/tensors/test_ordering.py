"""Sorting ops break ties by position."""

import numpy as np
import pytest

import recurro
from support.nodes import Case, cases, exactly, fed, integers


@cases(
    Case("TopK", integers(0, 4, "n", "t", dtype="float32"), [5], outputs=2),
    Case("TopK", integers(0, 4, "t", 3), exactly([4], "int64"), axis=0, largest=0, outputs=2),
    Case("TopK", fed("t"), k=2, outputs=2, opset=9),
    Case("Unique", integers(0, 9, "n", "t"), outputs=4),
    Case("Unique", integers(0, 9, "t", dtype="float32"), sorted=0, outputs=4),
    Case("Unique", integers(0, 2, 3, "t"), axis=1, outputs=4),
)
def test_it_agrees_with_onnx_runtime(case, device):
    case.check(device)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize(("length", "k"), [(5003, 1), (5003, 37), (150, 150), (2100, 900)])
def test_a_long_row_keeps_ties_in_order_and_counts_nan_as_greatest(length, k, dtype, largest, device):
    rng = np.random.default_rng(k)
    x = rng.integers(-300, 300, (3, length)).astype(dtype)
    if dtype == "float32":
        x[1, rng.integers(0, length, 20)] = rng.choice([np.nan, np.inf, -np.inf], 20)
        x[2, 3:] = np.nan
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    want = np.argsort(-ranks if largest else ranks, kind="stable")[:, :k]
    got = Case("TopK", exactly(x, dtype), [k], largest=largest, outputs=2).run(device)
    np.testing.assert_array_equal(got["y1"], want)
    np.testing.assert_array_equal(got["y0"], np.take_along_axis(x, want, 1))


def test_more_elements_than_there_are_cannot_be_chosen():
    with pytest.raises(recurro.ModelError, match="k is"):
        Case("TopK", fed(3), [4], outputs=2).run("reference")
