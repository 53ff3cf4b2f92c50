"""Activations honour their attributes, keep NaN, and make none."""

import math

import numpy as np
import pytest

from support.nodes import Case, cases, exactly, fed, stored

ATTRIBUTES = {
    "Relu": {},
    "LeakyRelu": {"alpha": 1.5},
    "ThresholdedRelu": {"alpha": 0.25},
    "Elu": {"alpha": 0.5},
    "Selu": {"alpha": 2.0, "gamma": 3.0},
    "Celu": {"alpha": 2.0},
    "HardSigmoid": {"alpha": 0.75, "beta": 0.25},
    "HardSwish": {},
    "Softsign": {},
    "Softplus": {},
    "Mish": {},
    "Gelu": {"approximate": "tanh"},
    "Shrink": {"bias": 0.25, "lambd": 0.75},
}


@cases(
    *(Case(op, fed("t", 3), **attributes) for op, attributes in ATTRIBUTES.items()),
    Case("Gelu", fed("t")),
    Case("Swish", fed("t"), alpha=0.5, opset=24, oracle=lambda x: x / (1 + np.exp(-x / 2))),
    Case("PRelu", fed("n", 3, "t"), stored(3, 1)),
    Case("Dropout", fed("t"), np.float32(0.5), outputs=2),
)
def test_an_activation_agrees_with_its_oracle(case, device):
    case.check(device)


@pytest.mark.parametrize("op", ATTRIBUTES)
def test_only_nan_gives_nan(op, device):
    y = Case(op, exactly([np.nan, 1e30, -1e30, 200, -200]), **ATTRIBUTES[op]).run(device)["y0"]
    assert np.isnan(y[0]) and np.isfinite(y[1:]).all()


def test_gelu_keeps_its_relative_accuracy_in_the_negative_tail(device):
    x = np.arange(-12, 6, 1 / 16)
    want = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x]
    np.testing.assert_allclose(Case("Gelu", exactly(x)).run(device)["y0"], want, 1e-6)
