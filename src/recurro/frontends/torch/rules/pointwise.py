"""Rules for the ops that work on each element alone."""

import functools
import math
from typing import Any

import torch

from recurro.frontends.torch.rules.kinks import At, kinked, slopes
from recurro.frontends.torch.rules.table import OpCall, rule
from recurro.frontends.torch.sketch import Operand, Term, dtype_of, where
from recurro.ir.dtype import DType

aten = torch.ops.aten
_UNARY = """acos acosh asin asinh atan atanh cos cosh erf erfc exp expm1 log log1p neg reciprocal sigmoid
    sin sinh sqrt tan tanh"""
_COMPARISONS = {"eq": "equal", "lt": "less", "le": "less_or_equal", "gt": "greater", "ge": "greater_or_equal"}
#: The coefficients of Stirling's series, which has float64's precision from `_STIRLING_FROM` on.
_STIRLING, _STIRLING_FROM = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360), 10


def _unary(name: str) -> None:
    rule(name, f"prims.{name}")(lambda call, x: call.promoted(x).apply(name))


def _rounding(name: str) -> None:
    rule(f"{name}.default")(lambda call, x: x.wide().apply(name) if x.dtype.is_float else x)


def _comparison(name: str, op: str) -> None:
    rule(name, f"prims.{name}")(lambda call, a, b: _compared(call, op, a, b))


def _logic(name: str) -> None:
    def logical(call: OpCall, a: Operand, b: Operand) -> Term:
        return call.promoted(a).pair(f"logical_{name}", b)

    def bitwise(call: OpCall, a: Operand, b: Operand) -> Term:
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


def _compared(call: OpCall, op: str, a: Operand, b: Operand) -> Term:
    common = torch.result_type(*(x.like if isinstance(x, Term) else x for x in (a, b)))
    dtype = DType.I32 if common is torch.bool else dtype_of(common).computed_as
    return call.sketch.term(a, dtype).pair(op, b, DType.BOOL)


def scaled(x: Term, factor: Any) -> Term:
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


def root(x: Term, degree: float) -> Term:
    """Its gradient at 0 is 0, as that of torch's norms is."""
    zero = x.equals(0)
    return where(zero, 0, where(zero, 1, x).pair("pow", 1 / degree))


def _truncated(x: Term) -> Term:
    return where(x < 0, x.apply("ceil"), x.apply("floor")) if x.dtype.is_float else x


def _negative_part(x: Term) -> Term:
    """For the arm of a `where` that must not overflow, since 0 times its gradient would be NaN."""
    return where(x > 0, 0, x)


@rule("ne", "prims.ne")
def unequal(call: OpCall, a: Operand, b: Operand) -> Term:
    return ~_compared(call, "equal", a, b)


@rule("logical_not", "bitwise_not", "prims.bitwise_not")
def inverted(call: OpCall, x: Term) -> Term:
    return ~call.promoted(x) if call.dtype is DType.BOOL else x.apply("bitwise_not")


@rule("add", "prims.add")
def add(call: OpCall, a: Operand, b: Operand, alpha: Any = 1) -> Term:
    op = "logical_or" if call.dtype is DType.BOOL else "add"
    return call.promoted(a).pair(op, scaled(call.promoted(b), alpha))


@rule("sub", "prims.sub")
def sub(call: OpCall, a: Operand, b: Operand, alpha: Any = 1) -> Term:
    return call.promoted(a) - scaled(call.promoted(b), alpha)


@rule("rsub")
def rsub(call: OpCall, a: Operand, b: Operand, alpha: Any = 1) -> Term:
    return sub(call, b, a, alpha)


@rule("mul", "prims.mul")
def mul(call: OpCall, a: Operand, b: Operand) -> Term:
    return call.promoted(a).pair("logical_and" if call.dtype is DType.BOOL else "mul", b)


@rule("div", "prims.div")
def div(call: OpCall, a: Operand, b: Operand, rounding_mode: str | None = None) -> Term:
    if rounding_mode == "floor":
        return floor_divide(call, a, b)
    return _truncated(call.promoted(a) / b) if rounding_mode else call.promoted(a) / b


@rule("floor_divide")
def floor_divide(call: OpCall, a: Operand, b: Operand) -> Term:
    whole = (call.promoted(a) - remainder(call, a, b)).pair("div", b)
    if not call.dtype.is_float:
        return whole
    return where(call.promoted(b).equals(0), (call.promoted(a) / b).detached(), whole.apply("round"))


