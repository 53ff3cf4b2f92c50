"""The functions that are built from others keep their relative accuracy over the whole range."""

import numpy as np
import pytest

from support.nodes import Case, exactly

FUNCTIONS = {
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
}
SIZES = [0, 1e-30, 1e-9, 1e-4, 0.3, 0.9999, 1, 1.0001, 2, 30, 89, 700]
EXTREMES = [1e5, 1e20, 1e37, np.inf, np.nan]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", FUNCTIONS)
def test_a_function_is_within_a_few_ulps_of_numpys(op, dtype, device):
    sizes = np.array(SIZES if op == "Tan" else SIZES + EXTREMES, dtype)
    x = np.concatenate([sizes, -sizes])
    with np.errstate(all="ignore"):
        want = FUNCTIONS[op](x.astype(np.float64)).astype(dtype)
    np.testing.assert_allclose(Case(op, exactly(x, dtype)).run(device)["y0"], want, 8 * np.finfo(dtype).eps)
