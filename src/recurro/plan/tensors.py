"""Packs and unpacks stored and declared tensors."""

import importlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from recurro.errors import PlanError
from recurro.ir.dtype import Array
from recurro.ir.source import TensorInfo
from recurro.plan.container import Container, SectionWriter
from recurro.plan.tables import Record

_NUMPY_NAMES = frozenset(np.dtype(code).name for code in "?bhiqBHIQefdFDO")


def dtype_named(name: str) -> np.dtype[Any]:
    """Only the dtypes that NumPy lacks cost the import of ml_dtypes."""
    if name in _NUMPY_NAMES:
        return np.dtype(name)
    scalar = getattr(importlib.import_module("ml_dtypes"), name, None)
    if not (isinstance(scalar, type) and issubclass(scalar, np.generic)):
        raise PlanError(f"it names the unknown dtype {name!r:.40}")
    return np.dtype(scalar)


def pack_array(writer: SectionWriter, array: Array) -> Record:
    if array.dtype.kind in "OU":
        strings = [x.decode(errors="surrogateescape") if isinstance(x, bytes) else str(x) for x in array.flat]
        return {"dtype": "object", "shape": array.shape, "strings": strings}
    return {"dtype": array.dtype.name, "shape": array.shape, "section": writer.add(array)}


def unpack_array(record: Record, container: Container) -> Array:
    """A read-only view of the file."""
    dtype, shape = dtype_named(record["dtype"]), record["shape"]
    if min(shape, default=0) < 0 or ("strings" if dtype.hasobject else "section") not in record:
        raise PlanError(f"it is malformed: a stored {dtype}{shape} has no elements to match")
    if dtype.hasobject:
        try:
            return np.array(record["strings"], object).reshape(shape)
        except ValueError:
            raise PlanError(f"it is malformed: {len(record['strings'])} strings have shape {shape}") from None
    array = container.array(record["section"], dtype, shape)
    if dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        raise PlanError("it is malformed: a stored bool is neither 0 nor 1")
    return array


def pack_extents(dims: Iterable[int | str | None]) -> list[Record]:
    return [{"name" if isinstance(dim, str) else "size": dim} for dim in dims]


def unpack_extents(records: Iterable[Record]) -> tuple[Any, ...]:
    dims = tuple(record.get("size", record.get("name")) for record in records)
    if any(isinstance(dim, int) and dim < 0 for dim in dims):
        raise PlanError(f"it is malformed: it declares the dims {list(dims)}")
    return dims


def pack_info(info: TensorInfo) -> Record:
    shape = None if info.shape is None else pack_extents(info.shape)
    return vars(info) | {"dtype": info.dtype.name, "shape": shape}


def unpack_info(record: Record) -> TensorInfo:
    shape = unpack_extents(record["shape"]) if "shape" in record else None
    return TensorInfo(
        record["name"], dtype_named(record["dtype"]), shape, record["sequence"], record["optional"]
    )
