"""Applies a graph's default dtypes to a node. They concern floats alone: an integer stays what it is."""

from collections.abc import Sequence

import numpy as np

from recurro.errors import ModelError
from recurro.ir.dtype import DType
from recurro.ops.composite import Method
from recurro.ops.descriptors import Descriptor


def operand_dtypes(
    method: Method, operands: Sequence[tuple[Descriptor, DType]], compute: DType, results: Sequence[DType]
) -> list[DType]:
    """What each operand is cast to. `results` are the dtypes that floats among its results will get."""
    if method.own_dtype:
        return [dtype for _, dtype in operands]
    floats = {*results, *(dtype for _, dtype in operands if dtype.is_float)}
    # An op on 16-bit floats computes in float32 and rounds once, so casts would only hide the narrow type.
    if len(floats) == 1 and (only := floats.pop()).computed_as is compute:
        compute = only
    dtypes = [compute if dtype.is_float else dtype for _, dtype in operands]
    if not method.elementwise:
        return dtypes
    firm = [to for (x, _), to in zip(operands, dtypes, strict=True) if not x.literal and to is not DType.BOOL]
    common = firm[0] if firm else compute if compute in dtypes else None
    return [
        _taken_by(x, common) if x.literal and common and to is not DType.BOOL else to
        for (x, _), to in zip(operands, dtypes, strict=True)
    ]


def _taken_by(literal: Descriptor, dtype: DType) -> DType:
    assert literal.value is not None
    with np.errstate(invalid="ignore"):
        if not dtype.is_float and not np.array_equal(literal.value.astype(dtype.numpy), literal.value):
            raise ModelError(f"the operand {literal.value.tolist()!r:.80} does not fit the others' {dtype}")
    return dtype
