"""Rules for the ops that draw random numbers. Each shapes uniform or normal ones, and passes no gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from recurro.errors import UnsupportedError
from recurro.frontends.torch.rules.table import OpCall, rule
from recurro.frontends.torch.sketch import Operand, Size, Term, dtype_of, where
from recurro.ir.dtype import DType

#: Up to so many integers are drawn from a float32, whose 24 bits then favour none by more than 2⁻¹⁶.
_FEW_INTEGERS = 1 << 8


def _drawn(call: OpCall, law: str, dtype: DType | None = None, shape: Sequence[Size] | None = None) -> Term:
    """By default it is like the result."""
    dtype = dtype or (DType.F64 if call.dtype is DType.F64 else DType.F32)
    like = call.sketch.term(0, dtype).expanded(call.result.shape if shape is None else shape)
    return _emit(call, f"random_{law}_like", like, dtype)


def _coins(call: OpCall, p: float) -> Term:
    """Booleans, which take the least memory on their way to a scan and to its backward pass."""
    return _emit(call, "bernoulli", call.sketch.term(p, DType.F32).expanded(call.result.shape), DType.BOOL)


def _emit(call: OpCall, op: str, like: Term, dtype: DType) -> Term:
    if call.exports:
        raise UnsupportedError("it is random; draw the mask or the noise outside the module, and pass it in")
    return call.sketch.emit_draw(op, like, dtype)


def _exponential(call: OpCall, dtype: DType | None = None, shape: Sequence[Size] | None = None) -> Term:
    """With a rate of 1. It is never 0, since callers take its logarithm or divide by it."""
    u = _drawn(call, "uniform", dtype, shape)
    return (-(-u).apply("log1p")).pair("max", 2.0**-54 if u.dtype is DType.F64 else 2.0**-25)


def _require(condition: Any, message: str) -> None:
    """Fake tensors leave out torch's checks of the numbers."""
    if not condition:
        raise RuntimeError(message)


@rule("rand", "rand_like")
def fractions(call: OpCall, *_: Any, **__: Any) -> Term:
    """Each is one that the result's dtype holds, so that no rounding makes it 1."""
    u, steps = _drawn(call, "uniform"), 2 / torch.finfo(call.result.dtype).eps
    return u if dtype_of(call.result.dtype) is u.dtype else (u * steps).apply("floor") / steps


