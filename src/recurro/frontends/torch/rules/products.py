"""Rules for matrix products, convolutions and pools."""

from collections.abc import Sequence
from typing import Any

from recurro.errors import UnsupportedError
from recurro.frontends.torch.rules.pointwise import scaled
from recurro.frontends.torch.rules.table import OpCall, rule
from recurro.frontends.torch.sketch import Term, dtype_of
from recurro.ir.dtype import DType


@rule("mm", "bmm", "mv", "dot", "vdot")
def product(call: OpCall, a: Term, b: Term) -> Term:
    """16-bit operands make a product of that precision on a GPU. Its sums are float32, and stay so."""
    stored = dtype_of(call.result.dtype)
    op = "matmul" if stored is call.dtype else "wide_matmul"
    return call.sketch.emit(op, [a, b.to(stored)], call.dtype)


@rule("addmm", "baddbmm", "addmv")
def product_and_sum(call: OpCall, x: Term, a: Term, b: Term, *, beta: Any = 1, alpha: Any = 1) -> Term:
    y = scaled(product(call, a, b), alpha)
    return y if beta == 0 else y + scaled(call.promoted(x), beta)


def _each(values: Sequence[int], count: int) -> tuple[int, ...]:
    return tuple(map(int, values)) * (count // len(values))


@rule("convolution")
def convolution(call: OpCall, x: Term, weight: Term, bias: Term | None, *settings: Any) -> Term:
    """As in a matrix product, 16-bit operands are multiplied as such, and the sums are not rounded."""
    *lists, transposed, extra, group = settings
    x, weight = (y.to(call.dtype if call.exports else dtype_of(call.result.dtype)) for y in (x, weight))
    strides, pads, dilations = (_each(values, x.rank - 2) for values in lists)
    more = {"output_padding": _each(extra, x.rank - 2)} if transposed else {}
    return x.wide().apply(
        "conv_transpose" if transposed else "conv",
        weight,
        *([] if bias is None else [bias.wide()]),
        strides=strides,
        pads=pads * 2,
        dilations=dilations,
        group=int(group),
        **more,
    )


def _pooled(
    op: str, x: Term, kernel: Any, stride: Any, padding: Any, *more: DType, **attributes: Any
) -> list[Term]:
    """`more` has the dtypes of its further results."""
    added, wide = [0] * (4 - x.rank), x.wide()
    window = {"kernel_shape": _each(kernel, 2), "strides": _each(stride or kernel, 2)}
    results = x.sketch.emit_many(
        op, [wide.unsqueezed(*added)], [wide.dtype, *more], pads=_each(padding, 2) * 2, **window, **attributes
    )
    return [y.squeezed(*added) for y in results]


@rule("max_pool2d_with_indices")
def max_pool(
    call: OpCall,
    x: Term,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil: bool = False,
) -> list[Term]:
    """Of equal elements, the first gets the whole gradient. A file has none, and takes the plain op."""
    settings = {"dilations": _each(dilation, 2), "ceil_mode": ceil}
    if call.exports:
        return _pooled("max_pool", x, kernel, stride, padding, **settings)
    _, places = _pooled("max_pool", x, kernel, stride, padding, DType.I64, **settings)
    return [x.wide().reshaped([-1]).apply("gather", places, axis=0)]


@rule("avg_pool2d")
def average_pool(
    call: OpCall,
    x: Term,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Term:
    if divisor is not None:
        raise UnsupportedError("divisor_override is not supported")
    return _pooled(
        "average_pool", x, kernel, stride, padding, ceil_mode=ceil, count_include_pad=counts_padding
    )[0]
