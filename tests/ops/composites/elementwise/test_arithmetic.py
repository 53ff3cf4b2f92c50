"""Elementwise arithmetic and logic are right at the corners of their dtypes."""

import numpy as np
import pytest

from support.nodes import Case, cases, exactly, fed, integers, stored

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 2.5, -2.5]
COLUMN, ROW = exactly(np.array(SPECIAL)[:, None]), exactly(SPECIAL)


@cases(
    *(Case(op, fed("n", 1, 3), fed("t", 1), stored(3)) for op in ("Sum", "Mean", "Min", "Max")),
    *(Case(op, integers(-4, 4, "n", 1), integers(1, 4, "t")) for op in ("Div", "Mod", "Greater", "Equal")),
    Case("Mod", integers(-9, 9, "t"), 4),
    Case("Div", integers(-9, 9, "t", 3), [2, -7, 3]),
    Case("Mod", integers(-9, 9, "t"), integers(-4, 0, "t")),
    Case("Clip", fed("t"), np.float32(1), np.float32(-1)),
    Case("Clip", fed("t"), None, fed()),
    Case("Sign", integers(0, 3, "t", dtype="uint8")),
    Case("Where", integers(0, 2, "n", 1, dtype="bool"), fed("t"), stored()),
    *(Case("Pow", fed("t"), np.float32(p)) for p in (0, 1, 2, 3, 4, 5, -1, -2, 0.5, -0.5, 1.5)),
    Case("Pow", fed("t"), np.full((2, 1), 2, np.float32)),
    Case("Pow", fed("t"), integers(0, 5, "t")),
)
def test_arithmetic_agrees_with_onnx_runtime(case, device):
    case.check(device)


@cases(
    Case("Max", COLUMN, ROW, oracle=np.maximum),
    Case("Min", COLUMN, ROW, oracle=np.minimum),
    Case("Mod", COLUMN, ROW, fmod=1, oracle=np.fmod),
    Case("GreaterOrEqual", COLUMN, ROW, oracle=np.greater_equal),
    Case("Sign", ROW, oracle=np.sign),
    Case("IsNaN", ROW, oracle=np.isnan),
    Case("IsInf", ROW, detect_positive=0, oracle=np.isneginf),
    Case("Clip", ROW, np.float32(-1), np.float32(2), oracle=np.clip),
)
def test_nan_and_infinity_behave_as_in_numpy(case, device):
    case.check(device)


def test_integer_powers_are_exact_where_floats_would_round(device):
    bases, exponents = [3, -7, 2, -1, -1, 1, 0, 5, -1], [39, 21, 62, 1001, -3, -8, 0, -1, 64]
    want = [3**39, -(7**21), 2**62, -1, -1, 1, 1, 0, 1]
    case = Case("Pow", exactly(bases, "int64"), exactly(exponents, "int64"))
    assert case.run(device)["y0"].tolist() == want


def test_a_sum_of_halves_is_rounded_once(device):
    terms = (exactly([value], "float16") for value in (2048, 1, 1))
    assert Case("Sum", *terms).run(device)["y0"].tolist() == [2050]


@pytest.mark.parametrize("exponent", [0.5, -0.5, -1, -2, 1, 2, 3, -3, 0])
def test_a_stored_exponent_gives_what_pow_gives_at_zeros_and_infinities(exponent, device):
    x = np.float32([0.0, -0.0, np.inf, -np.inf])
    got = Case("Pow", exactly(x), np.float32(exponent)).run(device)["y0"]
    with np.errstate(divide="ignore"):
        want = np.float_power(x, np.full(4, exponent))
    assert list(map(repr, got.tolist())) == list(map(repr, want.tolist()))
