"""Convolutions, plain and transposed, are right for mixes of their attributes."""

import numpy as np
import pytest

import recurro
from support.nodes import Case, cases, fed, refusals, stored

SPACES = [("t",), ("t", 8), (7, "t", 7)]


def random_case(op, seed):
    rng = np.random.default_rng(seed)
    space, group = SPACES[seed % 3], int(rng.choice([1, 1, 2, 3]))
    rank, (inputs, outputs) = len(space), rng.integers(1, 4, 2).tolist()
    attributes = {"group": group, "strides": rng.integers(1, 4, rank).tolist()}
    if seed % 4 == 3:
        attributes["auto_pad"] = ["SAME_UPPER", "SAME_LOWER", "VALID"][seed // 4 % 3]
        taps = rng.integers(3, 5, rank).tolist()
    else:
        attributes |= {
            "pads": rng.integers(0, 3, 2 * rank).tolist(),
            "dilations": rng.integers(1, 4, rank).tolist(),
        }
        taps = rng.integers(1, 4, rank).tolist()
        if op == "ConvTranspose":
            attributes["output_padding"] = rng.integers(0, attributes["strides"]).tolist()
    channels = (group * outputs, inputs) if op == "Conv" else (group * inputs, outputs)
    weights = (fed if seed % 5 == 0 else stored)(*channels, *taps)
    bias = stored(group * outputs) if seed % 2 else None
    return Case(op, fed("n", group * inputs, *space), weights, bias, **attributes)


@cases(
    *(random_case("Conv", seed) for seed in range(12)),
    Case("Conv", fed("n", 20, "t"), stored(20, 1, 3), group=20, pads=[2, 0]),
    Case("Conv", fed("n", 2, "t", dtype="float16"), stored(3, 2, 3, dtype="float16")),
)
def test_a_convolution_agrees_with_onnx_runtime(case, device):
    case.check(device)


@cases(
    *(random_case("ConvTranspose", seed) for seed in range(16)),
    Case("ConvTranspose", fed("n", 2, "t"), stored(2, 3, 2), strides=[2], pads=[5, 4]),
    Case("ConvTranspose", fed("n", 2, 5), stored(2, 3, 4), strides=[2], output_shape=[9]),
    Case("ConvTranspose", fed("n", 2, 5), stored(2, 3, 4), strides=[3], output_shape=[17]),
)
def test_a_transposed_convolution_agrees_with_onnx_runtime(case, device):
    case.check(device)


@refusals(
    (Case("Conv", fed(1, 2, 8), stored(3, 2, 3), strides=[0]), "strides"),
    (Case("Conv", fed(1, 2, 8), stored(3, 2, 3), pads=[1]), "pads"),
    (Case("Conv", fed(1, 2, 8), stored(3, 2, 3), pads=[1, 1], auto_pad="VALID"), "auto_pad"),
    (Case("Conv", fed(1, 2, 8), stored(3, 2, 3), kernel_shape=[2]), "kernel_shape"),
    (Case("Conv", fed(1, 2, 8), stored(3, 2, 3), group=0), "group"),
    (Case("Conv", fed(1, 2, 8), stored(3, 2, 3), stored(2)), "bias"),
    (Case("Conv", fed(1, 2, 2), stored(3, 2, 3)), "does not fit"),
    (Case("Conv", fed(1, 2, 8, 8), stored(3, 2, 3)), "cannot slide"),
    (Case("ConvTranspose", fed(1, 2, 8), stored(3, 2, 3)), "cannot convolve"),
    (Case("ConvTranspose", fed(1, 2, 2), stored(2, 2, 3), pads=[2, 2]), "leave nothing"),
)
def test_attributes_and_operands_that_do_not_fit_are_refused(case, words):
    with pytest.raises(recurro.ModelError, match=words):
        case.run("reference")
