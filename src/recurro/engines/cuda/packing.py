"""Lays weights out as a kernel wants them: now if they are constant, and otherwise at every call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.maps.emit import generate_map
from recurro.ir.dims import Dim, Symbol
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map, Store
from recurro.lower.precompute import precompute
from recurro.lower.scalar import Buffer, Number, Scalar
from recurro.lower.views import converted


def zero(dtype: DType) -> Scalar:
    return Number(0.0 if dtype.is_float else 0, dtype)


def pack(
    axes: Sequence[Symbol],
    values: Mapping[Dim, Scalar],
    dtype: DType,
    size: Dim,
    context: CudaContext,
    are_weights: bool = True,
) -> tuple[Buffer, list[Job]]:
    """A buffer that has each of `values` at its offset, at all points of `axes`, and the jobs to fill it."""
    buffer = Buffer(dtype, size)
    stores = tuple(Store(buffer, offset, converted(x, dtype.computed_as)) for offset, x in values.items())
    kernel = Map(tuple(axes), stores)
    if (data := precompute(kernel)) is not None:
        return Buffer(dtype, size, "constant", data=data), []
    return buffer, [replace(generate_map(kernel, context), packing=(kernel,) * are_weights)]
