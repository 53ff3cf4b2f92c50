"""The fallback's entries for ops on numbers, and for those that move elements of any dtype."""

from typing import Any

import numpy as np

from recurro.frontends.onnx.fallback_ops.entries import Reference, allow_as_they_are, allowed
from recurro.frontends.onnx.tensors import numpy_dtype
from recurro.ir.dtype import Array

# No engine has these, or their forms for 8-bit floats and 4-bit integers.
allow_as_they_are("BitCast", "DeformConv", "DequantizeLinear", "Det", "NonMaxSuppression", "QuantizeLinear")
allow_as_they_are("IsInf", "IsNaN")
# These also come with strings.
allow_as_they_are("Concat", "Equal", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Reshape")
allow_as_they_are("ReverseSequence", "ScatterElements", "ScatterND", "Shape", "Size", "Split", "Tile")
allow_as_they_are("Transpose", "Where")
# These come only by a placement.
allow_as_they_are("Abs", "Add", "Exp", "MatMul", "Mul", "Neg", "Relu", "Sigmoid", "Sub", "Tanh")


@allowed("Cast", "CastLike")
def _cast(reference: Reference, x: Array, *like: Array, to: int = 0, **_: Any) -> list[Array]:
    dtype = like[0].dtype if like else numpy_dtype(to)
    if dtype.kind == "O":
        return [np.frompyfunc(_spelled, 1, 1)(x)]
    if x.dtype == object and dtype.kind in "biu":
        return [
            np.array([int(text.partition(".")[0]) for text in x.flat], object)
            .astype(np.int64)
            .astype(dtype)
            .reshape(x.shape)
        ]
    if "float" in x.dtype.name and dtype.name in ("int2", "int4", "uint2", "uint4"):
        wide = x.astype(np.float64)  # ONNX Runtime rounds these, with halves going away from zero.
        x = np.trunc(wide + np.copysign(0.5, wide)).astype(np.float32)
    return reference(x, *like)


def _spelled(element: Any) -> str:
    if isinstance(element, int | str):
        return str(+element if isinstance(element, bool) else element)
    text = f"{float(element):.8g}"
    return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text, text)


@allowed("RoiAlign")
def _roi_align(reference: Reference, *operands: Array, **attributes: Any) -> list[Array]:
    """The evaluator gives an old opset the newest one's default."""
    key = "coordinate_transformation_mode"
    return reference(*operands, **{key: attributes.get(key, "half_pixel")})


@allowed("Slice")
def _slice(
    _: Reference, x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> list[Array]:
    """A start before the first element means that element, also when the step is negative."""
    index = [slice(None)] * x.ndim
    for n, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis = n if axes is None else axes[n]
        index[axis] = slice(max(start, -x.shape[axis]), end, None if steps is None else steps[n])
    return [x[tuple(index)]]


@allowed("Squeeze")
def _squeeze(_: Reference, x: Array, axes: Array | None = None) -> list[Array]:
    return [x.squeeze(None if axes is None else tuple(axes.flat))]


@allowed("Unsqueeze")
def _unsqueeze(_: Reference, x: Array, axes: Array) -> list[Array]:
    return [np.expand_dims(x, tuple(axes.flat))]
