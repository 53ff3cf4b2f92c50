"""Primitives that sum products.

The result has the dtype in which the sum is kept. The operands may differ in dtype if they share that one, so
a float32 state can meet float16 weights; a GPU may then round the left operand to the weights' dtype.
Floats may also meet int8 weights, which count as the whole numbers that they are.
"""

import math
from dataclasses import dataclass

import numpy as np

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import Shape
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import TensorType
from recurro.ir.guards import Guards
from recurro.ops.primitives.spec import Primitive
from recurro.ops.primitives.views import Pad, Window


def _sum_dtype(a: TensorType, b: TensorType) -> DType:
    if a.dtype.is_float and b.dtype is DType.I8:
        return a.dtype.accumulated_as
    if a.dtype.accumulated_as is not b.dtype.accumulated_as or a.dtype is DType.BOOL:
        raise ModelError(f"cannot multiply tensors of dtype {a.dtype} and {b.dtype}")
    return a.dtype.accumulated_as


@dataclass(frozen=True)
class Matmul(Primitive, name="matmul"):
    """[..., M, K] by [..., K, N], with the same leading dims."""

    def infer(self, guards: Guards, a: TensorType, b: TensorType) -> TensorType:
        if not (guards.same_shape(a.shape[:-2], b.shape[:-2]) and guards.equal(a.shape[-1], b.shape[-2])):
            raise ShapeError(f"cannot multiply shapes {guards.show(a.shape)} and {guards.show(b.shape)}")
        return TensorType(_sum_dtype(a, b), (*a.shape[:-1], b.shape[-1]))

    def evaluate(self, a: Array, b: Array) -> Array:
        dtype = DType.of(a.dtype).accumulated_as.numpy
        with np.errstate(all="ignore"):
            return np.asarray(a.astype(dtype, copy=False) @ b.astype(dtype, copy=False))


@dataclass(frozen=True)
class Conv(Primitive, name="conv"):
    """Cross-correlates [N, C, *space], padded with zeros, with weights [O, C / groups, *taps]."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape
    groups: int

    def infer(self, guards: Guards, x: TensorType, w: TensorType) -> TensorType:
        rank = len(self.strides)
        if not (
            len(x.shape) == len(w.shape) == rank + 2
            and guards.equal(x.shape[1], w.shape[1] * self.groups)
            and guards.equal(w.shape[0] % self.groups, 0)
        ):
            shapes = f"{guards.show(x.shape)} with weights of shape {guards.show(w.shape)}"
            raise ShapeError(f"cannot convolve shape {shapes} in {rank} dimensions and {self.groups} groups")
        window = Window(tuple(map(guards.fix, w.shape[2:])), self.strides, self.dilations)
        space = window.infer(guards, self._padding.infer(guards, x)).shape[2:-rank]
        return TensorType(_sum_dtype(x, w), (x.shape[0], w.shape[0], *space))

    def evaluate(self, x: Array, w: Array) -> Array:
        columns, space = self.unfolded(x, w.shape[2:])
        rows = w.reshape(self.groups, len(w) // self.groups, columns.shape[2])
        rows = rows.astype(DType.of(x.dtype).accumulated_as.numpy, copy=False)
        return Matmul().evaluate(rows, columns).reshape(len(x), len(w), *space)

    def unfolded(self, x: Array, taps: tuple[int, ...]) -> tuple[Array, tuple[int, ...]]:
        """The windows of `x` as [N, groups, channels and taps, positions], and the shape of the positions."""
        rank, depth = len(taps), x.shape[1] // self.groups * math.prod(taps)
        windows = Window(taps, self.strides, self.dilations).evaluate(self._padding.evaluate(x))
        space = windows.shape[2:-rank]
        taps_first = np.moveaxis(windows, range(-rank, 0), range(2, 2 + rank))
        return taps_first.reshape(len(x), self.groups, depth, math.prod(space)), space

    @property
    def _padding(self) -> Pad:
        return Pad((0, 0, *self.before), (0, 0, *self.after), 0)


@dataclass(frozen=True)
class ConvGradient(Primitive, name="conv_gradient"):
    """The gradient of the weights of a `Conv`, from its input and the gradient of its result.

    It sums over all images and positions. As a `Matmul` it would need a copy of the input for each tap.
    """

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape
    groups: int

    @property
    def conv(self) -> Conv:
        return Conv(self.strides, self.dilations, self.before, self.after, self.groups)

    def infer(self, guards: Guards, x: TensorType, g: TensorType) -> TensorType:
        w = TensorType(g.dtype, (g.shape[1], x.shape[1] // self.groups, *self.taps))
        if not guards.same_shape((y := self.conv.infer(guards, x, w)).shape, g.shape):
            raise ShapeError(
                f"expected a gradient of shape {guards.show(y.shape)}, got {guards.show(g.shape)}"
            )
        return TensorType(y.dtype, w.shape)

    def evaluate(self, x: Array, g: Array) -> Array:
        columns, outputs = self.conv.unfolded(x, self.taps)[0], g.shape[1]
        rows = g.reshape(len(g), self.groups, outputs // self.groups, columns.shape[3])
        sums = Matmul().evaluate(rows, columns.swapaxes(2, 3)).sum(0)
        return np.asarray(sums.reshape(outputs, x.shape[1] // self.groups, *self.taps))
