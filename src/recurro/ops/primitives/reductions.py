"""Primitives that combine the elements along some axes. Those axes stay, with size 1."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from recurro.errors import ShapeError
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import TensorType
from recurro.ir.guards import Guards
from recurro.ops.primitives.pointwise import SCALAR_FUNCTIONS, widened
from recurro.ops.primitives.spec import Primitive
from recurro.ops.primitives.views import replaced

Combiner = Literal["add", "mul", "min", "max"]


def identity(function: str, dtype: DType) -> float:
    """The result of reducing no elements."""
    if function in ("add", "mul"):
        return int(function == "mul")
    if dtype is DType.BOOL:
        return function == "min"
    if dtype.is_float:
        return math.inf if function == "min" else -math.inf
    limits = np.iinfo(dtype.numpy)
    return int(limits.max if function == "min" else limits.min)


@dataclass(frozen=True)
class Reduce(Primitive, name="reduce"):
    function: Combiner
    axes: tuple[int, ...]

    def infer(self, guards: Guards, x: TensorType) -> TensorType:
        return TensorType(x.dtype, tuple(1 if n in self.axes else dim for n, dim in enumerate(x.shape)))

    def evaluate(self, x: Array) -> Array:
        combine, wide = SCALAR_FUNCTIONS[self.function].meaning, widened(x)
        assert isinstance(combine, np.ufunc)
        start = identity(self.function, DType.of(x.dtype))
        with np.errstate(all="ignore"):
            result = combine.reduce(wide, self.axes, wide.dtype, keepdims=True, initial=start)
            return np.asarray(result).astype(x.dtype, copy=False)


@dataclass(frozen=True)
class ArgReduce(Primitive, name="arg_reduce"):
    """The index of the first least or greatest element, or of the first NaN."""

    function: Literal["min", "max"]
    axis: int

    def infer(self, guards: Guards, x: TensorType) -> TensorType:
        size = x.shape[self.axis]
        if guards.has_hint(size) and guards.equal(size, 0):
            raise ShapeError(f"axis {self.axis} of shape {guards.show(x.shape)} has no element to choose")
        return TensorType(DType.I64, replaced(x.shape, self.axis, 1))

    def evaluate(self, x: Array) -> Array:
        choose = np.argmin if self.function == "min" else np.argmax
        return np.asarray(choose(widened(x), self.axis, keepdims=True), np.int64)
