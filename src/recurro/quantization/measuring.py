"""Measures how far a model's outputs lie from those of float32."""

import math
from collections.abc import Sequence

import numpy as np

from recurro.ir.dtype import Array
from recurro.quantization.calibration import Outputs


def errors_of(got: Outputs, want: Outputs, usual: Outputs | None = None) -> dict[str, float]:
    """For each output. With `usual`, a difference is set against the size of those outputs instead."""
    return {name: error_of(got[name], x, (usual or want)[name]) for name, x in want.items()}


def error_of(got: Sequence[Array], want: Sequence[Array], usual: Sequence[Array]) -> float:
    """The RMS of the difference over the RMS of `usual`. Of integers and text, the share that differ."""
    if [x.shape for x in got] != [x.shape for x in want]:
        return math.inf
    pairs = list(zip(got, want, strict=True))
    if any(x.dtype.kind not in "fV" for x in want):
        return float(sum(np.count_nonzero(a != b) for a, b in pairs) / max(sum(x.size for x in want), 1))
    if any((np.isfinite(a) != np.isfinite(b)).any() for a, b in pairs):
        return math.inf
    wrong = sum(np.sum(np.square(_finite(a) - _finite(b))) for a, b in pairs)
    whole = sum(np.sum(np.square(_finite(x))) for x in usual)
    return math.sqrt(wrong / whole) if whole else math.inf if wrong else 0.0


def _finite(x: Array) -> Array:
    return x[np.isfinite(x)].astype(np.float64)
