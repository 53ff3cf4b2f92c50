"""The random ops, and the helper ops that derive a key of its own for each of them."""

from typing import Any

import numpy as np

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import Shape, product
from recurro.ir.dtype import DType
from recurro.ops import array as a
from recurro.ops.builder import Tensor, pointwise, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.precision import widen
from recurro.ops.composites.tensors.cumulative import running
from recurro.ops.draws import Draws, derived
from recurro.ops.items import Item, TensorList


@composite("random_uniform", onnx="RandomUniform", method=None)
def random_uniform(
    *,
    draws: Draws,
    shape: tuple[int, ...],
    dtype: DType = DType.F32,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Tensor:
    return _uniform(draws, _checked(shape), dtype, low, high, seed)


@composite("random_uniform_like", onnx="RandomUniformLike", method=None)
def random_uniform_like(
    x: Tensor,
    *,
    draws: Draws,
    dtype: DType | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Tensor:
    return _uniform(draws, x.shape, dtype or x.dtype, low, high, seed)


@composite("random_normal", onnx="RandomNormal", method=None)
def random_normal(
    *,
    draws: Draws,
    shape: tuple[int, ...],
    dtype: DType = DType.F32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return a.cast(draws.normal(_checked(shape), dtype, seed) * scale + mean, dtype)


@composite("random_normal_like", onnx="RandomNormalLike", method=None)
def random_normal_like(
    x: Tensor,
    *,
    draws: Draws,
    dtype: DType | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return a.cast(draws.normal(x.shape, dtype or x.dtype, seed) * scale + mean, dtype or x.dtype)


@composite("bernoulli", onnx="Bernoulli", method=None)
def bernoulli(p: Tensor, *, draws: Draws, dtype: DType | None = None, seed: float | None = None) -> Tensor:
    return a.cast(draws.uniform(p.shape, p.dtype, seed) < widen(p), dtype or p.dtype)


@composite("multinomial", onnx="Multinomial", method=None)
def multinomial(
    logits: Tensor, *, draws: Draws, dtype: DType = DType.I32, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    """Draws classes by their logits. A class whose logit is not finite is never drawn, as in ONNX Runtime."""
    if logits.rank != 2 or not logits.guards.at_least(logits.shape[1], 1):
        raise ShapeError(f"expected logits of shape [batch, classes], got {logits.guards.show(logits.shape)}")
    if sample_size < 1:
        raise ModelError(f"sample_size: expected at least 1, got {sample_size}")
    if dtype not in (DType.I32, DType.I64):
        raise ModelError(f"dtype: expected int32 or int64, got {dtype}")
    (batch, classes), x = logits.shape, a.cast(logits, DType.F64)
    x = a.where(x < np.inf, x, -np.inf)
    sums = a.unsqueeze(running("add", pointwise("exp", x - a.reduce("max", x, [1])), 1), 1)
    target = draws.uniform((batch, sample_size, 1), DType.F64, seed) * a.narrow(sums, 2, classes - 1, 1)
    return a.reduce("add", a.cast(sums <= target, dtype), [2], keep=False)


@composite("dropout", onnx="Dropout")
def dropout(
    x: Tensor,
    ratio: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    draws: Draws,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Zeroes random elements in training mode.

    Training mode is for ONNX models. In a `Graph` it keeps every element.
    """
    builder = x.builder
    ratio = builder.constant(0.5, DType.F32) if ratio is None else reshape(ratio, ())
    training = builder.constant(False) if training_mode is None else reshape(training_mode, ())
    if any(known is not None and not known for known in (builder.resolve(training), ratio.known)):
        return x, a.full(builder, x.shape, True, DType.BOOL)
    ratio = a.where(training, a.cast(ratio, x.dtype.computed_as), 0)
    ratio = ratio + a.cast(a.bounded(pointwise("floor", ratio), 0, 0, "the whole part of ratio"), ratio.dtype)
    kept = draws.uniform(x.shape, x.dtype, seed) >= ratio
    return a.cast(widen(x) * a.where(kept, 1 / (1 - ratio), 0), x.dtype), kept


@composite("derived_key", method=None)
def derived_key(key: Tensor, number: Tensor) -> Tensor:
    return derived(key, number)


@composite("step_numbers", method=None)
def step_numbers(x: Item, *, axes: tuple[int, ...]) -> Item:
    """Numbers the entries of a sequence, or the places along the `axes` of a tensor."""
    if isinstance(x, TensorList):
        return TensorList(tuple(a.iota(run.builder, x.length) for run in x.runs[:1]))
    if not isinstance(x, Tensor):
        raise ModelError("expected a tensor or a sequence to go along, got an optional that holds nothing")
    shape = [x.shape[a.axis_of(axis, x.rank)] for axis in axes]
    return reshape(a.iota(x.builder, product(shape)), shape)


def _checked(shape: tuple[int, ...]) -> tuple[int, ...]:
    if min(shape, default=0) < 0:
        raise ModelError(f"shape: expected no negative size, got {list(shape)}")
    return shape


def _uniform(draws: Draws, shape: Shape, dtype: DType, low: float, high: float, seed: float | None) -> Tensor:
    u = draws.uniform(shape, dtype, seed)
    y = a.cast(u * (high - low) + low if high - low < 1e38 else u * high + (1 - u) * low, dtype)
    with np.errstate(over="ignore"):
        bounds: Any = np.array([high, low]).astype(dtype.numpy)
    # Rounding could reach `high`, which is left out.
    return pointwise("min", y, float(np.nextafter(*bounds))) if low < high else y
