"""Primitives without operands."""

from dataclasses import dataclass

import numpy as np

from recurro.ir.dims import Dim
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import TensorType
from recurro.ir.guards import Guards
from recurro.ops.primitives.spec import Primitive


@dataclass(frozen=True, eq=False)
class Constant(Primitive, name="constant"):
    """A stored tensor. Along an axis where it only repeats itself, the array may have stride 0."""

    value: Array

    def infer(self, guards: Guards) -> TensorType:
        return TensorType(DType.of(self.value.dtype), self.value.shape)

    def evaluate(self) -> Array:
        return self.value


@dataclass(frozen=True)
class Dims(Primitive, name="dims"):
    """A small integer tensor whose elements, in row-major order, are dims."""

    values: tuple[Dim, ...]
    shape: tuple[int, ...]
    dtype: DType

    def infer(self, guards: Guards) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def evaluate(self) -> Array:
        return np.array(self.values, np.int64).astype(self.dtype.numpy).reshape(self.shape)


@dataclass(frozen=True)
class Iota(Primitive, name="iota"):
    """0, 1, ..., size - 1."""

    size: Dim

    def infer(self, guards: Guards) -> TensorType:
        return TensorType(DType.I64, (self.size,))

    def evaluate(self) -> Array:
        assert isinstance(self.size, int)
        return np.arange(self.size, dtype=np.int64)


def without_repeats(array: Array) -> Array:
    """`array`, or a view of it with length 1 along each axis of stride 0."""
    if 0 not in array.strides:
        return array
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
