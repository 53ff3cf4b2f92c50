"""Pools are right for mixes of their attributes."""

import numpy as np

from support.nodes import Case, cases, exactly, fed, integers

SPACES = [("t",), ("t", 8), (7, "t", 7)]


def random_case(op, seed, **attributes):
    rng = np.random.default_rng([seed, len(op)])
    space = SPACES[seed % 3]
    rank = len(space)
    taps = rng.integers(3, 5, rank)
    attributes |= {"kernel_shape": taps.tolist(), "strides": rng.integers(1, 4, rank).tolist()}
    if seed % 4 == 3:
        attributes["auto_pad"] = ["SAME_UPPER", "SAME_LOWER", "VALID"][seed // 4 % 3]
    else:
        attributes["pads"] = rng.integers(0, np.tile(taps, 2)).tolist()
        attributes |= {"dilations": rng.integers(1, 3, rank).tolist(), "ceil_mode": int(seed % 4 > 0)}
    if attributes.get("count_include_pad") and attributes.get("ceil_mode"):
        del attributes["dilations"]  # With them, ONNX Runtime fails ONNX's own test.
    return Case(op, fed("n", 2, *space), **attributes)


@cases(
    *(
        random_case("MaxPool", seed, outputs=1 + seed % 2, storage_order=int(seed % 5 < 2))
        for seed in range(12)
    ),
    *(random_case("AveragePool", seed, count_include_pad=int(seed % 5 < 3)) for seed in range(12)),
    *(random_case("LpPool", seed, p=1 + seed % 3) for seed in range(4)),
    Case("MaxPool", integers(-128, -126, "n", 2, "t", 4, dtype="int8"), kernel_shape=[2, 2], pads=[1] * 4),
    Case("MaxPool", integers(0, 2, "n", 2, "t", 4, dtype="float32"), kernel_shape=[2, 3], outputs=2),
    *(Case(op, fed("n", 3, "t", 2)) for op in ("GlobalMaxPool", "GlobalAveragePool")),
    Case("GlobalLpPool", fed("n", 3, "t"), p=3, opset=17),
    Case("MaxUnpool", fed(1, 2, 2), np.array([[[1, 2], [4, 7]]]), kernel_shape=[2], strides=[2]),
)
def test_a_pool_agrees_with_onnx_runtime(case, device):
    case.check(device)


def test_only_a_dilated_pool_counts_what_ceil_mode_adds(device):
    x, attributes = exactly([[[6.0] * 4]]), {"kernel_shape": [2], "ceil_mode": 1, "count_include_pad": 1}
    plain = Case("AveragePool", x, strides=[3], **attributes).run(device)
    dilated = Case("AveragePool", x, strides=[3], dilations=[2], **attributes).run(device)
    assert (plain["y0"].tolist(), dilated["y0"].tolist()) == ([[[6, 6]]], [[[6, 3]]])


def test_the_index_of_a_maximum_never_points_into_the_padding(device):
    x = exactly([[[-np.inf, -np.inf, np.nan]]])
    got = Case("MaxPool", x, kernel_shape=[2], pads=[1, 1], outputs=2).run(device)
    assert got["y1"].tolist() == [[[0, 0, 2, 2]]]
