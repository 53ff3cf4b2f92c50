"""The ops Softmax, LogSoftmax and Hardmax."""

from collections.abc import Callable

from recurro.ir.dims import product
from recurro.ops.array import axis_of, cast, reduce
from recurro.ops.builder import Tensor, pointwise, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.elementary import equal, exp
from recurro.ops.composites.precision import rounded_once
from recurro.ops.composites.tensors.patterns import positions
from recurro.ops.composites.tensors.reductions import arg_max, log_sum_exp_below_zero


@composite("softmax", onnx="Softmax")
@rounded_once
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    # No result depends on the shift, so no gradient need pass through it.
    weights = exp(x - pointwise("detach", reduce("max", x, [axis])))
    return weights / reduce("add", weights, [axis])


@composite("log_softmax", onnx="LogSoftmax")
@rounded_once
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    shifted = x - reduce("max", x, [axis])
    return shifted - log_sum_exp_below_zero(shifted, [axis])


@composite("hardmax", onnx="Hardmax")
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return cast(equal(positions(x, axis_of(axis, x.rank)), arg_max(x, axis=axis)), x.dtype)


def _register_flattened(name: str, onnx: str, along_rows: Callable[[Tensor], Tensor]) -> None:
    """Registers the form that an op had before opset 13, which took all the axes from `axis` on as one."""

    @composite(name, onnx=onnx, before=13)
    def build(x: Tensor, *, axis: int = 1) -> Tensor:
        axis = axis_of(axis, x.rank)
        return reshape(along_rows(reshape(x, (*x.shape[:axis], product(x.shape[axis:])))), x.shape)


_register_flattened("flat_softmax", "Softmax", softmax)
_register_flattened("flat_log_softmax", "LogSoftmax", log_softmax)
_register_flattened("flat_hardmax", "Hardmax", hardmax)