@rule("uniform")
def uniform(call: OpCall, x: Term, low: float = 0.0, high: float = 1.0, **_: Any) -> Term:
    """As in torch, one that is rounded up to `high` becomes `low`."""
    _require(low <= high, f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    y, stored = _drawn(call, "uniform") * (high - low) + low, dtype_of(call.result.dtype)
    return where(y.to(stored).wide() < call.sketch.term(high, stored), y, low)


rule("randn", "randn_like")(lambda call, *_, **__: _drawn(call, "normal"))


@rule("normal")
def normal(call: OpCall, mean: Operand = 0.0, std: Operand = 1.0, *_: Any, **__: Any) -> Term:
    _require(isinstance(std, Term) or std >= 0, f"normal expects std >= 0.0, but found std {std}")
    return _drawn(call, "normal") * call.promoted(std).detached() + call.promoted(mean).detached()


rule("normal_functional")(lambda call, x, *moments, **_: normal(call, *moments))


@rule("log_normal")
def log_normal(call: OpCall, x: Term, mean: float = 1.0, std: float = 2.0, **_: Any) -> Term:
    _require(std > 0, f"log_normal_ expects std > 0.0, but found std={std}")
    return normal(call, mean, std).apply("exp")


@rule("exponential")
def exponential(call: OpCall, x: Term, rate: float = 1.0, **_: Any) -> Term:
    _require(rate > 0, f"exponential_ expects lambda > 0.0, but found lambda={rate}")
    return _exponential(call) / rate


@rule("geometric")
def geometric(call: OpCall, x: Term, p: float, **_: Any) -> Term:
    _require(0 < p < 1, f"geometric_ expects p to be in (0, 1), but got p={p}")
    return call.promoted((_exponential(call) / -math.log1p(-p)).apply("ceil"))


@rule("cauchy")
def cauchy(call: OpCall, x: Term, median: float = 0.0, sigma: float = 1.0, **_: Any) -> Term:
    _require(sigma > 0, f"cauchy_ expects sigma > 0.0, but found sigma={sigma}")
    return ((_drawn(call, "uniform") - 0.5) * math.pi).apply("tan") * sigma + median


@rule("bernoulli")
def bernoulli(call: OpCall, x: Term, p: Operand = None, **_: Any) -> Term:
    p = x if p is None else p
    if isinstance(p, Term):
        return call.promoted(_drawn(call, "uniform", p.dtype.computed_as) < p)
    _require(0 <= p <= 1, f"bernoulli_ expects p to be in [0, 1], but got p={p}")
    return call.promoted(_coins(call, p))


@rule("native_dropout")
def dropout(call: OpCall, x: Term, p: float, train: bool | None) -> list[Term]:
    if train is False:
        return [x, call.sketch.term(True, DType.BOOL).expanded(x.shape)]
    kept = _coins(call, 1 - p)
    return [x.wide() * where(kept, call.promoted(1 / (1 - p) if p < 1 else 0), 0), kept]


def _integers(call: OpCall, low: Size, high: Size) -> Term:
    _require(low < high, f"random_ expects 'from' to be less than 'to', but got from={low} >= to={high}")

    def below(count: Size) -> Term:
        is_few = isinstance(count, int) and count <= _FEW_INTEGERS
        return _drawn(call, "uniform", DType.F32 if is_few else DType.F64).pair("mul", count).to(DType.I64)

    if not isinstance(high - low, int) or high - low <= 1 << 32:
        return call.promoted(below(high - low) + low)
    bits = below(1 << 32).to(DType.U64) * (1 << 32) + below(1 << 32)
    return call.promoted(
        (bits if high - low == 1 << 64 else bits.pair("mod", high - low)).to(DType.I64) + low
    )


@rule("randint")
def randint(call: OpCall, *arguments: Any, **_: Any) -> Term:
    return _integers(call, *(0, *arguments[:-1])[-2:])


@rule("randint_like")
def randint_like(call: OpCall, x: Term, *bounds: Any, **_: Any) -> Term:
    if isinstance(bounds[-1], Term):
        raise UnsupportedError("its bound is a tensor; multiply torch.rand by that, and round down")
    return _integers(call, *(0, *bounds)[-2:])


@rule("random")
def random(call: OpCall, x: Term, *bounds: Any, **_: Any) -> Term:
    """Without an upper bound, it goes as far as the dtype holds every integer."""
    dtype = call.result.dtype
    low, high = (0, *bounds)[-2:] if bounds else (0, None)
    if high is None and dtype.is_floating_point:
        high = int(2 / torch.finfo(dtype).eps) + 1
    elif high is None:
        high = 2 if dtype is torch.bool else torch.iinfo(dtype).max + 1
    return _integers(call, low, high)


def _largest(call: OpCall, x: Term, count: Size) -> Term:
    """The positions of so many along the last axis, in order."""
    operands = [x, call.sketch.sizes([count])]
    return call.sketch.emit_many("top_k", operands, [x.dtype, DType.I64], axis=-1)[1]


@rule("randperm")
def randperm(call: OpCall, count: Size, **_: Any) -> Term:
    return call.promoted(_largest(call, _drawn(call, "uniform", DType.F64), count))


@rule("multinomial")
def multinomial(call: OpCall, x: Term, count: Size, replacement: bool = False, **_: Any) -> Term:
    """The classes run a race, each at the rate of its weight. That needs no running sum."""
    weights, (*rows, classes) = x.wide().detached(), x.shape
    if count == 1:
        speeds = weights / _exponential(call, weights.dtype, x.shape)
        return call.sketch.emit("arg_max", [speeds], DType.I64, axis=-1, keepdims=True)
    if replacement:
        speeds = weights.unsqueezed(-2) / _exponential(call, weights.dtype, [*rows, count, classes])
        return call.sketch.emit("arg_max", [speeds], DType.I64, axis=-1, keepdims=False)
    return _largest(call, weights / _exponential(call, weights.dtype, x.shape), count)
