"""Rules for the ops that work on each element alone."""

import math
from typing import Any

import torch

from recurro.frontends.torch.rules.table import Call, rule
from recurro.frontends.torch.sketch import Operand, Term, dtype_of, where
from recurro.ir.dtype import DType

_UNARY = """abs acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log1p neg reciprocal sigmoid
    sin sinh sqrt tan tanh"""
_COMPARISONS = {"eq": "equal", "lt": "less", "le": "less_or_equal", "gt": "greater", "ge": "greater_or_equal"}


def _unary(name: str) -> None:
    rule(name, f"prims.{name}")(lambda call, x: call.promoted(x).apply(name))


def _rounding(name: str) -> None:
    rule(f"{name}.default")(lambda call, x: x.wide().apply(name) if x.dtype.is_float else x)


def _comparison(name: str, op: str) -> None:
    rule(name, f"prims.{name}")(lambda call, a, b: _compared(call, op, a, b))


def _logic(name: str) -> None:
    def logical(call: Call, a: Operand, b: Operand) -> Term:
        return call.promoted(a).pair(f"logical_{name}", b)

    def bitwise(call: Call, a: Operand, b: Operand) -> Term:
        return (
            logical(call, a, b) if call.dtype is DType.BOOL else call.promoted(a).pair(f"bitwise_{name}", b)
        )

    rule(f"logical_{name}")(logical)
    rule(f"bitwise_{name}", f"prims.bitwise_{name}")(bitwise)


for _name in _UNARY.split():
    _unary(_name)
for _name in ("floor", "ceil", "round"):
    _rounding(_name)
for _name, _op in _COMPARISONS.items():
    _comparison(_name, _op)
for _name in ("and", "or", "xor"):
    _logic(_name)


def _compared(call: Call, op: str, a: Operand, b: Operand) -> Term:
    common = torch.result_type(*(x.like if isinstance(x, Term) else x for x in (a, b)))
    dtype = DType.I32 if common is torch.bool else dtype_of(common).computed_as
    return call.sketch.term(a, dtype).pair(op, b, DType.BOOL)


def scaled(x: Term, factor: Any) -> Term:
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


def clamped(x: Term, low: Operand, high: Operand) -> Term:
    """An element at a bound keeps its gradient."""
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def root(x: Term, degree: float) -> Term:
    """Its gradient at 0 is 0, as that of torch's norms is."""
    zero = x.equals(0)
    return where(zero, 0, where(zero, 1, x).pair("pow", 1 / degree))


def _truncated(x: Term) -> Term:
    return where(x < 0, x.apply("ceil"), x.apply("floor")) if x.dtype.is_float else x


def _skipping_nan(call: Call, wins: str, a: Term, b: Term) -> Term:
    a, b = call.promoted(a), call.promoted(b)
    return where(a.pair(wins, b, DType.BOOL).pair("logical_or", ~b.equals(b)), a, b)


def _negative_part(x: Term) -> Term:
    """For the arm of a `where` that must not overflow, since 0 times its gradient would be NaN."""
    return where(x > 0, 0, x)


@rule("ne", "prims.ne")
def unequal(call: Call, a: Operand, b: Operand) -> Term:
    return ~_compared(call, "equal", a, b)


@rule("logical_not", "bitwise_not", "prims.bitwise_not")
def inverted(call: Call, x: Term) -> Term:
    return ~call.promoted(x) if call.dtype is DType.BOOL else x.apply("bitwise_not")


@rule("add", "prims.add")
def add(call: Call, a: Operand, b: Operand, alpha: Any = 1) -> Term:
    op = "logical_or" if call.dtype is DType.BOOL else "add"
    return call.promoted(a).pair(op, scaled(call.promoted(b), alpha))


@rule("sub", "prims.sub")
def sub(call: Call, a: Operand, b: Operand, alpha: Any = 1) -> Term:
    return call.promoted(a) - scaled(call.promoted(b), alpha)


