"""The running sums and products, which are built as scans."""

from typing import Literal

import numpy as np

from recurro.ops.array import cast, full, move_axis
from recurro.ops.builder import Tensor, pointwise
from recurro.ops.composite import composite
from recurro.ops.composites.precision import widen
from recurro.ops.control import scan
from recurro.ops.primitives.reductions import identity


@composite("cumsum", onnx="CumSum")
def cumsum(x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return running("add", x, x.guards.fix(axis.dim("axis")), exclusive=exclusive, reverse=reverse)


@composite("cumprod", onnx="CumProd")
def cumprod(x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return running("mul", x, x.guards.fix(axis.dim("axis")), exclusive=exclusive, reverse=reverse)


def running(
    function: Literal["add", "mul"], x: Tensor, axis: int, *, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    def step(carries: list[Tensor], values: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        following = [pointwise(function, *carries, *values)]
        return following, carries if exclusive else following

    steps = move_axis(widen(x), axis, 0)
    start = full(x.builder, steps.shape[1:], identity(function, x.dtype), steps.dtype)
    if (known := steps.known) is not None and not (exclusive or reverse):
        # Offsets are often summed from shapes, and a scan would hide them until run time.
        y = x.builder.constant((np.add if function == "add" else np.multiply).accumulate(known), steps.dtype)
    else:
        _, (y,) = scan(x.builder, step, [start], [steps], steps.shape[0], reverse=(reverse,))
    return cast(move_axis(y, 0, axis), x.dtype)
