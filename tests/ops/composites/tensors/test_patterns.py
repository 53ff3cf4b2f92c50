"""Masks, identities and one-hot codes are right at symbolic sizes."""

import numpy as np

from support.nodes import Case, cases, exactly, fed, integers


@cases(
    Case("Trilu", fed("n", "t", 5), exactly(-2, "int64")),
    Case("Trilu", fed("t", "t"), upper=0),
    Case("EyeLike", fed("t", 5), k=-1, dtype=7),
    Case("OneHot", integers(-7, 7, "n", "t"), 5, np.float32([2, 3]), axis=1),
    Case("OneHot", integers(0, 4, "t", dtype="float32"), exactly(4), fed(2)),
)
def test_it_agrees_with_onnx_runtime(case, device):
    case.check(device)
