"""Measures how far a model's outputs are from the right ones, and says whether that is too far."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]

# (atol, rtol) for each floating dtype. Every other dtype has to be exact.
TOLERANCES = {
    "float64": (1e-11, 1e-10),
    "float32": (1e-5, 1e-4),
    "float16": (1e-3, 1e-2),
    "bfloat16": (1e-2, 5e-2),
}
# The dtype whose significand each precision has.
PRECISION_DTYPES = {
    "fp32": "float32",
    "fp32-split": "float32",
    "tf32": "float16",
    "tf32-conv": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
}
# A model that rounds activations to bytes may round a near tie either way, and later layers amplify that. So
# single values say little, and its differences and magnitudes are RMS.
QUANTIZED, _QUANTIZED_TOLERANCE = "int8", (1e-5, 5e-2)


@dataclass(frozen=True)
class Tolerance:
    """An output may differ by atol + rtol * its largest right magnitude. What is unset follows its dtype."""

    atol: float | None = None
    rtol: float | None = None
    precision: str | None = None

    def limit(self, dtype: str, largest: float) -> float:
        atol, rtol = TOLERANCES.get(dtype, (0.0, 0.0))
        if self.precision and dtype in TOLERANCES:
            is_quantized = self.precision == QUANTIZED
            coarse = _QUANTIZED_TOLERANCE if is_quantized else TOLERANCES[PRECISION_DTYPES[self.precision]]
            atol, rtol = max(atol, coarse[0]), max(rtol, coarse[1])
        atol = atol if self.atol is None else self.atol
        rtol = rtol if self.rtol is None else self.rtol
        return atol + rtol * largest


@dataclass(frozen=True)
class Difference:
    """How one output compares with the right one."""

    name: str
    error: float
    limit: float
    mismatch: str | None = None  # a difference that has no size, such as the shape

    @property
    def ok(self) -> bool:
        return self.mismatch is None and self.error <= self.limit

    def __str__(self) -> str:
        fault = self.mismatch or f"differs by {self.error:.2g}, where {self.limit:.2g} is allowed"
        return f"output {self.name!r} {fault}"


def compare(got: Arrays, want: Arrays, tolerance: Tolerance) -> list[Difference]:
    """One difference for each of the right outputs."""
    got = flattened(got)
    return [_compare_output(name, got.get(name), right, tolerance) for name, right in flattened(want).items()]


def flattened(outputs: Mapping[str, Any]) -> Arrays:
    """With each element of a sequence as `name[n]`, and without empty optionals."""
    arrays: dict[str, NDArray[Any]] = {}
    for name, value in outputs.items():
        if isinstance(value, list):
            arrays.update((f"{name}[{n}]", element) for n, element in enumerate(value))
        elif value is not None:
            arrays[name] = value
    return arrays


def _compare_output(
    name: str, got: NDArray[Any] | None, want: NDArray[Any], tolerance: Tolerance
) -> Difference:
    def mismatch(reason: str) -> Difference:
        return Difference(name, math.inf, 0.0, reason)

    if got is None:
        return mismatch("is missing")
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return mismatch(f"is {got.dtype}{list(got.shape)}, where {want.dtype}{list(want.shape)} is right")
    if want.dtype.kind in "OSU":
        return Difference(name, 0.0, 0.0) if np.array_equal(got, want) else mismatch("holds other text")

    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return mismatch("has NaN or infinity in other places than the right one")
    # Integers become Python's, since float64 would round away a difference between large int64s.
    wide = {"i": object, "u": object, "c": np.complex128}.get(want.dtype.kind, np.float64)
    actual, right = got[finite].astype(wide), want[finite].astype(wide)
    error, largest = np.abs(actual - right).max(initial=0), np.abs(right).max(initial=0)
    if tolerance.precision == QUANTIZED and want.dtype.name in TOLERANCES and right.size:
        error, largest = (np.sqrt(np.mean(np.square(x))) for x in (actual - right, right))
    return Difference(name, float(error), tolerance.limit(want.dtype.name, float(largest)))
