"""Rules for reductions, and for the norms and softmaxes that are made of them."""

import math
from collections.abc import Sequence
from typing import Any

from recurro.errors import UnsupportedError
from recurro.frontends.torch.rules.pointwise import root, scaled
from recurro.frontends.torch.rules.table import OpCall, axes_of, rule
from recurro.frontends.torch.sketch import Size, Term, where
from recurro.ir.dtype import DType


def _reduction(function: str, *names: str) -> None:
    @rule(*names)
    def reduce(call: OpCall, x: Term, dim: Any = None, keepdim: bool = False, **_: Any) -> Term:
        dtype = DType.I32 if call.dtype is DType.BOOL else call.dtype
        return call.promoted(call.promoted(x).to(dtype).reduced(function, axes_of(x, dim), keepdim))


def _extreme(function: str) -> None:
    def index(call: OpCall, x: Term, dim: int | None = None, keepdim: bool = False) -> Term:
        flat = (x if dim is not None and x.rank else x.reshaped([-1])).wide()
        found = call.sketch.emit(f"arg_{function}", [flat], DType.I64, axis=dim or 0, keepdims=keepdim)
        return found if dim is not None and x.rank else found.reshaped(call.result.shape)

    def both(call: OpCall, x: Term, dim: int, keepdim: bool = False) -> list[Term]:
        """Of equal elements, the first gets the whole gradient."""
        found = index(call, x, dim, keepdim=True)
        pair = [x.apply("gather_elements", found, axis=dim), found]
        return pair if keepdim else [y.squeezed(dim) for y in pair]

    rule(f"arg{function}")(index)
    rule(f"{function}.dim")(both)


_reduction("sum", "sum", "prims.sum")
_reduction("mean", "mean")
_reduction("prod", "prod", "prims.prod")
_reduction("max", "amax", "max.default", "any", "prims.amax")
_reduction("min", "amin", "min.default", "all", "prims.amin")
_extreme("max")
_extreme("min")


def _moments(x: Term, axes: Sequence[int]) -> tuple[Term, Term, Term]:
    """The mean, `x` less the mean, and the variance."""
    mean = x.reduced("mean", axes)
    offset = x - mean
    return mean, offset, (offset * offset).reduced("mean", axes)


def _affine(x: Term, weight: Term | None, bias: Term | None, trailing: int = 0) -> Term:
    """`weight` and `bias` line up with the axes before the `trailing` ones."""
    axes = range(-trailing, 0)
    x = x if weight is None else x * weight.unsqueezed(*axes)
    return x if bias is None else x + bias.unsqueezed(*axes)


