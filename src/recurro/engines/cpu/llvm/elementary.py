"""The elementary functions on float32 and float64 vectors, with no call to a library.

Each is within a few units in the last place, keeps NaN, and treats infinities as C does. Unless the processor
flushes them, each takes denormals and gives them, but `exp` and `sigmoid` may give zero in place of a result
below twice the smallest normal number.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from recurro.engines.cpu.llvm.polynomials import (
    digits_of_inverse_pi,
    economised,
    erfc_ratio,
    pade_of_exp,
    polynomial,
)
from recurro.engines.cpu.llvm.writer import LlvmValue, Operand
from recurro.ir.dtype import DType

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254")
_PI = Fraction("3.141592653589793238462643383279502884197169399375105821")
#: erf(x) is x P(x²) / Q(x²) within 2e-8 up to the limit, where it rounds to 1 in float32. Fitted by
#: reweighted least squares on the relative error.
_ERF_LIMIT = 3.92
_ERF_P = (1.128379146, 1.904067922e-1, 5.274874909e-2, 3.765625667e-3, 2.848819654e-4, 2.050072091e-6)
_ERF_Q = (1.0, 5.020763671e-1, 1.141092304e-1, 1.496923566e-2, 1.162535810e-3, 3.809151896e-5)
#: A product of so many bits with half of a float64's is exact.
_DIGIT_BITS = 26


@dataclass(frozen=True)
class _Format:
    """A format is the layout of a binary float, with the integer type that has as many bits."""

    integer: DType
    fraction_bits: int
    bias: int

    @property
    def epsilon(self) -> float:
        return 2.0**-self.fraction_bits

    @property
    def rounder(self) -> float:
        """The number whose addition rounds a small one to an integer, and leaves that in the lowest bits."""
        return 1.5 / self.epsilon

    @property
    def tiny(self) -> float:
        """The smallest normal number."""
        return 2.0 ** (1 - self.bias)

    @property
    def underflow(self) -> float:
        """The x from which exp(-x) rounds to zero."""
        return (self.bias + self.fraction_bits + 1) * math.log(2)


_FORMATS = {DType.F32: _Format(DType.I32, 23, 127), DType.F64: _Format(DType.I64, 52, 1023)}


def exp(x: LlvmValue) -> LlvmValue:
    half_scale, excess = _exp_parts(x)
    return half_scale * x.code.fma(excess, 2, 2)


def expm1(x: LlvmValue) -> LlvmValue:
    half_scale, excess = _exp_parts(x)
    return _odd_at_zero(x, x.code.fma(half_scale, excess, half_scale - 0.5) * 2)


def sigmoid(x: LlvmValue) -> LlvmValue:
    """1 / (1 + exp(-x)), which is exactly 0 or 1 far out.

    Toward 0, a float32 loses less than an ulp for each unit of x.
    """
    code, bias = x.code, _FORMATS[x.dtype].bias
    scale, even, r, odd = _exp_ratio(_clamp(x, -(bias + 1) * math.log(2), bias / 2), -1)
    below, above = code.fma(-r, odd, even), code.fma(r, odd, even)
    return below / code.fma(scale, above, below)


def tanh(x: LlvmValue) -> LlvmValue:
    code = x.code
    scale, even, r, odd = _exp_ratio(_clamp(x, -25, 25), 2)
    # Subtracting in this order keeps the sign of -0.
    less, more, odd = -(1 - scale), scale + 1, r * odd
    return code.fma(less, even, more * odd) / code.fma(more, even, less * odd)


def log(x: LlvmValue) -> LlvmValue:
    code = x.code
    exponent, m = _log_parts(x)
    f = m - 1
    s = f / (m + 1)
    # log(m) is 2 atanh(s), and 2s is f - s f, which leaves the rounding of s only in the small terms.
    small = s * code.fma(s * s, _series(s * s, _atanh_term, 0, 0.031, 4), -f)
    high, low = _ln2(x.dtype)
    return _log_ends(x, code.fma(exponent, high, code.fma(exponent, low, small) + f))


def log1p(x: LlvmValue) -> LlvmValue:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return _odd_at_zero(x, log(rounded) + x.code.select(lost.equals(lost), lost, 0))


def power(x: LlvmValue, y: LlvmValue) -> LlvmValue:
    """exp(y log|x|), with the exponent carried in two parts. Each hundred of |y| may cost another ulp."""
    code, size = x.code, abs(x)
    exponent, m = _log_parts(size)
    s, divisor = (m - 1) / (m + 1), _leading(m + 1)
    s_high = _leading(s)
    s_low = ((m - 1) - s_high * divisor - s_high * (m - (divisor - 1))) / (m + 1)
    high, low = _ln2(x.dtype)
    tail = code.fma(
        s * s * s, _series(s * s, _atanh_term, 0, 0.031, 0.25), code.fma(exponent, low, s_low * 2)
    )
    log_high = _leading(exponent * high + s_high * 2 + tail)
    log_low = exponent * high - log_high + s_high * 2 + tail
    whole, y_high = y * _log_ends(size, log_high + log_low), _leading(y)
    ordinary = abs(whole) < _FORMATS[x.dtype].underflow
    rest = code.select(ordinary, code.fma(y - y_high, log_high, y * log_low), 0)
    result = _scaled_exp(1, code.select(ordinary, y_high * log_high, whole), rest)
    integral = code.intrinsic("floor", y).equals(y)
    odd = integral & code.intrinsic("floor", y * 0.5).differs(y * 0.5)
    result = code.select(odd, code.intrinsic("copysign", result, x), result)
    result = code.select(size.equals(1) & abs(y).equals(math.inf) | x.equals(1) | y.equals(0), 1, result)
    return code.select((x < 0) & (x > -math.inf) & ~integral, math.nan, result)


def sin(x: LlvmValue) -> LlvmValue:
    return _odd_at_zero(x, _sine(x, 0))


def cos(x: LlvmValue) -> LlvmValue:
    return _sine(x, 0.5)


def atan(x: LlvmValue) -> LlvmValue:
    code, size = x.code, abs(x)
    near, far = size < math.sqrt(2) - 1, size > math.sqrt(2) + 1
    above = code.select(near, size, code.select(far, -1, size - 1))
    r = above / code.select(near, 1, code.select(far, size, size + 1))
    angle = code.select(near, 0, code.select(far, code.constant(math.pi / 2, x.dtype), math.pi / 4))
    return code.intrinsic(
        "copysign", angle + code.fma(r * r * r, _series(r * r, _atan_term, 0, 0.173, 1), r), x
    )


def erf(x: LlvmValue) -> LlvmValue:
    code, limit = x.code, _ERF_LIMIT if x.dtype is DType.F32 else 6
    size = code.minimum(limit, abs(x))
    z = size * size
    if x.dtype is DType.F32:
        result = size * polynomial(z, _ERF_P) / polynomial(z, _ERF_Q)
    else:
        # Every term of this series is positive, so nothing cancels, but its length costs about ten ulps.
        terms = [2 ** (n + 1) / math.prod(range(1, 2 * n + 2, 2)) / math.sqrt(math.pi) for n in range(100)]
        result = size * polynomial(z, terms) * exp(-z)
    return code.intrinsic("copysign", code.select(size.equals(limit), 1, code.minimum(1, result)), x)


def erfc(x: LlvmValue) -> LlvmValue:
    """1 - erf(x), with its relative accuracy kept along the tail, where that subtraction gives zero."""
    code, form = x.code, _FORMATS[x.dtype]
    limit = math.sqrt(form.underflow)
    size = code.minimum(limit, abs(x))
    centre, rate, terms = erfc_ratio(limit, form.epsilon)
    ratio = polynomial(code.fma(size / (size + centre), rate, -1), terms) / code.fma(size, 2, 1)
    high = _leading(size)
    tail = _scaled_exp(ratio, -high * high, (high - size) * (high + size))
    return code.select(x < 0, 2 - tail, tail)


def fmod(x: LlvmValue, y: LlvmValue) -> LlvmValue:
    """The exact remainder, by long division.

    Each pass takes away the largest power-of-two multiple of y that fits.
    """
    code, form = x.code, _FORMATS[x.dtype]
    fraction, divisor = (1 << form.fraction_bits) - 1, abs(y)
    digits = _bits(_normalised(divisor)[0]) & fraction
    defined = (abs(x) < math.inf) & (divisor > 0)
    with code.repeat([code.select(defined, abs(x), math.nan)]) as division:
        (rest,) = division.values
        scaled, is_tiny = _normalised(rest)
        multiple = code.reinterpret(_bits(scaled) & ~fraction | digits, x.dtype)
        multiple = code.select(multiple > scaled, multiple * 0.5, multiple)
        multiple = code.select(is_tiny, multiple * form.epsilon, multiple)
        rest = code.select(rest >= divisor, rest - multiple, rest)
        division.values, division.again = [rest], code.any(rest >= divisor)
    return code.intrinsic("copysign", division.values[0], x)


def _odd_at_zero(x: LlvmValue, result: LlvmValue) -> LlvmValue:
    """The `result` of a function that is x near zero, made to keep the sign of -0 and every denormal."""
    return x.code.select(abs(x) < _FORMATS[x.dtype].tiny, x, result)


def _exp_parts(x: LlvmValue, low: LlvmValue | None = None) -> tuple[LlvmValue, LlvmValue]:
    """h and q, where exp(x + low) is 2 h (1 + q). Halving keeps h finite for as long as the result is."""
    code, form = x.code, _FORMATS[x.dtype]
    ends = -(form.bias - 1) * math.log(2), (form.bias + 1.25) * math.log(2)
    x = _clamp(x, *ends)
    n, half_scale = _nearest_power(x if low is None else _clamp(x + low, *ends), 1 / math.log(2), -1)
    high_ln2, low_ln2 = _ln2(x.dtype)
    r = code.fma(n, -high_ln2, x)
    r = code.fma(n, -low_ln2, r) if low is None else r + code.fma(n, -low_ln2, low)
    return half_scale, code.fma(r * r, _series(r, _exp_term, -0.35, 0.35, 1), r)


def _scaled_exp(factor: Operand, x: LlvmValue, low: LlvmValue) -> LlvmValue:
    """factor * exp(x + low). A result near the denormals is made larger first, and scaled down last."""
    code, shift = x.code, 64
    small = x < math.log(_FORMATS[x.dtype].tiny) + 8
    half_scale, excess = _exp_parts(code.select(small, x + shift, x), low)
    result = half_scale * code.fma(excess, 2, 2) * factor
    return result * code.select(small, code.constant(math.exp(-shift), x.dtype), 1)


def _exp_ratio(x: LlvmValue, factor: int) -> tuple[LlvmValue, LlvmValue, LlvmValue, Operand]:
    """s, E, r and O, where exp(factor x) is s (E + r O) / (E - r O). A gate then needs only one division."""
    code, rate = x.code, factor / math.log(2)
    n, scale = _nearest_power(x, rate, 0)
    if x.dtype is DType.F32:
        # One step is enough, and shortens the chain: its error matters only where the gate is all but shut.
        r, unit, degree = code.fma(x, rate, -n), math.log(2), 3
    else:
        high, low = _ln2(x.dtype)
        r, unit, degree = code.fma(n, -low, code.fma(n, -high, x * factor)), 1.0, 6
    terms = [term * unit**k for k, term in enumerate(pade_of_exp(degree))]
    return scale, polynomial(r * r, terms[0::2]), r, polynomial(r * r, terms[1::2])


def _nearest_power(x: LlvmValue, rate: float, shift: int) -> tuple[LlvmValue, LlvmValue]:
    """The integer n nearest to x * rate, and 2 ** (n + shift), which is 0 or infinite just past its range."""
    code, form = x.code, _FORMATS[x.dtype]
    rounder = form.rounder + form.bias + shift
    rounded = code.fma(x, rate, rounder)
    return rounded - rounder, code.reinterpret(_bits(rounded) << form.fraction_bits, x.dtype)


def _log_parts(x: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
    """e and m, where x is m * 2**e and m is within a factor of √2 of 1."""
    code, form = x.code, _FORMATS[x.dtype]
    root_half = (form.bias - 1 << form.fraction_bits) + int((math.sqrt(2) - 1) / form.epsilon)
    x, is_tiny = _normalised(x)
    exponent = (_bits(x) - root_half) >> form.fraction_bits
    m = code.reinterpret(_bits(x) - (exponent << form.fraction_bits), x.dtype)
    whole = code.cast(code.cast(exponent, DType.I32), x.dtype)
    return code.select(is_tiny, whole - form.fraction_bits, whole), m


def _normalised(x: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
    """A positive `x` as a normal number, and whether it was divided by epsilon for that."""
    form = _FORMATS[x.dtype]
    is_tiny = x < form.tiny
    return x * x.code.select(is_tiny, x.code.constant(1 / form.epsilon, x.dtype), 1), is_tiny


def _log_ends(x: LlvmValue, result: LlvmValue) -> LlvmValue:
    code = x.code
    result = code.select(x.equals(0), -math.inf, code.select(x < math.inf, result, x))
    return code.select(x < 0, math.nan, result)


def _sine(x: LlvmValue, half_turns: float) -> LlvmValue:
    """sin(x + half_turns π). The argument is reduced in float64."""
    code, wide, rounder = x.code, x.code.cast(x, DType.F64), _FORMATS[DType.F64].rounder
    rounded = code.fma(wide, 1 / math.pi, half_turns) + rounder
    turns = rounded - rounder - half_turns
    for piece in _pieces(_PI, 22, 3 if x.dtype is DType.F32 else 4):
        wide = code.fma(turns, -piece, wide)
    huge = abs(x) > 2.0**30
    with code.when(code.any(huge), [_negated_if_odd(wide, rounded)]) as reduced:
        reduced[0] = code.select(huge, _far_angle(x, half_turns), reduced[0])
    r = code.cast(reduced[0], x.dtype)
    return _clamp(code.fma(r * r * r, _series(r * r, _sin_term, 0, 2.47, 1 / 16), r), -1, 1)


def _far_angle(x: LlvmValue, half_turns: float) -> LlvmValue:
    """The angle within π/2 of 0 that has the sine of x + half_turns π, by Payne and Hanek's method.

    Each digit of 1/π is multiplied by `x` exactly, and whole half turns are dropped as they arise.
    """
    code, form = x.code, _FORMATS[x.dtype]
    digits = digits_of_inverse_pi(_DIGIT_BITS, -(-(form.bias + 2 * form.fraction_bits + 20) // _DIGIT_BITS))
    start = [code.cast(x, DType.F64), *(code.constant(n, DType.F64, x.lanes) for n in (half_turns, 0, 0))]
    with code.loop(0, len(digits), carried=start) as each:
        scaled, high, low, whole = each.values
        scaled, digit = scaled * 2.0**-_DIGIT_BITS, code.lane(code.sequence(digits, DType.F64), each.index)
        for half in (_leading(scaled), scaled - _leading(scaled)):
            term = half * digit
            term = code.fma(code.intrinsic("roundeven", term * 0.5), -2, term)
            high, lost = _exact_sum(high, term)
            nearest = code.intrinsic("roundeven", high)
            (high, low), whole = _exact_sum(high - nearest, low + lost), whole + nearest
        each.values = [scaled, high, low, whole]
    _, high, low, whole = each.values
    return _negated_if_odd((high + low) * math.pi, whole + _FORMATS[DType.F64].rounder)


def _exact_sum(a: LlvmValue, b: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
    """The rounded sum, and what the rounding lost."""
    total = a + b
    return total, (a - (total - (total - a))) + (b - (total - a))


def _negated_if_odd(angle: LlvmValue, rounded: LlvmValue) -> LlvmValue:
    """The angle, negated if an integer is odd.

    `rounded` is that integer plus the `rounder` of float64, so its lowest bit is the integer's.
    """
    return angle.code.reinterpret(_bits(angle) ^ _bits(rounded) << 63, DType.F64)


def _exp_term(n: int) -> Fraction:
    return Fraction(1, math.factorial(n + 2))


def _atanh_term(n: int) -> Fraction:
    return Fraction(2, 2 * n + 3)


def _atan_term(n: int) -> Fraction:
    return Fraction(-((-1) ** n), 2 * n + 3)


def _sin_term(n: int) -> Fraction:
    return Fraction(-((-1) ** n), math.factorial(2 * n + 3))


def _series(
    x: LlvmValue, term: Callable[[int], Fraction], low: float, high: float, epsilons: float
) -> LlvmValue:
    return polynomial(x, economised(term, low, high, epsilons * _FORMATS[x.dtype].epsilon))


def _pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """Floats that add up to `number`. All but the last are short, so their small multiples are exact."""
    pieces = []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(number)[1] - bits)
        pieces.append(float(number // unit * unit))
        number %= unit
    return [*pieces, float(number)]


def _ln2(dtype: DType) -> list[float]:
    return _pieces(_LN2, _FORMATS[dtype].fraction_bits // 2 + 4, 2)


def _leading(x: LlvmValue) -> LlvmValue:
    """`x` with only the first half of its digits, so that the product of two such is exact."""
    return x.code.reinterpret(_bits(x) & -1 << _FORMATS[x.dtype].fraction_bits // 2 + 1, x.dtype)


def _bits(x: LlvmValue) -> LlvmValue:
    return x.code.reinterpret(x, _FORMATS[x.dtype].integer)


def _clamp(x: LlvmValue, low: float, high: float) -> LlvmValue:
    return x.code.minimum(high, x.code.maximum(low, x))
