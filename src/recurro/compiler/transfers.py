"""Moves values between the host, a GPU and the user's buffers."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from recurro.errors import InputError
from recurro.ir.dtype import DType

DTYPE_NAMES = frozenset(dtype.value for dtype in DType)
#: NumPy gives up on the question whether two arrays share an element after this many candidates.
_OVERLAP_WORK = 10_000

T = TypeVar("T")


def is_sequence(value: Any) -> bool:
    """Whether it is a caller's list, or the `Entries` that a model made."""
    return isinstance(value, Sequence)


def is_on_gpu(value: Any) -> bool:
    return not (value is None or isinstance(value, np.ndarray) or is_sequence(value))


def on_host(value: Any, stream: int | None) -> Any:
    return value.to_host(stream) if is_on_gpu(value) else value


def elements_of(value: Any, stream: int | None) -> list[int]:
    return list(map(int, on_host(value, stream).ravel().tolist()))


def copied(value: Any, gpu: int | None, stream: int | None) -> Any:
    """A copy that aliases nothing: on that GPU, if one is given and can hold the value."""
    if value is None:
        return None
    if is_sequence(value):
        return [copied(element, None, stream) for element in value]
    if gpu is None or value.dtype.name not in DTYPE_NAMES:
        return value.to_host(stream) if is_on_gpu(value) else value.copy()
    from recurro.runtime.cuda.memory.arrays import copy_to_gpu

    return copy_to_gpu(value, gpu, stream)


def overlap(a: Any, b: Any) -> bool:
    """Whether two values share memory."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        try:
            return np.may_share_memory(a, b) and np.shares_memory(a, b, _OVERLAP_WORK)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True
    if not (is_on_gpu(a) and is_on_gpu(b)):
        return False
    return bool(max(a.address, b.address) < min(a.address + a.nbytes, b.address + b.nbytes))


class Overlaps(Generic[T]):
    """Some arrays, each with a label, that others are checked against.

    An array's `span` is the bytes that it reaches over. On a GPU only that is known of its strides.
    """

    def __init__(self) -> None:
        self._on_host: list[tuple[Any, T]] = []
        self._on_gpu: list[tuple[int, int, T]] = []

    def add(self, array: Any, span: int, label: T) -> None:
        if isinstance(array, np.ndarray):
            self._on_host.append((array, label))
        elif span:
            self._on_gpu.append((array.address, array.address + span, label))

    def met_by(self, array: Any, span: int) -> list[T]:
        """The labels of those that share memory with `array`."""
        if isinstance(array, np.ndarray):
            return [
                label for x, label in self._on_host if np.may_share_memory(x, array) and overlap(x, array)
            ]
        first, end = array.address, array.address + span
        return [label for start, stop, label in self._on_gpu if start < end and first < stop] if span else []


def check_buffer(name: str, buffer: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
    if (buffer.dtype, buffer.shape) != (dtype, shape):
        raise InputError(
            f"out {name!r}: expected {dtype}{list(shape)}, got {buffer.dtype}{list(buffer.shape)}"
        )


def fill(name: str, buffer: Any, result: Any, stream: int | None) -> None:
    """Copies an output into the user's buffer for it."""
    if result is None or is_sequence(result):
        raise InputError(f"out {name!r}: expected no buffer, since the output is not a tensor")
    check_buffer(name, buffer, result.dtype, result.shape)
    if is_on_gpu(buffer):
        buffer.assign(result, stream)
    else:
        np.copyto(buffer, on_host(result, stream))
