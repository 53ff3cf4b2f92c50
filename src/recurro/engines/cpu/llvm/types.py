"""The types of LLVM's values, and how each is spelled."""

import functools
import struct

import numpy as np

from recurro.ir.dtype import DType

_FLOAT_NAMES = {DType.F16: "half", DType.BF16: "bfloat", DType.F32: "float", DType.F64: "double"}


class Type:
    """A type is a scalar or a vector in registers. `dtype` is None for pointers. Get one from `type_of`."""

    def __init__(self, dtype: DType | None, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.bits = 64 if dtype is None else 1 if dtype is DType.BOOL else 8 * dtype.itemsize
        self.is_float = dtype is not None and dtype.is_float
        self.family = 0 if self.is_float else 2 if dtype is None or dtype.is_unsigned else 1
        self.element = "ptr" if dtype is None else _FLOAT_NAMES[dtype] if self.is_float else f"i{self.bits}"
        self.text = self.element if lanes == 1 else f"<{lanes} x {self.element}>"
        short = "p0" if dtype is None else f"f{self.bits}" if self.is_float else self.element
        self.suffix = short if lanes == 1 else f"v{lanes}{short}"

    def literal(self, number: float) -> str:
        if self.dtype is None:
            return "null"
        if not self.is_float:
            return str(int(number) if self.bits > 1 else int(bool(number)))
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", self.dtype.numpy.type(number)).hex()


@functools.cache
def type_of(dtype: DType | None, lanes: int, /) -> Type:
    return Type(dtype, lanes)


POINTER, INDEX, FLAG, WORD = (type_of(dtype, 1) for dtype in (None, DType.I64, DType.BOOL, DType.I32))
