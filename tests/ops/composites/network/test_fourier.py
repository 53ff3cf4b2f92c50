"""Transforms agree with NumPy's at small, composite and prime lengths."""

import numpy as np
import pytest

import recurro
from support.nodes import Case, cases, exactly, fed, refusals, stored


def as_complex(x):
    return x.astype(np.float64) @ np.array([1, 1j])[: x.shape[-1]]


def dft(x, length=None, axis=1, **attributes):
    one_sided, inverse = attributes.get("onesided"), attributes.get("inverse")
    transform = getattr(np.fft, "i" * bool(inverse) + "r" * bool(one_sided) + "fft")

    def oracle(x, *_):
        y = transform(
            x[..., 0].astype(np.float64) if one_sided and not inverse else as_complex(x), length, axis
        )
        return np.stack([y.real, y.imag] if np.iscomplexobj(y) else [y], -1).astype(x.dtype)

    return Case(
        "DFT", x, length, axis, oracle=oracle, tolerance=1e-4 if x.dtype == "float32" else None, **attributes
    )


@cases(
    *(dft(fed("n", length, 2)) for length in (1, 6, 131, 400, 521, 1042)),
    *(dft(fed("n", length, 1), onesided=1) for length in (7, 512, 523)),
    dft(fed("n", 512, 2), inverse=1),
    dft(fed("n", 257, 2), inverse=1, onesided=1),
    dft(fed("n", 9, 2), 11, inverse=1, onesided=1),
    dft(fed(5, "t", 1), 8, axis=0),
    dft(fed("n", "t", 1), 12),
    dft(fed(1, 32768, 2, dtype="float64"), inverse=1),
)
def test_a_transform_agrees_with_numpy(case, device):
    case.check(device)


@cases(
    Case("STFT", fed("n", "t", 1), 2, stored(6)),
    Case("STFT", fed("n", "t", 2), 3, None, 4, onesided=0),
    Case("STFT", fed("n", 700, 1), 100, fed(256), 256, tolerance=1e-4),
)
def test_a_short_time_transform_agrees_with_onnx_runtime(case, device):
    case.check(device)


def test_a_last_bin_whose_real_part_cancels_still_has_a_phase(device):
    real, imaginary = Case("DFT", exactly(np.ones((1, 20, 1))), onesided=1).run(device)["y0"][0, -1]
    assert real == 0 and 0 < abs(imaginary) < 1e-12


@refusals(
    (Case("DFT", fed(1, 4, 3)), "last axis"),
    (Case("DFT", fed(1, 4, 2), onesided=1), "last axis"),
    (Case("DFT", fed(1, 4, 2), 0), "length"),
    (Case("DFT", fed(1, 4, 2), 1 << 36), "length"),
    (Case("STFT", fed(1, 8, 1), 0, None, 4), "step"),
)
def test_a_signal_that_cannot_be_transformed_is_refused(case, words):
    with pytest.raises(recurro.ModelError, match=words):
        case.run("reference")
