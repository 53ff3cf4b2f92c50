"""Finds a tensor's elements in the buffer that the caller gives for it.

A buffer of the tensor's own shape is read by index. Any other is plain memory, read by the tensor's strides.
"""

import bisect
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from recurro.api.arrays import DLPACK_CUDA, as_array, dlpack_device, gpu_arrays, show_shape
from recurro.errors import InputError
from recurro.frontends.graph.boundary import Terminal
from recurro.ir.dims import evaluate
from recurro.ir.dtype import Array
from recurro.ir.source import fits
from recurro.ir.strides import keeps_apart, span


class BufferForm(NamedTuple):
    """Describes a buffer in everything but its address. `strides` count bytes."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    on_gpu: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.has_strides([math.prod(self.shape[n + 1 :]) for n in range(len(self.shape))])

    def has_strides(self, strides: Sequence[int]) -> bool:
        pairs = zip(self.shape, self.strides, strides, strict=True)
        return not self.size or all(n == 1 or own == by * self.dtype.itemsize for n, own, by in pairs)


@dataclass(frozen=True)
class Placing:
    """A tensor's shape and strides in one call, and how it relates to its buffer."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    span: int
    #: Whether the buffer is plain memory, and whether it has other strides than the code was written for.
    is_flat: bool
    is_staged: bool

    def within(self, memory: Array) -> Array:
        """The tensor, as a view of contiguous memory."""
        strides = [by * memory.itemsize for by in self.strides]
        if not self.span:
            return np.empty(self.shape, memory.dtype)
        return np.ndarray(self.shape, memory.dtype, memory.reshape(-1).view(np.uint8).data, 0, strides)


def opened(
    what: object, given: Any, stream: int | None, has_gpu: bool, *, writable: bool
) -> tuple[Any, BufferForm]:
    """Gives a buffer as an array, without a copy, and its form. On a GPU only the form has its strides."""
    if type(given) is not np.ndarray:
        if has_gpu:
            kind, index = dlpack_device(given)
            if kind == DLPACK_CUDA:
                return _on_gpu(what, given, index, stream)
        given = as_array(str(what), given, stream, False, writable=writable)
    flags = given.flags
    if writable and not flags.writeable:
        raise InputError(f"{what}: expected a writable buffer, got a read-only one")
    if not flags.aligned:
        raise InputError(f"{what}: expected a buffer that is aligned to the size of its elements")
    return given, BufferForm(given.dtype, given.shape, given.strides, False)


def shape_in(terminal: Terminal, form: BufferForm, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """An input's shape. Its buffer settles the dims that neither its descriptor nor `sizes` does."""
    dims = [sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in terminal.dims]
    unknown = {dim for dim in dims if not isinstance(dim, int)}

    def with_open(size: int) -> tuple[int, ...]:
        return tuple(dim if isinstance(dim, int) else size for dim in dims)

    if not unknown:
        return with_open(0)
    if fits(form.shape, terminal.dims):
        return tuple(d if isinstance(d, int) else n for d, n in zip(dims, form.shape, strict=True))
    if len(unknown) > 1:
        expected = f"expected shape {show_shape(dims)}, since plain memory cannot settle two dims"
        raise InputError(f"{terminal.tensor}: {expected}, got {show_shape(form.shape)}")
    fitting = bisect.bisect_right(
        range(form.size + 1), form.size, key=lambda n: _span(terminal, with_open(n))
    )
    return with_open(max(fitting - 1, 0))


def placing(terminal: Terminal, form: BufferForm, shape: tuple[int, ...], *, written: bool) -> Placing:
    tensor, strides, reach = terminal.tensor, _strides(terminal, shape), _span(terminal, shape)
    if written and not keeps_apart(shape, strides):
        raise InputError(f"{tensor}: with dims {shape} and strides {strides}, elements of an output overlap")
    if form.shape == shape:
        is_staged = not form.has_strides(strides)
        if is_staged and (form.on_gpu or not keeps_apart(shape, strides)):
            got = tuple(by // form.dtype.itemsize for by in form.strides)
            raise InputError(f"{tensor}: expected the strides {strides}, got {got}")
        return Placing(shape, strides, reach, False, is_staged)
    pitched = (size * by for size, by in zip(shape, strides, strict=True))
    most = max(reach, *pitched, 0)
    is_memory = len(form.shape) == 1 or terminal.is_ragged or _is_physical(form.shape, shape, strides)
    if not (is_memory and form.is_contiguous and reach <= form.size <= most):
        size = str(reach) if most == reach else f"{reach} to {most}"
        expected = f"a buffer of shape {show_shape(shape)}, or a flat, contiguous one of size {size}"
        raise InputError(f"{tensor}: expected {expected}, got shape {show_shape(form.shape)}")
    return Placing(shape, strides, reach, True, False)


def _is_physical(own: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether contiguous memory has an axis for each of a tensor's, as an NHWC array has for NCHW dims."""
    room = {math.prod(own[n + 1 :]): size for n, size in enumerate(own) if size > 1}
    return all(
        size == 1 or not by or size <= room.get(by, 0) for size, by in zip(shape, strides, strict=True)
    )


def _strides(terminal: Terminal, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(evaluate(by, {}) for by in terminal.strides(shape))


def _span(terminal: Terminal, shape: Sequence[int]) -> int:
    return evaluate(span(shape, terminal.strides(shape)), {})


def _on_gpu(what: object, given: Any, index: int, stream: int | None) -> tuple[Any, BufferForm]:
    try:
        array, strides = gpu_arrays().borrowed(given, index, stream)
    except InputError as error:
        raise InputError(f"{what}: {error}") from error
    return array, _gpu_form(array.dtype, array.shape, strides)


@functools.lru_cache(1024)
def _gpu_form(dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...] | None) -> BufferForm:
    dense = tuple(math.prod(shape[n + 1 :]) * dtype.itemsize for n in range(len(shape)))
    return BufferForm(dtype, shape, strides or dense, True)
