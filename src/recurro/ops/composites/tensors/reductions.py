"""Ops that combine the elements along some axes."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from recurro.ir.dims import Dim, product
from recurro.ir.dtype import DType
from recurro.ops import primitives as p
from recurro.ops.array import axis_of, cast, flip, reduce, squeeze, where
from recurro.ops.builder import Tensor, pointwise, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.elementary import absolute, equal, exp, log, log1p, sqrt
from recurro.ops.composites.precision import widen
from recurro.ops.measuring import unless_empty

#: Reduces a tensor along some axes, which stay with size 1.
Reduction: TypeAlias = Callable[[Tensor, Sequence[int]], Tensor]


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    count = product(x.shape[axis] for axis in {axis_of(axis, x.rank) for axis in axes})
    return _integer_mean(x, axes, count) if x.dtype.is_integer else reduce("add", x, axes) / count


def _integer_mean(x: Tensor, axes: Sequence[int], count: Dim) -> Tensor:
    """Gives the mean of integers, rounded toward zero. It is exact even where the sum does not fit
    the dtype.
    """
    if x.dtype.itemsize < 8:
        return cast(reduce("add", cast(x, DType.I64), axes) / count, x.dtype)
    rests = reduce("add", pointwise("rem", x, count), axes)
    whole, rest = reduce("add", x / count, axes) + rests / count, pointwise("rem", rests, count)
    return where(
        whole > 0, whole - cast(rest < 0, x.dtype), whole + cast(where(whole < 0, rest, 0) > 0, x.dtype)
    )


def log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = reduce("max", x, axes)
    shift = where(absolute(peak) < math.inf, peak, 0)
    return log_sum_exp_below_zero(x - shift, axes) + shift


def log_sum_exp_below_zero(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Gives log(sum(exp(x))) of elements whose greatest is 0.

    That element's 1 is kept out of the sum, where it would swamp small terms.
    """
    is_peak, terms = equal(x, 0), exp(x)
    other_peaks = reduce("add", cast(is_peak, x.dtype), axes) - 1
    # A plain 0 for the peaks would lose the second derivative where they tie.
    return log1p(reduce("add", where(is_peak, terms - 1, terms), axes) + other_peaks)


def _register(name: str, onnx: str, reduction: Reduction, *, needs_floats: bool = False) -> None:
    @composite(name, onnx=onnx)
    def build(
        x: Tensor, axes: Tensor | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
    ) -> Tensor:
        chosen = [] if axes is None else [axis_of(axis, x.rank) for axis in axes.ints("axes")]
        if not chosen and not noop_with_empty_axes:
            chosen = list(range(x.rank))
        wide = cast(x, DType.F64) if needs_floats and x.dtype.is_integer else widen(x)
        y = cast(reduction(wide, chosen), x.dtype)
        return y if keepdims else reshape(y, [dim for axis, dim in enumerate(y.shape) if axis not in chosen])


_register("reduce_sum", "ReduceSum", lambda x, axes: reduce("add", x, axes))
_register("reduce_prod", "ReduceProd", lambda x, axes: reduce("mul", x, axes))
_register("reduce_min", "ReduceMin", lambda x, axes: reduce("min", x, axes))
_register("reduce_max", "ReduceMax", lambda x, axes: reduce("max", x, axes))
_register("reduce_mean", "ReduceMean", mean)
_register("reduce_sum_square", "ReduceSumSquare", lambda x, axes: reduce("add", x * x, axes))
_register("reduce_l1", "ReduceL1", lambda x, axes: reduce("add", absolute(x), axes))
_register("reduce_l2", "ReduceL2", lambda x, axes: sqrt(reduce("add", x * x, axes)), needs_floats=True)
_register("reduce_log_sum", "ReduceLogSum", lambda x, axes: log(reduce("add", x, axes)), needs_floats=True)
_register("reduce_log_sum_exp", "ReduceLogSumExp", log_sum_exp, needs_floats=True)


@composite("arg_min", onnx="ArgMin")
def arg_min(x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Tensor:
    return _arg_reduce("min", x, axis, keepdims, select_last_index)


@composite("arg_max", onnx="ArgMax")
def arg_max(x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Tensor:
    return _arg_reduce("max", x, axis, keepdims, select_last_index)


def _arg_reduce(function: Literal["min", "max"], x: Tensor, axis: int, keep: bool, last: bool) -> Tensor:
    op = p.ArgReduce(function, axis_of(axis, x.rank))
    x = unless_empty(x, x.shape[axis], f"the size of axis {axis}")
    index = x.shape[axis] - 1 - x.builder.emit(op, flip(x, axis)) if last else x.builder.emit(op, x)
    return index if keep else squeeze(index, axis)
