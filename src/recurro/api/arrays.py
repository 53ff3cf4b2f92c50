"""Checks what a user passes to a call, and brings it into the form that executables take."""

import functools
import importlib
import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from recurro.errors import InputError
from recurro.ir.source import TensorInfo, fits

DLPACK_CUDA, _DLPACK_MANAGED = 2, 13


def require_dict(what: str, given: Any, items: str = "name to array") -> None:
    if not isinstance(given, Mapping):
        raise InputError(f"{what}: expected a dict of {items}, got {type(given).__name__}")


def require_flag(what: str, given: Any) -> None:
    if not isinstance(given, bool):
        raise InputError(f"{what}: expected True or False, got {given!r:.80}")


def require_path(given: Any) -> None:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"path: expected a str or a Path, got {type(given).__name__}")


def check_names(what: str, names: Iterable[Any], kind: str, known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"{what}: {name!r} is not among the model's {kind}, which are {list(known)}")


def checked_input(info: TensorInfo, given: Any, stream: int | None, has_gpu: bool) -> Any:
    what = f"input {info.name!r}"
    if given is None and info.optional:
        return None
    if not info.sequence:
        return _conforming(what, info, as_array(what, given, stream, has_gpu))
    if not isinstance(given, list | tuple):
        raise InputError(f"{what}: expected a list of arrays, got {type(given).__name__}")
    return [_conforming(what, info, as_array(what, element, stream, False)) for element in given]


def as_array(what: str, given: Any, stream: int | None, has_gpu: bool, *, writable: bool = False) -> Any:
    """A NumPy array or a `DeviceArray`. An array on the host shares the given one's memory."""
    if isinstance(given, np.ndarray) or (isinstance(given, np.generic | int | float) and not writable):
        return np.asarray(given)
    if not (hasattr(given, "__dlpack__") or hasattr(given, "__cuda_array_interface__")):
        raise InputError(f"{what}: expected a NumPy or DLPack array, got {type(given).__name__}")
    try:
        kind, index = dlpack_device(given)
        if kind == _DLPACK_MANAGED:
            _wait_for_managed(given, index, stream)
        if kind not in (None, DLPACK_CUDA):
            return np.from_dlpack(given)
        if not has_gpu:
            raise InputError("expected an array on the host, got one on a GPU")
        if kind is None:
            raise InputError("a GPU array must be shared through DLPack, but it has no __dlpack_device__")
        return gpu_arrays().device_array(given, index, stream, writable=writable)
    except (InputError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{what}: {error}") from error


def dlpack_device(given: Any) -> tuple[int | None, int]:
    """DLPack's kind of device and its index, or no kind. torch takes microseconds to give those itself."""
    if type(given) is getattr(sys.modules.get("torch"), "Tensor", None) and given.is_cuda:
        return DLPACK_CUDA, given.get_device()
    return given.__dlpack_device__() if hasattr(given, "__dlpack_device__") else (None, 0)


@functools.cache
def gpu_arrays() -> Any:
    """The module that needs the cuda extra. An import statement in each call would cost a microsecond."""
    return importlib.import_module("recurro.runtime.cuda.memory.arrays")


def stream_handle(stream: Any) -> int | None:
    if stream is None:
        return None
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", stream)
    if type(handle) is not int or not 0 <= handle < 1 << 64:
        expected = "a handle, or an object with __cuda_stream__ or .cuda_stream"
        raise InputError(f"stream: expected {expected}, got {stream!r:.80}")
    return handle


def show_shape(shape: Sequence[int | str | None]) -> str:
    return f"[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"


def _wait_for_managed(given: Any, index: int, stream: int | None) -> None:
    """Waits for the work on an array in managed memory, which the host can then read."""
    try:
        from recurro.runtime.cuda.memory.arrays import wait_for_managed
    except ModuleNotFoundError:
        raise InputError("managed memory needs the cuda extra: pip install 'recurro[cuda]'") from None
    wait_for_managed(given, index, stream)


def _conforming(what: str, info: TensorInfo, array: Any) -> Any:
    if array.dtype != info.dtype:
        is_text = array.dtype.kind in "UT" and info.dtype.kind == "O"
        if not (is_text or (not array.dtype.isnative and array.dtype.newbyteorder() == info.dtype)):
            remedy = f": convert it with .astype({info.dtype.name!r})" * (array.dtype.kind == info.dtype.kind)
            raise InputError(f"{what}: expected dtype {info.dtype}, got {array.dtype}{remedy}")
    if info.shape is not None and not fits(array.shape, info.shape):
        raise InputError(f"{what}: expected shape {show_shape(info.shape)}, got {show_shape(array.shape)}")
    if isinstance(array, np.ndarray) and not (array.dtype == info.dtype and array.flags.carray):
        return np.require(array, info.dtype, ["C", "A"])
    return array
