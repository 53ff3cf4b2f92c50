"""Resizing is right in every mode, by scales or by sizes."""

import numpy as np
import pytest

import recurro
from support.nodes import Case, cases, exactly, fed, integers, refusals

X = fed("n", 2, "t", 6)
COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def by_scales(*scales, coordinates="half_pixel", x=X, **attributes):
    scales = np.float32([1, 1, *scales])
    return Case("Resize", x, None, scales, coordinate_transformation_mode=coordinates, **attributes)


@cases(
    *(
        by_scales(2, 0.5, coordinates=c, nearest_mode=r)
        for c in ("half_pixel", "asymmetric")
        for r in ROUNDINGS
    ),
    *(by_scales(1.5, 0.7, coordinates=c, mode="linear") for c in COORDINATES),
    by_scales(0.75, 2.5, mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1),
    by_scales(0.4, 0.5, mode="linear", antialias=1),
    by_scales(0.6, 0.5, mode="cubic", antialias=1),
    by_scales(0.7, 1 / 3, x=fed(1, 1, 10, 9)),
    by_scales(3, 2, x=integers(0, 255, "n", 1, "t", 2, dtype="uint8")),
    Case("Resize", X, None, exactly([1, 1, 1.5, 2]), mode="linear"),
    Case(
        "Resize",
        X,
        None,
        None,
        [1, 9],
        axes=[2, 3],
        mode="linear",
        coordinate_transformation_mode="align_corners",
    ),
    *(
        Case("Resize", X, None, None, [8, 9], axes=[2, 3], mode="linear", keep_aspect_ratio_policy=policy)
        for policy in ("not_larger", "not_smaller")
    ),
    Case(
        "Resize",
        X,
        np.float32([0.125, -0.25, 0.875, 1.25]),
        None,
        [5, 8],
        axes=[2, 3],
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=9.0,
    ),
    Case("Resize", X, np.float32([1, 1, 2, 1.5]), mode="linear", opset=10),
    Case("Upsample", X, np.float32([1, 1, 2, 3]), opset=9),
)
def test_it_agrees_with_onnx_runtime(case, device):
    case.check(device)


@refusals(
    (Case("Resize", fed(4)), "either scales or sizes"),
    (Case("Resize", fed(4), None, np.float32([2]), [8]), "either scales or sizes"),
    (Case("Resize", fed(4), None, np.float32([2, 2])), "expected 1 scales"),
    (Case("Resize", fed(4), None, np.float32([np.nan])), "scales"),
    (Case("Resize", fed(4), None, None, [-1]), "negative"),
    (Case("Resize", fed(0), None, None, [3]), "no element"),
)
def test_a_target_that_makes_no_sense_is_refused(case, words):
    with pytest.raises(recurro.ModelError, match=words):
        case.run("reference")


def test_an_antialiased_output_depends_only_on_the_elements_under_its_filter(device):
    x = np.arange(12, dtype=np.float32)
    x[6] = np.nan
    case = Case("Resize", exactly(x), None, np.float32([0.5]), mode="linear", antialias=1)
    np.testing.assert_allclose(case.run(device)["y0"][1:-1], [2.5, np.nan, np.nan, 8.5], rtol=1e-6)
