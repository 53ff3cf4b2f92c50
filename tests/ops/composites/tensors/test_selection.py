"""Ops whose size depends on the data are right when they keep none, one or many."""

import numpy as np

from support.nodes import Case, cases, exactly, fed, integers


@cases(
    Case("NonZero", integers(0, 2, "n", 3, "t", dtype="float32")),
    Case("NonZero", exactly([[0, 0], [0, 0]])),
    Case("NonZero", exactly([0, np.nan, -0.0])),
    Case("Compress", fed("n", "t"), integers(0, 2, "t", dtype="bool"), axis=1),
    Case("Compress", fed("n", "t"), np.array([False, True, True])),
    Case("Compress", fed("t", 2), exactly([False] * 3, "bool"), axis=0),
)
def test_it_agrees_with_onnx_runtime(case, device):
    case.check(device)
