"""Turns a layer's float weights into the bytes, scales and biases that its int8 form takes."""

from collections.abc import Mapping

import numpy as np

from recurro.errors import InputError
from recurro.frontends.layers import LayerConfig
from recurro.ir.dtype import Array


def quantized_weights(config: LayerConfig, plain: Mapping[str, Array]) -> list[Array]:
    """One for each of `config.weights`.

    A product takes the data's codes as they are. What their shift adds to it is taken out of its bias."""
    data, packed = config.int8, dict(plain)
    assert data is not None
    for name, weights in plain.items():
        if not np.isfinite(weights).all():
            raise InputError(f"weights[{name!r}]: it holds NaN or infinity, which int8 cannot")
        if weights.ndim == 2:
            # Scales that are given count the gates' channels, which a projection does not have.
            is_given = isinstance(data.weight_scales, tuple)
            asked = "channel" if is_given and name.startswith("weight_hr") else data.weight_scales
            scales = _scales(weights, asked)
            with np.errstate(over="ignore"):
                packed[name] = np.clip(np.rint(weights * scales[:, None]), -128, 127).astype(np.int8)
            step, bias = (name.replace("weight", role) for role in ("step", "bias"))
            packed[step] = 1 / scales.astype(np.float64)
            shift = (data.shift - 128 * data.signed) / data.scale
            packed[bias] = plain.get(bias, 0) - shift * packed[name].sum(1, np.int64) * packed[step]
    return [packed[info.name].astype(info.dtype, copy=False) for info in config.weights]


def _scales(weights: Array, asked: str | tuple[float, ...]) -> Array:
    """For each row."""
    if isinstance(asked, tuple):
        return np.broadcast_to(np.array(asked, np.float32), len(weights))
    largest = np.abs(weights).max(1 if asked == "channel" else None)
    return np.broadcast_to(np.float32(127) / np.maximum(largest, np.float32(1e-30)), len(weights))
