"""Brings the operand of an integer product into the form that a machine's instructions take.

A quantized operand arrives as bytes less their zero point, in 16 bits. Where the bytes are multiplied as they
are, what the zero point would have taken away is added to the sum: (x - z) w = x w - z sum(w).
"""

from dataclasses import dataclass

import numpy as np

from recurro.ir.dims import Symbol
from recurro.ir.dtype import Array, DType
from recurro.lower.offsets import Index
from recurro.lower.scalar import Apply, Convert, Number, Scalar
from recurro.lower.translate.block import Block, axes_of
from recurro.lower.views import View, constant, derived, number

_BYTES = (DType.U8, DType.I8)
#: A product of bytes takes this many at a time.
LEAST_DEPTH = 4
#: Tensor cores lose no bit of a sum of integers that stays below this.
_EXACT_SUM = 1 << 23


@dataclass(frozen=True)
class Bytes:
    """An integer operand, split into its `codes` and a `zero` point: an int32 that is the same all along each
    sum.
    """

    codes: View
    zero: View
    #: The sum of the weights of each result, or None if the zero point is 0.
    totals: Array | None

    @property
    def blank(self) -> Scalar:
        """The code that stands for zero, where the whole tensor has one zero point."""
        return Convert(self.zero.at((0,) * len(self.zero.shape)), self.codes.dtype)

    def compensated(self, value: Scalar, row: Index, column: Index) -> Scalar:
        """Corrects the sum `value` for the zero point, which is read at `row`, by the weights' total at
        `column`.
        """
        if self.totals is None:
            return value
        zero = self.zero.at(row)
        column = tuple(0 if size == 1 else i for size, i in zip(self.totals.shape, column, strict=True))
        if isinstance(zero, Number):
            return Apply("add", (value, constant(self.totals * np.int32(-zero.value)).at(column)))
        return Apply("add", (value, Apply("mul", (zero, constant(-self.totals).at(column)))))


def as_bytes(
    block: Block, x: View, uniform: tuple[int, ...], weights: View, summed: tuple[int, ...]
) -> Bytes | None:
    """Splits the operand `x` of a product into bytes and a zero point, if the machine can multiply those.

    It gives None unless both operands are bytes, and the zero point is the same along the axes `uniform` of
    `x`. `summed` are the axes of `weights` that the product sums over.
    """
    dtype = block.options.integers.bytes
    if dtype is None or weights.dtype is not DType.I8 or x.dtype not in (*_BYTES, DType.I16):
        return None
    index = block.index(x.shape)
    along: frozenset[Symbol] = frozenset(axes_of(index[n] for n in uniform))
    codes, zero = _parts(x.at(index), dtype)
    if codes.dtype is not dtype or not along.isdisjoint(zero.symbols):
        return None
    totals = None
    if zero is not number(0, DType.I32):
        if (known := block.contents(_without_repeats(block, weights, summed))) is None:
            return None
        totals = known.sum(summed, np.int32, keepdims=True)
    return Bytes(
        derived(dtype, x.shape, lambda i: _parts(x.at(i), dtype)[0], [x]),
        derived(DType.I32, x.shape, lambda i: _parts(x.at(i), dtype)[1], [x]),
        totals,
    )


def stored_as_bytes(block: Block, x: View) -> View | None:
    """Stores a 16-bit operand that several products share as its bytes, if it is bytes less a fixed zero
    point.
    """
    dtype = block.options.integers.bytes
    if dtype is None or x.dtype is not DType.I16:
        return None
    codes, zero = _parts(x.at(block.index(x.shape)), dtype)
    if codes.dtype is not dtype or not isinstance(zero, Number) or abs(zero.value) > 255:
        return None
    stored = block.stored(derived(dtype, x.shape, lambda i: _parts(x.at(i), dtype)[0], [x]))
    point = number(zero.value, DType.I16)
    return derived(
        x.dtype, x.shape, lambda i: Apply("sub", (Convert(stored.at(i), x.dtype), point)), [stored]
    )


def is_difference_of_bytes(block: Block, x: View) -> bool:
    """Whether it is bytes, or bytes less a fixed zero point, and so lies within 255 of zero."""
    match x.at(block.index(x.shape)):
        case Apply("sub", (Convert(codes, DType.I16), Number(zero))) if codes.dtype in _BYTES:
            limits = np.iinfo(codes.dtype.numpy)
            return bool(limits.min <= zero <= limits.max)
        case Convert(codes, DType.I16) | codes:
            return codes.dtype in _BYTES


def largest_sum(filters: Array) -> int:
    """The most that a convolution with these filters can make of differences of bytes, in size."""
    return 255 * int(np.abs(filters.astype(np.int64)).reshape(len(filters), -1).sum(1).max())


def is_exact_in_halves(block: Block, x: View, filters: View) -> bool:
    """Whether float16 holds both factors of an integer convolution, and float32 each of its partial sums."""
    if not (block.options.integers.halves and filters.dtype in _BYTES and is_difference_of_bytes(block, x)):
        return False
    return (known := block.contents(filters)) is not None and largest_sum(known) < _EXACT_SUM


def _without_repeats(block: Block, x: View, kept: tuple[int, ...]) -> View:
    """Gives `x` with size 1 along each axis where it does not vary, except for the axes `kept`."""
    index = block.index(x.shape)
    symbols = x.at(index).symbols
    varies = [n in kept or not symbols.isdisjoint(axes_of([i])) for n, i in enumerate(index)]
    return x.moved(tuple(size if own else 1 for size, own in zip(x.shape, varies, strict=True)), lambda i: i)


def _parts(value: Scalar, dtype: DType) -> tuple[Scalar, Scalar]:
    """Splits an element into its code, which has `dtype` if it is a byte, and its zero point."""
    zero: Scalar = number(0, DType.I32)
    match value:
        case Apply("sub", (Convert(codes, DType.I16), point)):
            zero = number(point.value, DType.I32) if isinstance(point, Number) else Convert(point, DType.I32)
        case Convert(codes, DType.I16):
            pass
        case _:
            codes = value
    if codes.dtype is dtype or codes.dtype not in _BYTES:
        return codes, zero
    shift = 128 if dtype is DType.U8 else -128
    flipped = Convert(Apply("xor", (codes, number(-shift, codes.dtype))), dtype)
    if isinstance(zero, Number):
        return flipped, number(zero.value + shift, DType.I32)
    return flipped, Apply("add", (zero, number(shift, DType.I32)))
