"""Ops that centre or scale a tensor by its statistics."""

from collections.abc import Sequence
from typing import Literal

from recurro.errors import ModelError, ShapeError, UnsupportedError
from recurro.ir.dims import product
from recurro.ir.dtype import DType
from recurro.ops.array import axis_of, cast, move_axis, reduce, unsqueeze, where
from recurro.ops.builder import Tensor, broadcast_to, reshape
from recurro.ops.composite import Outputs, composite
from recurro.ops.composites.elementary import absolute, equal, sqrt
from recurro.ops.composites.elementwise.arithmetic import raised
from recurro.ops.composites.network.convolution import per_channel
from recurro.ops.composites.network.sliding import Ints, Sliding
from recurro.ops.composites.precision import rounded_once, widen
from recurro.ops.composites.tensors.reductions import mean


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance, in two passes so that a large mean does not swamp the variance."""
    centre = mean(x, axes)
    offset = x - centre
    return centre, mean(offset * offset, axes)


def _standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    centre, variance = moments(x, axes)
    inverse_deviation = 1 / sqrt(variance + epsilon)
    return (x - centre) * inverse_deviation, centre, inverse_deviation


def _stashed(x: Tensor, stash_type: DType) -> Tensor:
    """Casts `x` to the dtype of its statistics: `stash_type`, or that of the data if that is more precise."""
    return cast(x, DType.F64) if stash_type is DType.F64 else widen(x)


@composite("layer_norm", onnx="LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = DType.F32,
) -> tuple[Tensor, Tensor, Tensor]:
    axes = range(axis_of(axis, x.rank), x.rank)
    y, centre, inverse_deviation = _standardised(_stashed(x, stash_type), axes, epsilon)
    y = y * broadcast_to(cast(scale, y.dtype), y.shape)
    if bias is not None:
        y = y + broadcast_to(cast(bias, y.dtype), y.shape)
    return cast(y, x.dtype), cast(centre, stash_type), cast(inverse_deviation, stash_type)


@composite("rms_norm", onnx="RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: DType = DType.F32
) -> Tensor:
    v = _stashed(x, stash_type)
    y = v * (1 / sqrt(mean(v * v, range(axis_of(axis, x.rank), x.rank)) + epsilon))
    return cast(y * broadcast_to(cast(scale, y.dtype), y.shape), scale.dtype)


@composite("instance_norm", onnx="InstanceNormalization")
@rounded_once
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    y, _, _ = _standardised(x, range(2, x.rank), epsilon)
    return y * per_channel(scale, y, "scale") + per_channel(bias, y, "bias")


@composite("group_norm", onnx="GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: DType = DType.F32,
) -> Tensor:
    y, _, _ = _standardised(_grouped(_stashed(x, stash_type), num_groups), range(2, x.rank + 1), epsilon)
    y = reshape(y, x.shape)
    return cast(y * per_channel(scale, y, "scale") + per_channel(bias, y, "bias"), x.dtype)


@composite("group_norm_by_group", onnx="GroupNormalization", before=21)
def group_norm_by_group(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    """GroupNormalization before opset 21, with a scale and a bias for each group rather than each channel."""
    return reshape(instance_norm(_grouped(x, num_groups), scale, bias, epsilon=epsilon), x.shape)


def _grouped(x: Tensor, groups: int) -> Tensor:
    if groups < 1 or x.rank < 2 or not x.guards.equal(x.shape[1] % groups, 0):
        raise ShapeError(f"the channels of shape {x.guards.show(x.shape)} do not make {groups} groups")
    return reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


@composite("batch_norm", onnx="BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: bool = False,
) -> list[Tensor]:
    v = widen(unsqueeze(x, 1) if x.rank == 1 else x)
    gain, shift = per_channel(scale, v, "scale"), per_channel(bias, v, "bias")
    stored = per_channel(running_mean, v, "mean"), per_channel(running_variance, v, "variance")
    centre, variance = moments(v, [0, *range(2, v.rank)]) if training_mode else stored
    gain = gain / sqrt(variance + epsilon)
    results = [(v * gain + (shift - centre * gain), x)]
    if training_mode:
        for old, new, like in zip(stored, (centre, variance), (running_mean, running_variance), strict=True):
            results.append((old * momentum + new * (1 - momentum), like))
    return [reshape(cast(y, like.dtype), like.shape) for y, like in results]


@composite("spatial_batch_norm", onnx="BatchNormalization", before=14)
def spatial_batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    *,
    outputs: Outputs,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: bool = True,
) -> list[Tensor]:
    """BatchNormalization before opset 14, where asking for the statistics selects training.

    Without `spatial`, each element of a sample has statistics of its own.
    """
    if outputs > 3:
        raise UnsupportedError("ONNX does not define the saved mean and variance of BatchNormalization")
    operands = [x, scale, bias, running_mean, running_variance]
    if not spatial:
        size = product(x.shape[1:])
        operands = [reshape(x, (*x.shape[:1], size)), *(reshape(v, (size,)) for v in operands[1:])]
    results = batch_norm(*operands, epsilon=epsilon, momentum=momentum, training_mode=outputs > 1)
    return [
        reshape(y, like.shape) for y, like in zip(results, (x, running_mean, running_variance), strict=False)
    ]


@composite("mean_variance_norm", onnx="MeanVarianceNormalization")
@rounded_once
def mean_variance_norm(x: Tensor, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    centre, variance = moments(x, axes or range(x.rank))
    return (x - centre) / (sqrt(variance) + epsilon)


@composite("lp_norm", onnx="LpNormalization")
@rounded_once
def lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = raised(reduce("add", raised(absolute(x), p), [axis]), 1 / p)
    return where(equal(norm, 0), 0, x / norm)


@composite("local_response_norm", onnx="LRN")
@rounded_once
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    if size < 1:
        raise ModelError(f"size: expected at least 1, got {size}")
    neighbours = Sliding((size,), (1,), (1,), ((size - 1) // 2,), (size // 2,))
    squares = reduce("add", neighbours.windows(move_axis(x * x, 1, -1), 0), [-1], keep=False)
    return x * raised(bias + alpha / size * move_axis(squares, -1, 1), -beta)
