"""Converts ONNX's tensors, attributes and declared types."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from recurro.errors import ModelError
from recurro.ir.dtype import Array, DType
from recurro.ir.source import TensorInfo

#: A sparse tensor is made dense, and may then have this many elements.
MAX_DENSE = 1 << 28
#: The types whose `raw_data` is their elements as NumPy holds them.
_WHOLE_BYTES = frozenset(helper.np_dtype_to_tensor_dtype(dtype.numpy) for dtype in DType)


def text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def numpy_dtype(code: int) -> np.dtype[Any]:
    try:
        return helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise ModelError(f"{code} is not the number of a dtype") from None


def to_array(tensor: onnx.TensorProto) -> Array:
    what = f"the tensor {tensor.name!r}"
    if uses_external_data(tensor):
        raise ModelError(
            f"{what} is in an external file, which is read only when a model is given by its path"
        )
    if min(tensor.dims, default=0) < 0:
        raise ModelError(f"{what} has the shape {list(tensor.dims)}")
    numpy_dtype(tensor.data_type)
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        cause = str(error).partition(" Failed to ")[0].partition("\n")[0]
        raise ModelError(f"{what} of shape {list(tensor.dims)} is damaged: {cause}") from None


def viewed_as(tensor: onnx.TensorProto, raw_data: memoryview) -> Array | None:
    """What `to_array` would give if the tensor had this `raw_data`, or None unless that is a view of it."""
    is_plain = not (uses_external_data(tensor) or tensor.HasField("segment"))
    if is_plain and tensor.data_type in _WHOLE_BYTES and min(tensor.dims, default=0) >= 0:
        with suppress(ValueError):
            return np.frombuffer(raw_data, numpy_dtype(tensor.data_type)).reshape(tensor.dims)
    return None


def to_dense(sparse: onnx.SparseTensorProto) -> Array:
    what, shape = f"the sparse tensor {sparse.values.name!r}", tuple(sparse.dims)
    if math.prod(shape) > MAX_DENSE:
        raise ModelError(f"{what} of shape {list(shape)} is over the limit of {MAX_DENSE:,} elements")
    values, indices = to_array(sparse.values), to_array(sparse.indices)
    try:
        dense = np.zeros(shape, values.dtype)
        places = np.unravel_index(indices, shape) if indices.ndim == 1 else tuple(indices.T)
        dense.reshape(-1)[np.ravel_multi_index(places, shape)] = values
    except (ValueError, TypeError) as error:
        raise ModelError(f"{what} is damaged: {error}") from None
    return dense


def attribute_value(attribute: AttributeProto) -> Any:
    match attribute.type:
        case AttributeProto.STRING:
            return text(attribute.s)
        case AttributeProto.STRINGS:
            return [text(string) for string in attribute.strings]
        case AttributeProto.TENSOR:
            return to_array(attribute.t)
        case AttributeProto.SPARSE_TENSOR:
            return to_dense(attribute.sparse_tensor)
        case AttributeProto.TYPE_PROTO:
            return helper.printable_type(attribute.tp)
    if attribute.type == AttributeProto.UNDEFINED or attribute.ref_attr_name:
        raise ModelError(f"the attribute {attribute.name!r} has no value")
    return helper.get_attribute_value(attribute)


def tensor_info(declared: onnx.ValueInfoProto) -> TensorInfo:
    """The dtype is `object` where the elements are not declared as numbers."""
    outer = declared.type
    if optional := outer.HasField("optional_type"):
        outer = outer.optional_type.elem_type
    if sequence := outer.HasField("sequence_type"):
        outer = outer.sequence_type.elem_type
    type = outer.tensor_type
    dtype = numpy_dtype(type.elem_type) if type.elem_type else np.dtype(object)
    shape = tuple(map(_declared_dim, type.shape.dim)) if type.HasField("shape") else None
    return TensorInfo(text(declared.name), dtype, shape, sequence, optional)


def _declared_dim(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return text(dim.dim_param) or None
