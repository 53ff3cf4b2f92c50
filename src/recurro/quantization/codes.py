"""How floats become bytes."""

from typing import NamedTuple

import numpy as np

from recurro.ir.dtype import Array

#: An activation gets this much more range than calibration showed, since other data will reach further.
HEADROOM = 1.125
_LEAST_SCALE = np.finfo(np.float32).tiny


class ActivationCode(NamedTuple):
    """Of an activation: round(x / scale) + zero_point, in uint8."""

    scale: np.float32
    zero_point: np.uint8


def activation_code(low: float, high: float) -> ActivationCode:
    low, high = HEADROOM * min(low, 0), HEADROOM * max(high, 0)
    scale = max(np.float32((high - low) / 255), _LEAST_SCALE)
    return ActivationCode(scale, np.uint8(round(-low / float(scale))))


def weight_codes(weights: Array, axis: int | None) -> tuple[Array, Array]:
    """Codes from -127 to 127, and scales that broadcast against them: one for each index along `axis`."""
    others = tuple(n for n in range(weights.ndim) if n != axis)
    scales = np.abs(weights).max(others, keepdims=True) / np.float32(127)
    scales = np.where(scales < _LEAST_SCALE, np.float32(1), scales)
    return np.clip(np.rint(weights / scales), -127, 127).astype(np.int8), scales


def rounded_weights(weights: Array, axis: int | None) -> Array:
    codes, scales = weight_codes(weights, axis)
    return np.asarray(codes * scales)