@rule("fmod", "prims.fmod")
def fmod(call: OpCall, a: Operand, b: Operand) -> Term:
    return call.promoted(a).apply("mod", call.promoted(b), fmod=True)


@rule("remainder", "prims.remainder")
def remainder(call: OpCall, a: Operand, b: Operand) -> Term:
    if not call.dtype.is_float:
        return call.promoted(a).pair("mod", b)
    rest = fmod(call, a, b)
    return where(rest * call.promoted(b).apply("sign") < 0, rest + b, rest)


@rule("addcmul")
def addcmul(call: OpCall, x: Term, a: Term, b: Term, value: Any = 1) -> Term:
    return call.promoted(x) + scaled(call.promoted(a) * b, value)


@rule("addcdiv")
def addcdiv(call: OpCall, x: Term, a: Term, b: Term, value: Any = 1) -> Term:
    return call.promoted(x) + scaled(call.promoted(a) / b, value)


@rule("lerp")
def lerp(call: OpCall, start: Term, end: Term, weight: Operand) -> Term:
    """It starts from the nearer end, as torch does, so that a weight of 1 gives `end` exactly."""
    start, end = call.promoted(start), call.promoted(end)
    gap, share = end - start, call.promoted(weight)
    return where(share.apply("abs") < 0.5, start + gap * share, end + gap * (share - 1))


@rule("pow", "prims.pow")
def power(call: OpCall, x: Operand, exponent: Operand) -> Term:
    if isinstance(exponent, float) and abs(exponent) == 0.5:  # Roots differ from powers at -0 and -inf.
        return call.promoted(x).apply("sqrt") if exponent > 0 else rsqrt(call, x)
    return call.promoted(x).pair("pow", exponent)


@rule("rsqrt", "prims.rsqrt")
def rsqrt(call: OpCall, x: Term) -> Term:
    return 1 / call.promoted(x).apply("sqrt")


@rule("sign", "sgn", "prims.sign")
def sign(call: OpCall, x: Term) -> Term:
    if x.dtype is DType.BOOL:
        return x
    x = x.wide().detached()
    return where(x.equals(x), x.apply("sign"), 0) if x.dtype.is_float else x.apply("sign")


@rule("where.self", "prims.where")
def select(call: OpCall, condition: Term, a: Operand, b: Operand) -> Term:
    condition, a, b = condition.to(DType.BOOL), call.promoted(a), call.promoted(b)
    if call.dtype is DType.BOOL:  # ONNX Runtime has no Where for them.
        return condition.pair("logical_and", a).pair("logical_or", (~condition).pair("logical_and", b))
    return where(condition, a, b)


@rule("masked_fill")
def masked_fill(call: OpCall, x: Term, mask: Term, value: Operand) -> Term:
    return select(call, mask, value, x)


@rule("atan2")
def atan2(call: OpCall, y: Term, x: Term) -> Term:
    y, x = call.promoted(y), call.promoted(x)
    steep, half = y.apply("abs") > x.apply("abs"), where(_has_sign(y), -math.pi, call.promoted(math.pi))
    longer, shorter = where(steep, y, x), where(steep, x, y)
    is_corner = shorter.apply("abs").equals(math.inf)
    longer, shorter = (where(is_corner, part.detached().apply("sign"), part) for part in (longer, shorter))
    angle = where(longer.equals(0), shorter.detached(), shorter / where(longer.equals(0), 1, longer)).apply(
        "atan"
    )
    return where(steep, half * 0.5 - angle, where(_has_sign(x), angle + half, angle))


def _has_sign(x: Term) -> Term:
    """Whether it is negative, or -0."""
    return (x < 0) | (x.apply("reciprocal") < 0)


