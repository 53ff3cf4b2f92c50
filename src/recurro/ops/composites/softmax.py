"""Softmax and its relatives."""

from recurro.ops.array import axis_of, cast, reduce
from recurro.ops.builder import Tensor
from recurro.ops.composite import composite
from recurro.ops.composites.elementary import equal, exp, log
from recurro.ops.composites.patterns import positions
from recurro.ops.composites.precision import rounded_once
from recurro.ops.composites.reductions import arg_max


@composite("softmax", onnx="Softmax")
@rounded_once
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    weights = exp(x - reduce("max", x, [axis]))
    return weights / reduce("add", weights, [axis])


@composite("log_softmax", onnx="LogSoftmax")
@rounded_once
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    shifted = x - reduce("max", x, [axis])
    return shifted - log(reduce("add", exp(shifted), [axis]))


@composite("hardmax", onnx="Hardmax")
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return cast(equal(positions(x, axis_of(axis, x.rank)), arg_max(x, axis=axis)), x.dtype)
