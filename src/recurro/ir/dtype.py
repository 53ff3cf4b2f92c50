"""The element types of tensors."""

import enum
import importlib
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from recurro.errors import UnsupportedError

Array: TypeAlias = NDArray[Any]


class DType(enum.Enum):
    """An element type. Its value is NumPy's name for it."""

    BOOL = "bool"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    F16 = "float16"
    BF16 = "bfloat16"
    F32 = "float32"
    F64 = "float64"

    #: Enum's own is a Python function.
    __hash__ = object.__hash__

    @staticmethod
    @cache
    def of(dtype: np.dtype[Any]) -> "DType":
        """Remembered, since NumPy takes microseconds to name a dtype."""
        try:
            return DType(dtype.name)
        except ValueError:
            raise UnsupportedError(f"tensors of dtype {dtype.name} are not supported") from None

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.BF16:
            importlib.import_module("ml_dtypes")  # It teaches NumPy the name, and is slow to import.
        dtype: np.dtype[Any] = np.dtype(self.value)
        return dtype

    @cached_property
    def itemsize(self) -> int:
        return 2 if self is DType.BF16 else self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.value

    @cached_property
    def is_integer(self) -> bool:
        return "int" in self.value

    @cached_property
    def is_unsigned(self) -> bool:
        return self is DType.BOOL or self.value.startswith("u")

    @cached_property
    def computed_as(self) -> "DType":
        """The type that arithmetic on it uses: 16-bit floats are a storage format."""
        return DType.F32 if self in (DType.F16, DType.BF16) else self

    @cached_property
    def accumulated_as(self) -> "DType":
        """The type of a sum of its products."""
        return DType.I32 if self.is_integer and self.itemsize < 4 else self.computed_as

    def __str__(self) -> str:
        return str(self.value)