@rule("elu")
def elu(call: OpCall, x: Term, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    x = x.wide()
    below = scaled(scaled(_negative_part(x), input_scale).apply("expm1"), alpha)
    asked = slopes(aten.elu, At(0), alpha, scale, input_scale)
    return kinked(
        scaled(where(x > 0, x, below), scale), x.equals(0), [x], [alpha * scale * input_scale], asked
    )


@rule("celu")
def celu(call: OpCall, x: Term, alpha: float = 1) -> Term:
    return elu(call, x, alpha, 1, 1 / alpha)


@rule("softplus")
def softplus(call: OpCall, x: Term, beta: float = 1, threshold: float = 20) -> Term:
    z = scaled(x.wide(), beta)
    return where(z > threshold, x.wide(), scaled(-log_sigmoid(call, -z)[0], 1 / beta))


@rule("log_sigmoid_forward")
def log_sigmoid(call: OpCall, x: Term) -> list[Term]:
    x = x.wide()
    return [_negative_part(x) - where(x > 0, -x, x).apply("exp").apply("log1p")]


@rule("logaddexp")
def logaddexp(call: OpCall, a: Term, b: Term) -> Term:
    a, b = call.promoted(a), call.promoted(b)
    high, low = where(a > b, a, b), where(a > b, b, a)
    # Equal infinities have no difference.
    gap = where(high.apply("abs") < math.inf, low - high, -math.inf)
    return where(a.equals(a), high + gap.apply("exp").apply("log1p"), a)


@rule("hypot", "prims.hypot")
def hypot(call: OpCall, a: Term, b: Term) -> Term:
    """Both are first divided by the larger, so that no square overflows or vanishes."""
    a, b = call.promoted(a), call.promoted(b)
    sizes = [x.detached().apply("abs") for x in (a, b)]
    larger = sizes[0].pair("max", sizes[1])
    unit = where(larger > 0, larger, 1)
    a, b = a / unit, b / unit
    return where(
        sizes[0].equals(math.inf) | sizes[1].equals(math.inf), math.inf, (a * a + b * b).apply("sqrt") * unit
    )


def _times_log(name: str, log: str, pole: int) -> None:
    @rule(name)
    def times_log(call: OpCall, a: Operand, b: Operand) -> Term:
        """A zero factor wins over a logarithm that is not finite."""
        factor, x = call.promoted(a), call.promoted(b)
        is_void = factor.equals(0) & (x.pair("less_or_equal", pole, DType.BOOL) | x.equals(math.inf))
        return factor * where(is_void, pole + 1, x).apply(log)


_times_log("xlogy", "log", 0)
_times_log("special_xlog1py", "log1p", -1)


@rule("sinc")
def sinc(call: OpCall, x: Term) -> Term:
    zero = call.promoted(x).equals(0)
    angle = where(zero, 1, call.promoted(x)) * math.pi
    return where(zero, 1, angle.apply("sin") / angle)


@rule("lgamma", "prims.lgamma")
def log_gamma(call: OpCall, x: Term) -> Term:
    """Its terms cancel, so it is computed in float64. An x below 0 is reflected, and a small one moved up."""
    x = x.to(DType.F64)
    is_reflected, is_pole = x < 0, x.equals(x.apply("floor")) & ~(x > 0)
    z = where(is_reflected, -x + 1, x)
    is_small = z < _STIRLING_FROM
    low, z = where(is_small, z, 1), where(is_small, z + _STIRLING_FROM, z)
    factors = functools.reduce(Term.__mul__, [low + n for n in range(_STIRLING_FROM)])
    series = functools.reduce(lambda total, c: total / (z * z) + c, _STIRLING[::-1], z * 0) / z
    y = (z - 0.5) * z.apply("log") - z + math.log(math.tau) / 2 + series
    y = y - where(is_small, factors, 1).apply("log")
    sine = (where(is_reflected, x - x.apply("floor"), 0.5) * math.pi).apply("sin")
    y = where(is_reflected, (math.pi / sine).apply("log") - y, y)
    return call.promoted(where(is_pole | x.equals(math.inf), math.inf, y))


rule("exp2")(lambda call, x: (call.promoted(x) * math.log(2)).apply("exp"))
rule("log2")(lambda call, x: call.promoted(x).apply("log") / math.log(2))
rule("log10")(lambda call, x: call.promoted(x).apply("log") / math.log(10))
rule("trunc")(lambda call, x: _truncated(x.wide()))
rule("__lshift__", "bitwise_left_shift")(lambda call, x, n: call.promoted(x) * power(call, 2, n))
rule("__rshift__", "bitwise_right_shift")(lambda call, x, n: floor_divide(call, x, power(call, 2, n)))
rule("isnan")(lambda call, x: ~_compared(call, "equal", x, x))
rule("gelu")(lambda call, x, approximate="none": x.wide().apply("gelu", approximate=approximate))
rule("silu")(lambda call, x: x.wide() * x.wide().apply("sigmoid"))
rule("mish")(lambda call, x: x.wide() * softplus(call, x).apply("tanh"))
