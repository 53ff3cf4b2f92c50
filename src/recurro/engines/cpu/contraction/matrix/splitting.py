"""Takes floats apart into terms of bfloat16, whose sum is exactly the float times `SCALE`.

The matrix unit takes a denormal for zero. Without the scale, the last terms of a tiny number would be lost,
and so would the products of terms that a tiny sum needs. With it, a sum beyond 2**80 overflows. That shows,
as does any infinity or NaN in a factor, in a sum that is not finite. Such a row is done again without terms.
"""

from recurro.engines.cpu.llvm.writer import LlvmValue
from recurro.ir.dtype import DType
from recurro.lower.scalar import Apply, Convert, Scalar
from recurro.lower.views import converted, number

SCALE = 2.0**24
_HIGH_HALF = 0xFFFF0000


def terms_of(x: Scalar, count: int) -> list[Scalar]:
    """The terms of an expression, each rounded to the nearest."""
    rest, terms = Apply("mul", (converted(x, DType.F32), number(SCALE, DType.F32))), list[Scalar]()
    for _ in range(count):
        terms.append(Convert(rest, DType.BF16))
        rest = Apply("sub", (rest, terms[-1]))
    return terms


def paired_terms(even: LlvmValue, odd: LlvmValue, count: int) -> list[LlvmValue]:
    """The terms of two vectors of float32, with those of `even` in the low halves of the words."""
    return [
        low >> 16 | high & _HIGH_HALF for low, high in zip(_bits(even, count), _bits(odd, count), strict=True)
    ]


def _bits(x: LlvmValue, count: int) -> list[LlvmValue]:
    """Each term is the high half of a word. Only the first is rounded, so the rest have a random sign."""
    code, rest, terms = x.code, x * SCALE, list[LlvmValue]()
    for n in range(count):
        bits = code.reinterpret(rest, DType.U32)
        terms.append(bits if n == count - 1 else (bits if n else bits + 0x8000) & _HIGH_HALF)
        rest = rest - code.reinterpret(terms[-1], DType.F32) if n < count - 1 else rest
    return terms
