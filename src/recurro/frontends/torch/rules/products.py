"""Rules for matrix products and convolutions."""

from collections.abc import Sequence
from typing import Any

from recurro.frontends.torch.rules.pointwise import scaled
from recurro.frontends.torch.rules.table import OpCall, rule
from recurro.frontends.torch.sketch import Term, dtype_of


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


def each(values: Sequence[int], count: int) -> tuple[int, ...]:
    """A setting for each of `count` axes, from one for all or one for each."""
    return tuple(map(int, values)) * (count // len(values))


@rule("convolution")
def convolution(call: OpCall, x: Term, weight: Term, bias: Term | None, *settings: Any) -> Term:
    """As in a matrix product, 16-bit operands are multiplied as such, and the sums are not rounded."""
    *lists, transposed, extra, group = settings
    x, weight = (y.to(call.dtype if call.exports else dtype_of(call.result.dtype)) for y in (x, weight))
    strides, pads, dilations = (each(values, x.rank - 2) for values in lists)
    more = {"output_padding": each(extra, x.rank - 2)} if transposed else {}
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
