"""Primitives that move elements to or from places that the data chooses."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from recurro.errors import ModelError, ShapeError
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import TensorType
from recurro.ir.guards import Guards
from recurro.ops.primitives.pointwise import SCALAR_FUNCTIONS, widened
from recurro.ops.primitives.spec import Primitive


def _place(axis: int, indices: tuple[Array, ...]) -> Any:
    return (*[slice(None)] * axis, *indices, ...)


@dataclass(frozen=True)
class Gather(Primitive, name="gather"):
    """x[:, ..., i, j, ...], with int64 indices of one shape for the axes from `axis` on.

    Its builder keeps the indices in bounds.
    """

    axis: int

    def infer(self, guards: Guards, x: TensorType, *indices: TensorType) -> TensorType:
        assert all(i.dtype is DType.I64 and guards.same_shape(i.shape, indices[0].shape) for i in indices)
        rest = x.shape[self.axis + len(indices) :]
        return TensorType(x.dtype, (*x.shape[: self.axis], *indices[0].shape, *rest))

    def evaluate(self, x: Array, *indices: Array) -> Array:
        return np.asarray(x[_place(self.axis, indices)])


@dataclass(frozen=True)
class Scatter(Primitive, name="scatter"):
    """A copy of x with `updates` put where `gather` would have read them, in row-major order."""

    axis: int
    combine: Literal["set", "add", "mul", "min", "max"]

    def infer(self, guards: Guards, x: TensorType, updates: TensorType, *indices: TensorType) -> TensorType:
        expected = Gather(self.axis).infer(guards, x, *indices).shape
        if updates.dtype is not x.dtype:
            raise ModelError(f"expected updates of dtype {x.dtype}, got {updates.dtype}")
        if not guards.same_shape(updates.shape, expected):
            shapes = f"{guards.show(expected)}, got {guards.show(updates.shape)}"
            raise ShapeError(f"expected updates of shape {shapes}")
        return x

    def evaluate(self, x: Array, updates: Array, *indices: Array) -> Array:
        result, place = x.copy(), _place(self.axis, indices)
        if self.combine == "set":
            result[place] = updates
        else:
            combine = SCALAR_FUNCTIONS[self.combine].meaning
            assert isinstance(combine, np.ufunc)
            with np.errstate(all="ignore"):
                combine.at(result, place, updates)
        return result


@dataclass(frozen=True)
class Sort(Primitive, name="sort"):
    """The indices that put the last axis in order. Equal elements keep theirs, and NaN is the greatest."""

    descending: bool

    def infer(self, guards: Guards, x: TensorType) -> TensorType:
        return TensorType(DType.I64, x.shape)

    def evaluate(self, x: Array) -> Array:
        if not self.descending:
            return np.argsort(widened(x), kind="stable").astype(np.int64)
        backwards = np.argsort(widened(x)[..., ::-1], kind="stable").astype(np.int64)
        return np.asarray(x.shape[-1] - 1 - backwards[..., ::-1])