@rule("rsub")
def rsub(call: Call, a: Operand, b: Operand, alpha: Any = 1) -> Term:
    return sub(call, b, a, alpha)


@rule("mul", "prims.mul")
def mul(call: Call, a: Operand, b: Operand) -> Term:
    return call.promoted(a).pair("logical_and" if call.dtype is DType.BOOL else "mul", b)


@rule("div", "prims.div")
def div(call: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> Term:
    if rounding_mode == "floor":
        return floor_divide(call, a, b)
    return _truncated(call.promoted(a) / b) if rounding_mode else call.promoted(a) / b


@rule("floor_divide")
def floor_divide(call: Call, a: Operand, b: Operand) -> Term:
    whole = (call.promoted(a) - remainder(call, a, b)).pair("div", b)
    return whole.apply("round") if call.dtype.is_float else whole


@rule("fmod", "prims.fmod")
def fmod(call: Call, a: Operand, b: Operand) -> Term:
    return call.promoted(a).apply("mod", call.promoted(b), fmod=True)


@rule("remainder", "prims.remainder")
def remainder(call: Call, a: Operand, b: Operand) -> Term:
    if not call.dtype.is_float:
        return call.promoted(a).pair("mod", b)
    rest = fmod(call, a, b)
    return where(rest * call.promoted(b).apply("sign") < 0, rest + b, rest)


@rule("addcmul")
def addcmul(call: Call, x: Term, a: Term, b: Term, value: Any = 1) -> Term:
    return call.promoted(x) + scaled(call.promoted(a) * b, value)


@rule("addcdiv")
def addcdiv(call: Call, x: Term, a: Term, b: Term, value: Any = 1) -> Term:
    return call.promoted(x) + scaled(call.promoted(a) / b, value)


@rule("lerp")
def lerp(call: Call, start: Term, end: Term, weight: Operand) -> Term:
    return call.promoted(start) + (call.promoted(end) - start).pair("mul", weight)


@rule("pow", "prims.pow")
def power(call: Call, x: Operand, exponent: Operand) -> Term:
    return call.promoted(x).pair("pow", exponent)


@rule("rsqrt", "prims.rsqrt")
def rsqrt(call: Call, x: Term) -> Term:
    return 1 / call.promoted(x).apply("sqrt")


@rule("sign", "sgn", "prims.sign")
def sign(call: Call, x: Term) -> Term:
    return x if x.dtype is DType.BOOL else x.wide().detached().apply("sign")


@rule("where.self", "prims.where")
def select(call: Call, condition: Term, a: Operand, b: Operand) -> Term:
    condition, a, b = condition.to(DType.BOOL), call.promoted(a), call.promoted(b)
    if call.dtype is DType.BOOL:  # ONNX Runtime has no Where for them.
        return condition.pair("logical_and", a).pair("logical_or", (~condition).pair("logical_and", b))
    return where(condition, a, b)


@rule("masked_fill")
def masked_fill(call: Call, x: Term, mask: Term, value: Operand) -> Term:
    return select(call, mask, value, x)


@rule("atan2")
def atan2(call: Call, y: Term, x: Term) -> Term:
    y, x = call.promoted(y), call.promoted(x)
    steep, half = y.apply("abs") > x.apply("abs"), where(y < 0, -math.pi, call.promoted(math.pi))
    longer = where(steep, y, x)
    angle = (where(steep, x, y) / where(longer.equals(0), 1, longer)).apply("atan")
    return where(steep, half * 0.5 - angle, where(x < 0, angle + half, angle))


@rule("hardtanh")
def hardtanh(call: Call, x: Term, min_val: float = -1, max_val: float = 1) -> Term:
    """Unlike `clamp`, it has no gradient at a bound."""
    x = call.promoted(x)
    low, high = x.pair("less_or_equal", min_val, DType.BOOL), x.pair("greater_or_equal", max_val, DType.BOOL)
    return where(low, min_val, where(high, max_val, x))


@rule("threshold")
def threshold(call: Call, x: Term, threshold: float, value: float) -> Term:
    return where(x.wide().pair("less_or_equal", threshold, DType.BOOL), value, x.wide())


@rule("leaky_relu", "_prelu_kernel")
def leaky_relu(call: Call, x: Term, negative_slope: Operand = 0.01) -> Term:
    x = x.wide()
    return where(x > 0, x, x * negative_slope)


@rule("elu")
def elu(call: Call, x: Term, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    x = x.wide()
    below = scaled(scaled(_negative_part(x), input_scale).apply("expm1"), alpha)
    return scaled(where(x > 0, x, below), scale)


@rule("celu")
def celu(call: Call, x: Term, alpha: float = 1) -> Term:
    return elu(call, x, alpha, 1, 1 / alpha)


@rule("softplus")
def softplus(call: Call, x: Term, beta: float = 1, threshold: float = 20) -> Term:
    z = scaled(x.wide(), beta)
    return where(z > threshold, x.wide(), scaled(-log_sigmoid(call, -z)[0], 1 / beta))


@rule("log_sigmoid_forward")
def log_sigmoid(call: Call, x: Term) -> list[Term]:
    x = x.wide()
    return [_negative_part(x) - where(x > 0, -x, x).apply("exp").apply("log1p")]


@rule("logaddexp")
def logaddexp(call: Call, a: Term, b: Term) -> Term:
    a, b = call.promoted(a), call.promoted(b)
    high, low = where(a > b, a, b), where(a > b, b, a)
    # Equal infinities have no difference.
    gap = where(high.apply("abs") < math.inf, low - high, -math.inf)
    return high + gap.apply("exp").apply("log1p")


rule("relu")(lambda call, x: threshold(call, x, 0, 0))
rule("exp2")(lambda call, x: (call.promoted(x) * math.log(2)).apply("exp"))
rule("log2")(lambda call, x: call.promoted(x).apply("log") / math.log(2))
rule("log10")(lambda call, x: call.promoted(x).apply("log") / math.log(10))
rule("erfc")(lambda call, x: call.promoted(1) - call.promoted(x).apply("erf"))
rule("trunc")(lambda call, x: _truncated(x.wide()))
rule("hypot")(lambda call, a, b: (mul(call, a, a) + mul(call, b, b)).apply("sqrt"))
rule("maximum", "max.other", "prims.maximum")(lambda call, a, b: call.promoted(a).pair("max", b))
rule("minimum", "min.other", "prims.minimum")(lambda call, a, b: call.promoted(a).pair("min", b))
rule("fmax")(lambda call, a, b: _skipping_nan(call, "greater_or_equal", a, b))
rule("fmin")(lambda call, a, b: _skipping_nan(call, "less_or_equal", a, b))
rule("__lshift__", "bitwise_left_shift")(lambda call, x, n: call.promoted(x) * power(call, 2, n))
rule("__rshift__", "bitwise_right_shift")(lambda call, x, n: floor_divide(call, x, power(call, 2, n)))
rule("clamp")(lambda call, x, min=None, max=None: clamped(call.promoted(x), min, max))
rule("clamp_min")(lambda call, x, min: clamped(call.promoted(x), min, None))
rule("clamp_max")(lambda call, x, max: clamped(call.promoted(x), None, max))
rule("isnan")(lambda call, x: ~_compared(call, "equal", x, x))
rule("gelu")(lambda call, x, approximate="none": x.wide().apply("gelu", approximate=approximate))
rule("silu")(lambda call, x: x.wide() * x.wide().apply("sigmoid"))
rule("mish")(lambda call, x: x.wide() * softplus(call, x).apply("tanh"))
rule("hardsigmoid")(lambda call, x: hardtanh(call, x.wide() + 3, 0, 6) / 6)
rule("hardswish")(lambda call, x: x.wide() * hardtanh(call, x.wide() + 3, 0, 6) / 6)
