"""Converts values between dtypes, and between the form that memory holds and the form that registers do."""

from recurro.engines.cpu.llvm.writer import LlvmValue
from recurro.ir.dtype import DType

_STORED_AS = {DType.BOOL: DType.U8, DType.F16: DType.U16, DType.BF16: DType.U16}
#: The difference between the exponent biases of float32 and float16, in float32's exponent field.
_REBIAS = (127 - 15) << 23
_SMALLEST_NORMAL_HALF = 2.0**-14
#: Adding this to a small float32 leaves the nearest integer in the last bits.
_ROUNDER = 1.5 * 2**23
#: Machines that multiply bfloat16 also round vectors of so many lanes to it, but flush denormals.
_LEAST_ROUNDED_LANES = 4


def stored_as(dtype: DType) -> DType:
    """The type in which elements of `dtype` are loaded and stored."""
    return _STORED_AS.get(dtype, dtype)


def widen(raw: LlvmValue, dtype: DType) -> LlvmValue:
    """What was loaded from a buffer of `dtype`, in the type that arithmetic on it uses."""
    code = raw.code
    if dtype is DType.BOOL:
        return raw.differs(0)
    if dtype is DType.BF16:
        wide = code.reinterpret(code.cast(raw, DType.U32) << 16, DType.F32)
        wide.narrow = raw
        return wide
    if dtype is not DType.F16:
        return raw
    if code.target.converts_float16:
        return code.cast(code.reinterpret(raw, DType.F16), DType.F32)
    bits = code.cast(raw, DType.I32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + code.select(magnitude >= 0x7C00, _like(bits, 2 * _REBIAS), _REBIAS)
    denormal = code.reinterpret(code.cast(magnitude, DType.F32) * 2.0**-24, DType.I32)
    return code.reinterpret(
        code.select(magnitude < 0x400, denormal, normal) | (bits ^ magnitude) << 16, DType.F32
    )


def narrow(x: LlvmValue, dtype: DType) -> LlvmValue:
    """What to store for `x` in a buffer of `dtype`. Floats round to the nearest, and ties to even."""
    code = x.code
    if dtype is DType.BOOL:
        return code.cast(x, DType.U8)
    if dtype not in _STORED_AS:
        return x
    if dtype is DType.F16 and code.target.converts_float16:
        return code.reinterpret(code.cast(x, DType.F16), DType.U16)
    if dtype is DType.BF16 and x.narrow is not None:
        return x.narrow
    if (
        dtype is DType.BF16
        and code.may_flush
        and dtype in code.target.dots
        and x.lanes >= _LEAST_ROUNDED_LANES
    ):
        return code.reinterpret(code.cast(x, dtype), DType.U16)
    bits = code.reinterpret(x, DType.U32)
    if dtype is DType.BF16:
        return code.cast(code.select(x.differs(x), 0x7FC0, _rounded_shift(bits, 16)), DType.U16)
    normal = code.minimum(_rounded_shift((bits & 0x7FFFFFFF) - _REBIAS, 13), 0x7C00)
    # Beside one half, float32's last place is float16's smallest denormal, so the addition rounds to it.
    denormal = code.reinterpret(abs(x) + 0.5, DType.U32) & 0x7FF
    magnitude = code.select(
        x.differs(x), 0x7E00, code.select(abs(x) < _SMALLEST_NORMAL_HALF, denormal, normal)
    )
    return code.cast(magnitude | (bits >> 16) & 0x8000, DType.U16)


def convert(x: LlvmValue, dtype: DType) -> LlvmValue:
    """`x` rounded to `dtype`, in the type that arithmetic on that uses."""
    if dtype is DType.BOOL:
        return x if x.dtype is DType.BOOL else x.differs(0)
    held = x.code.cast(x, dtype.computed_as)
    if x.dtype is DType.F64 and dtype is DType.F16:
        held = _to_odd(held, x)
    return held if dtype is dtype.computed_as else widen(narrow(held, dtype), dtype)


def quantized(x: LlvmValue, dtype: DType, scale: float, point: float, low: float, high: float) -> LlvmValue:
    """round(x / scale) + point as a byte from `low` to `high`, or 0 for NaN. Multiply-adds must be fused."""
    code = x.code
    within = code.minimum(code.maximum(x, (low - point) * scale), (high - point) * scale)
    near = within * (1 / scale)
    exact = code.fma(code.fma(near, -scale, within), 1 / scale, near)
    byte = code.reinterpret(exact + _ROUNDER, DType.I32) + int(point)
    return code.cast(code.select(x.differs(x), 0, byte) if low else byte, dtype)


def _to_odd(rounded: LlvmValue, exact: LlvmValue) -> LlvmValue:
    """Where rounding lost something, the neighbour whose last bit is set: rounding that again is harmless."""
    code, back = rounded.code, rounded.code.cast(rounded, exact.dtype)
    bits = code.reinterpret(rounded, DType.U32) - code.cast(abs(back) > abs(exact), DType.U32)
    return code.reinterpret(bits | code.cast(back.differs(exact), DType.U32), DType.F32)


def _rounded_shift(bits: LlvmValue, count: int) -> LlvmValue:
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count


def _like(x: LlvmValue, number: int) -> LlvmValue:
    return x.code.constant(number, x.dtype, x.lanes)
