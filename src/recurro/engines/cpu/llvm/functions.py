"""The table of scalar functions: how each is written for values of any dtype and number of lanes."""

import operator
from collections.abc import Callable, Mapping

from recurro.engines.cpu.llvm import elementary
from recurro.engines.cpu.llvm.writer import LlvmValue
from recurro.ir.dtype import DType


def apply(function: str, *operands: LlvmValue) -> LlvmValue:
    """Writes one of `SCALAR_FUNCTIONS`. The result is a vector if any operand is."""
    code = operands[0].code
    if function == "select":
        return code.select(*operands)
    lanes = max(x.lanes for x in operands)
    return _FUNCTIONS[function](*(code.splat(x, lanes) for x in operands))


def across_lanes(function: str, x: LlvmValue) -> LlvmValue:
    """The lanes of `x` combined by add, mul, min or max."""
    half = x.lanes // 2
    if not half:
        return x
    code = x.code
    halves = code.shuffle(x, x, range(half)), code.shuffle(x, x, range(half, 2 * half))
    result = across_lanes(function, apply(function, *halves))
    return apply(function, result, code.lane(x, x.lanes - 1)) if x.lanes % 2 else result


def _divide(a: LlvmValue, b: LlvmValue) -> LlvmValue:
    if a.type.is_float or b.number not in (None, 0, -1):
        return a / b
    code = a.code
    if a.dtype.is_unsigned:
        return code.select(b.equals(0), 0, a / code.maximum(b, 1))
    # The processor traps on the most negative number over -1, as it does on 0. Both want a * b.
    traps = b.equals(0) | b.equals(-1)
    return code.select(traps, a * b, a / code.select(traps, 1, b))


def _remainder(a: LlvmValue, b: LlvmValue) -> LlvmValue:
    return elementary.fmod(a, b) if a.type.is_float else a.code.select(b.equals(0), 0, a - _divide(a, b) * b)


def _power(x: LlvmValue, y: LlvmValue) -> LlvmValue:
    if y.number in (1, 2, 3, 4):
        return x if y.number == 1 else _power(x, x.code.constant(y.number - 1, y.dtype)) * x
    return elementary.power(x, y)


def _extreme(name: str) -> Callable[[LlvmValue, LlvmValue], LlvmValue]:
    def write(a: LlvmValue, b: LlvmValue) -> LlvmValue:
        code = a.code
        if b.number is not None and b.number == b.number:
            a, b = b, a
        result = code.minimum(a, b) if name == "min" else code.maximum(a, b)
        never_nan = not a.type.is_float or (a.number is not None and a.number == a.number)
        return result if never_nan else code.select(a.differs(a), a, result)

    return write


def _shift(
    direction: Callable[[LlvmValue, LlvmValue], LlvmValue],
) -> Callable[[LlvmValue, LlvmValue], LlvmValue]:
    def write(x: LlvmValue, count: LlvmValue) -> LlvmValue:
        code, bits = x.code, x.type.bits
        if count.number is not None and 0 <= count.number < bits:
            return direction(x, count)
        within = code.reinterpret(count, DType(f"uint{bits}")) < bits
        emptied = direction(direction(x, code.constant(bits - 1, x.dtype)), code.constant(1, x.dtype))
        return code.select(within, direction(x, count & bits - 1), emptied)

    return write


def _intrinsic(name: str) -> Callable[[LlvmValue], LlvmValue]:
    return lambda x: x.code.intrinsic(name, x)


_FUNCTIONS: Mapping[str, Callable[..., LlvmValue]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "rem": _remainder,
    "pow": _power,
    "min": _extreme("min"),
    "max": _extreme("max"),
    "neg": operator.neg,
    "abs": lambda x: x if x.dtype.is_unsigned else abs(x),
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    "round": _intrinsic("roundeven"),
    "sqrt": _intrinsic("sqrt"),
    "exp": elementary.exp,
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "tanh": elementary.tanh,
    "sigmoid": elementary.sigmoid,
    "erf": elementary.erf,
    "erfc": elementary.erfc,
    "sin": elementary.sin,
    "cos": elementary.cos,
    "atan": elementary.atan,
    "eq": LlvmValue.equals,
    "lt": operator.lt,
    "le": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": _shift(operator.lshift),
    "shr": _shift(operator.rshift),
}
