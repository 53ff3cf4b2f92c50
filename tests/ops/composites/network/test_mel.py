"""Mel filters are right, even where they are narrower than a bin."""

import numpy as np

from support.nodes import Case, cases, exactly


@cases(
    Case("MelWeightMatrix", 80, 400, 16000, np.float32(20), np.float32(7600)),
    Case("MelWeightMatrix", exactly(12, "int64"), 32, 8000, exactly(0), exactly(4000), output_datatype=11),
)
def test_they_agree_with_onnx_runtime(case, device):
    case.check(device)
