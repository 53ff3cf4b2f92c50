"""Ops that make tensors from attributes and shapes, or change their dtype."""

from typing import Literal

import numpy as np

from recurro.errors import ModelError
from recurro.ir.dims import product
from recurro.ir.dtype import Array, DType
from recurro.ops.array import cast, iota, where
from recurro.ops.builder import Builder, Tensor, broadcast_to, pointwise, reshape
from recurro.ops.composite import OWN_DTYPE, composite
from recurro.ops.items import Item

Rounding = Literal["up", "down", "nearest"]


@composite("constant", onnx="Constant", method=None)
def constant(*, builder: Builder, value: Array) -> Tensor:
    return builder.constant(value)


@composite("constant_of_shape", onnx="ConstantOfShape", method=OWN_DTYPE)
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    fill = np.zeros(1, np.float32) if value is None else value
    if fill.size != 1:
        raise ModelError(f"value: expected one element, got shape {list(fill.shape)}")
    return broadcast_to(shape.builder.constant(fill.reshape(())), shape.sizes("shape"))


@composite("identity", onnx="Identity")
def identity(x: Item) -> Item:
    return x


@composite("stop_gradient", method=None)
def stop_gradient(x: Tensor) -> Tensor:
    return pointwise("detach", x) if x.dtype.is_float else x


@composite("cast", onnx="Cast", method=OWN_DTYPE)
def cast_to(x: Tensor, *, to: DType, saturate: bool = True, round_mode: Rounding = "up") -> Tensor:
    """Converts `x` to the dtype `to`.

    `saturate` and `round_mode` apply only to 8-bit floats, which are not among our dtypes.
    """
    return cast(x, to)


@composite("cast_like", onnx="CastLike", method=OWN_DTYPE)
def cast_like(x: Tensor, like: Tensor, *, saturate: bool = True, round_mode: Rounding = "up") -> Tensor:
    return cast(x, like.dtype)


@composite("shape", onnx="Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return x.builder.constant(x.shape[start:end], DType.I64)


@composite("size", onnx="Size")
def size_of(x: Tensor) -> Tensor:
    return x.builder.constant(product(x.shape), DType.I64)


@composite("range_size", method=None)
def range_size(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: DType = DType.F32) -> Tensor:
    first, last, step = (reshape(x, ()) for x in (start, limit, delta))
    if start.dtype.is_float:
        first, last, step = (cast(x, _range_dtype(start, stash_type)) for x in (first, last, step))
        return cast(pointwise("max", pointwise("ceil", (last - first) / step), 0), DType.I64)
    first, last, step = (cast(x, DType.I64) for x in (first, last, step))
    return pointwise("max", (last - first + step - where(step > 0, step.builder.constant(1), -1)) / step, 0)


@composite("range", onnx="Range", sized_by="range_size")
def arange(
    size: Tensor, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: DType = DType.F32
) -> Tensor:
    dtype = _range_dtype(start, stash_type)
    first, step = (cast(reshape(x, ()), dtype) for x in (start, delta))
    count = size.count("the length of the range")
    return cast(first + cast(iota(start.builder, count), dtype) * step, start.dtype)


def _range_dtype(start: Tensor, stash_type: DType) -> DType:
    return stash_type if start.dtype in (DType.F16, DType.BF16) else start.dtype
