"""What it means for a model's outputs to be right."""

import numpy as np

# Both atol and rtol, against values computed in float64.
TOLERANCE = {"float16": 5e-3, "float32": 2e-5, "float64": 1e-11}


def assert_outputs_match(got, want, *, atol=None, rtol=None):
    """Names, order, shapes, dtypes and NaNs agree, and elsewhere |got - want| <= atol + rtol * |want|."""
    assert list(got) == list(want)
    for name, expected in want.items():
        actual = got[name]
        assert (name, actual.shape, actual.dtype) == (name, expected.shape, expected.dtype)
        tolerance = TOLERANCE.get(expected.dtype.name, 0)
        np.testing.assert_allclose(
            actual.astype(np.float64),
            expected.astype(np.float64),
            atol=tolerance if atol is None else atol,
            rtol=tolerance if rtol is None else rtol,
            equal_nan=True,
            err_msg=f"output {name!r}",
        )


def kernel_kinds(model):
    """The kind of each kernel of a model that has run."""
    return [kernel["kind"] for kernel in model.explain().to_dict()["kernels"]]
