"""Quantizing without a division gives the bytes that dividing would."""

import numpy as np
import pytest

import recurro
from support.graphs import parse_model


@pytest.mark.parametrize(
    ("scale", "point"), [(1 / 127, np.uint8(127)), (2**-7 - 2**-31, np.int8(-3)), (3.7e9, np.int8(0))]
)
def test_floats_around_each_tie_round_as_their_quotients_do(any_device, scale, point):
    scale, limits = np.float32(scale), np.iinfo(point.dtype)
    ties = ((np.arange(-260, 260) + 0.5) * scale).astype(np.float32)
    around = (ties.view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32)
    x = np.concatenate([around.ravel(), np.float32([0, np.inf, -np.inf, 1e30, -1e30])])
    text = f"g (float[{x.size}] x) => ({point.dtype}[N] y) {{ y = QuantizeLinear(x, scale, point) }}"
    model = recurro.compile(parse_model(text, {"scale": scale, "point": point}), device=any_device)
    want = np.clip(np.rint(x / scale) + point, limits.min, limits.max).astype(point.dtype)
    np.testing.assert_array_equal(model.run({"x": x})["y"], want)
