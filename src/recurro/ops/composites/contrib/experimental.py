"""The experimental ops of ONNX's first opsets, which old exporters wrote and ONNX Runtime still runs."""

from recurro.errors import ShapeError
from recurro.ops.builder import Tensor, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.activations import softplus
from recurro.ops.composites.elementary import tanh
from recurro.ops.composites.precision import rounded_once


@composite("affine", onnx="Affine", method=None)
@rounded_once
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


@composite("scaled_tanh", onnx="ScaledTanh", method=None)
@rounded_once
def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return tanh(x * beta) * alpha


@composite("parametric_softplus", onnx="ParametricSoftplus", method=None)
@rounded_once
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return softplus(x * beta) * alpha


@composite("scale", onnx="Scale", method=None)
@rounded_once
def scaled(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return x * scale


@composite("image_scaler", onnx="ImageScaler", method=None)
@rounded_once
def image_scaler(x: Tensor, *, bias: tuple[float, ...], scale: float = 1.0) -> Tensor:
    if x.rank != 4 or not x.guards.equal(x.shape[1], len(bias)):
        raise ShapeError(f"expected shape [N, {len(bias)}, H, W], got {x.guards.show(x.shape)}")
    return x * scale + reshape(x.builder.constant(bias, x.dtype), (len(bias), 1, 1))
