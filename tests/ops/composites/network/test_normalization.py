"""The norms honour their attributes, in each opset's meaning."""

import numpy as np

from support.nodes import Case, cases, exactly, fed, stored

X = fed("n", 6, "t")


def statistics(*shape):
    return stored(*shape), stored(*shape) + 1, stored(*shape) * 2, abs(stored(*shape))


@cases(
    Case("LayerNormalization", fed("n", "t", 6), stored(6), stored(6), outputs=3, epsilon=0.1),
    Case("LayerNormalization", X, fed(6, "t"), axis=1),
    Case("RMSNormalization", fed("t", 6), stored(6), epsilon=0.1, opset=23),
    Case("InstanceNormalization", X, stored(6), stored(6), epsilon=0.1),
    Case("GroupNormalization", X, stored(6), stored(6), num_groups=2),
    Case("BatchNormalization", X, *statistics(6), epsilon=0.1),
    Case("BatchNormalization", X, *statistics(6), training_mode=1, momentum=0.75, outputs=3),
    Case("BatchNormalization", X, *statistics(6), opset=9),
    Case("BatchNormalization", fed("n", 6, 2), *statistics(6, 2), spatial=0, opset=7),
    Case("MeanVarianceNormalization", X, axes=[0, 2]),
    Case("LpNormalization", X, p=1, axis=1),
    Case("LpNormalization", exactly([[0, 0], [3, 4]])),
    Case("LRN", fed("n", 6, "t", 2), size=3, alpha=0.5, beta=0.6, bias=2.0),
)
def test_a_norm_agrees_with_onnx_runtime(case, device):
    case.check(device)


def test_an_old_group_norm_has_a_scale_for_each_group(device):
    x, scale, bias = exactly([[[1], [3], [10], [30]]]), np.float32([1, 2]), np.float32([0, 5])
    got = Case("GroupNormalization", x, scale, bias, num_groups=2, epsilon=0.0, opset=18).run(device)
    np.testing.assert_allclose(got["y0"].ravel(), [-1, 1, 3, 7], 1e-6)


def test_a_large_mean_does_not_swamp_the_variance(device):
    got = Case("LayerNormalization", exactly([30001, 29999]), np.float32([1, 1])).run(device)
    np.testing.assert_allclose(got["y0"], [1, -1], 1e-4)
