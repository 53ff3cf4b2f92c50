"""Reads and writes DLPack capsules of GPU memory."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from recurro.errors import InputError
from recurro.ir.dtype import DType

CUDA = 2
DTYPES = {dtype.value: dtype for dtype in DType}
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}


class _Tensor(ctypes.Structure):
    """DLTensor of dlpack.h, which is the first field of what a capsule named "dltensor" points to."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_tensor_in = ctypes.PYFUNCTYPE(ctypes.POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class GpuView(NamedTuple):
    """Elements in a GPU's memory. `strides` are in bytes, or None for row-major."""

    device: int
    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None


def read_capsule(capsule: Any) -> GpuView:
    """The capsule is left unconsumed, so the memory lives as long as it does."""
    tensor = _tensor_in(capsule, b"dltensor").contents
    kind = _KINDS.get(tensor.kind, f"kind {tensor.kind} of width ")
    name = kind if kind == "bool" else f"{kind}{tensor.bits}"
    if tensor.lanes != 1 or (dtype := DTYPES.get(name)) is None:
        raise InputError(f"GPU arrays of dtype {name} are not supported")
    strides = tuple(s * dtype.itemsize for s in tensor.strides[: tensor.rank]) if tensor.strides else None
    shape = tuple(tensor.shape[: tensor.rank])
    return GpuView(tensor.device_id, tensor.data + tensor.byte_offset, dtype, shape, strides)


class _Disguise:
    """Shows GPU memory to NumPy as if it were the host's. Nothing reads it."""

    def __init__(self, view: GpuView, owner: object) -> None:
        self._owner = owner
        typestr = "<u2" if view.dtype is DType.BF16 else view.dtype.numpy.str
        self.__array_interface__ = {"shape": view.shape, "typestr": typestr, "data": (view.address, False)}


def write_capsule(view: GpuView, owner: object) -> Any:
    """A capsule of a row-major view, which keeps `owner` alive.

    NumPy makes it, since a capsule's destructors can run where Python code cannot: at exit, or while an
    exception is being raised.
    """
    capsule = np.asarray(_Disguise(view, owner)).__dlpack__()
    tensor = _tensor_in(capsule, b"dltensor").contents
    tensor.device_type, tensor.device_id = CUDA, view.device
    if view.dtype is DType.BF16:
        tensor.kind = next(code for code, kind in _KINDS.items() if kind == "bfloat")
    return capsule