@rule("var_mean.correction", "var.correction")
def variance(
    call: OpCall, x: Term, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> list[Term]:
    axes = axes_of(x, dim)
    mean, _, spread = _moments(x.wide(), axes)
    count = call.promoted(math.prod(x.shape[axis] for axis in axes))
    pair = [spread * (count / (count - (1 if correction is None else correction))), mean]
    return pair if keepdim else [y.squeezed(*axes) for y in pair]


@rule("std_mean.correction", "std.correction")
def deviation(call: OpCall, *args: Any, **kwargs: Any) -> list[Term]:
    spread, mean = variance(call, *args, **kwargs)
    return [root(spread, 2), mean]


@rule("linalg_vector_norm", "norm")
def norm(call: OpCall, x: Term, ord: Any = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Term:
    axes, x, order = axes_of(x, dim), call.promoted(x), 2 if ord is None else ord
    if order == 2:
        return root((x * x).reduced("sum", axes, keepdim), 2)
    if abs(order) == math.inf:
        return x.apply("abs").reduced("max" if order > 0 else "min", axes, keepdim)
    if order == 0:
        return call.promoted(~x.equals(0)).reduced("sum", axes, keepdim)
    return root(x.apply("abs").pair("pow", order).reduced("sum", axes, keepdim), order)


@rule("logsumexp")
def logsumexp(call: OpCall, x: Term, dim: Any, keepdim: bool = False) -> Term:
    axes, x = axes_of(x, dim), call.promoted(x)
    peak = x.detached().reduced("max", axes)
    shift = where(peak.apply("abs") < math.inf, peak, 0)
    y = (x - shift).apply("exp").reduced("sum", axes).apply("log") + shift
    return y if keepdim else y.squeezed(*axes)


rule("_softmax")(lambda call, x, dim, _: x.wide().apply("softmax", axis=dim))
rule("_log_softmax")(lambda call, x, dim, _: x.wide().apply("log_softmax", axis=dim))


@rule("_safe_softmax")
def safe_softmax(call: OpCall, x: Term, dim: int, dtype: Any = None) -> Term:
    """Attention's, which is 0 for a row that is all masked."""
    x = call.promoted(x)
    masked = x.reduced("max", [dim]).equals(-math.inf)
    return where(masked, 0, where(masked, 0, x).apply("softmax", axis=dim))


def _running(name: str) -> None:
    @rule(name)
    def run(call: OpCall, x: Term, dim: int, **_: Any) -> Term:
        return call.promoted(x).apply(name, call.sketch.term(dim, DType.I64)) if x.rank else call.promoted(x)


_running("cumsum")
_running("cumprod")


@rule("topk")
def top_k(call: OpCall, x: Term, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    operands, dtypes = [x.wide(), call.sketch.sizes([k])], [call.dtype, DType.I64]
    return call.sketch.emit_many("top_k", operands, dtypes, axis=dim, largest=largest)


@rule("sort")
def sort(call: OpCall, x: Term, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return top_k(call, x, x.shape[dim], dim, descending)


@rule("native_layer_norm")
def layer_norm(
    call: OpCall, x: Term, shape: Sequence[Size], weight: Term | None, bias: Term | None, eps: float
) -> list[Term]:
    _, offset, spread = _moments(x.wide(), range(x.rank - len(shape), x.rank))
    return [_affine(offset * (1 / (spread + eps).apply("sqrt")), weight, bias)]


@rule("native_group_norm")
def group_norm(call: OpCall, x: Term, weight: Term | None, bias: Term | None, *sizes: Any) -> list[Term]:
    """Only the channels' means are regrouped, so an image keeps the layout that convolutions want."""
    (batch, channels, _, groups, eps), space = sizes, range(2, x.rank)
    grouped = [batch, groups, channels // groups]

    def mean(y: Term) -> Term:
        means = y.reduced("mean", space).reshaped(grouped).reduced("mean", [2])
        return means.expanded(grouped).reshaped([batch, channels, *[1] * len(space)])

    offset = x.wide() - mean(x.wide())
    return [_affine(offset * (1 / (mean(offset * offset) + eps).apply("sqrt")), weight, bias, len(space))]


@rule("native_batch_norm.default", "_native_batch_norm_legit.default")
def batch_norm(
    call: OpCall,
    x: Term,
    weight: Term | None,
    bias: Term | None,
    mean: Term | None,
    spread: Term | None,
    *rest: Any,
) -> list[Term]:
    (training, _, eps), trailing = rest, x.rank - 2
    if mean is None or spread is None:
        _, offset, spread = _moments(x.wide(), [0, *range(2, x.rank)])
    elif training:
        raise UnsupportedError("it writes to the buffers running_mean and running_var")
    else:
        mean, spread = (y.wide().unsqueezed(*range(-trailing, 0)) for y in (mean, spread))
        offset = x.wide() - mean
    return [_affine(scaled(offset, 1 / (spread + eps).apply("sqrt")), weight, bias, trailing)]


@rule("_native_batch_norm_legit.no_stats")
def batch_norm_by_batch(
    call: OpCall, x: Term, weight: Term | None, bias: Term | None, *rest: Any
) -> list[Term]:
    return batch_norm(call, x, weight, bias, None, None, *rest)


@rule("_native_batch_norm_legit_no_training.default")
def batch_norm_at_rest(call: OpCall, *arguments: Any) -> list[Term]:
    return batch_norm(call, *arguments[:5], False, *arguments[5:])
