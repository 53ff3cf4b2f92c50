"""Softmax and its relatives are right in their old and new meanings."""

import numpy as np

from support.nodes import Case, cases, exactly, fed

OPS = ["Softmax", "LogSoftmax", "Hardmax"]


@cases(
    *(Case(op, fed("n", "t", 3), axis=axis) for op in OPS for axis in (1, -1)),
    *(Case(op, fed("n", "t", 3), opset=11) for op in OPS),
    Case("Softmax", exactly([[1e4, 1e4, -np.inf]])),
)
def test_it_agrees_with_onnx_runtime(case, device):
    case.check(device)


def test_the_log_of_a_probability_near_one_is_not_zero(device):
    got = Case("LogSoftmax", exactly([0, -30])).run(device)["y0"]
    np.testing.assert_allclose(got, [-np.exp(-30), -30], 1e-6)
