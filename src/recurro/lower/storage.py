"""Finds the narrowest dtype in which an expression's values can be kept without loss."""

from collections.abc import Iterable

from recurro.ir.dtype import DType
from recurro.lower.scalar import Choose, Convert, Load, Number, Scalar, Widened


def storage_of(scalars: Iterable[Scalar], otherwise: DType) -> DType:
    """The dtype that they all come from, if there is one and it is narrower than `otherwise`."""
    found = {_storage(x) for x in scalars if not (isinstance(x, Number) and x.value == 0)}
    dtype = found.pop() if len(found) == 1 else otherwise
    return dtype if dtype.itemsize < otherwise.itemsize and dtype is not DType.BOOL else otherwise


def _storage(scalar: Scalar) -> DType:
    match scalar:
        case Load(buffer):
            return buffer.dtype
        case Widened(_, dtype):
            return dtype
        case Convert(operand, dtype):
            return storage_of([operand], dtype) if dtype is DType.F32 else dtype
        case Choose(_, inside, outside):
            return storage_of([inside, outside], scalar.dtype)
    return scalar.dtype
