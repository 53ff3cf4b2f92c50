"""The bytes that an int8 layer takes and gives: Q = clamp(round(scale * v + shift), 0, 255)."""

import math
from dataclasses import dataclass

from recurro.errors import ModelError
from recurro.ir.dtype import DType
from recurro.ops.array import cast
from recurro.ops.builder import Tensor
from recurro.ops.composite import composite
from recurro.ops.composites.elementary import round_to_even
from recurro.ops.composites.quantized.quantization import dequantized, saturated


@composite("data_codes", method=None)
def data_codes(x: Tensor, *, scale: float, shift: int) -> Tensor:
    return saturated(round_to_even(cast(x, DType.F32) * scale + shift), DType.U8)


@composite("data_values", method=None)
def data_values(codes: Tensor, *, scale: float, shift: int) -> Tensor:
    return (cast(codes, DType.F32) - shift) * _inverse(scale)


@dataclass(frozen=True)
class DataCodes:
    """The 8-bit coding of a layer's data. A machine that multiplies `signed` bytes takes each code
    less 128.
    """

    scale: float
    shift: int
    signed: bool

    def taken(self, codes: Tensor) -> Tensor:
        """Gives the bytes that the machine multiplies for these codes."""
        return cast(cast(codes, DType.I32) - 128, DType.I8) if self.signed else cast(codes, DType.U8)

    def operand(self, taken: Tensor) -> Tensor:
        """Gives floats whose products will be done on the bytes `taken`. The shift is still in them."""
        return dequantized(taken, taken.builder.constant(_inverse(self.scale), DType.F32), None)

    def coded(self, x: Tensor) -> Tensor:
        return self.operand(self.taken(data_codes(x, scale=self.scale, shift=self.shift)))

    def rounded(self, x: Tensor) -> Tensor:
        codes = data_codes(x, scale=self.scale, shift=self.shift)
        return data_values(codes, scale=self.scale, shift=self.shift)


def _inverse(scale: float) -> float:
    if not 0 < scale < math.inf:
        raise ModelError(f"scale: expected a positive number, got {scale}")
    return 1 / scale
