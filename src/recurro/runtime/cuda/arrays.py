"""Arrays in a GPU's memory, which come and go through DLPack with no copy and no wait."""

import functools
import math
import weakref
from collections import deque
from typing import Any

import numpy as np

from recurro.errors import InputError
from recurro.ir.dtype import Array, DType
from recurro.runtime.cuda.device import LEGACY_STREAM, Device, Function, open_device
from recurro.runtime.cuda.dlpack import CUDA, View, read_capsule, write_capsule
from recurro.runtime.cuda.plan import Geometry

_GATHER_THREADS = 256
#: Memory of dead arrays, with the streams that used it. It is not freed while one is being captured.
_unfreed: deque[tuple[Device, int, list[int]]] = deque()


class DeviceArray:
    """A row-major array on a GPU. Other libraries take it with their `from_dlpack`."""

    def __init__(self, device: Device, view: View, stream: int, owner: object = None) -> None:
        self.device, self.address, self.shape = device, view.address, view.shape
        self.dtype = view.dtype.numpy
        self._view, self._owner = view, owner
        #: The first stream writes the elements. The others were given them.
        self._streams = [stream]

    @staticmethod
    def empty(device: Device, dtype: DType, shape: tuple[int, ...], stream: int) -> "DeviceArray":
        address = device.allocate(math.prod(shape) * dtype.itemsize, stream)
        array = DeviceArray(device, View(device.index, address, dtype, shape), stream)
        weakref.finalize(array, _free, device, address, array._streams).atexit = False
        return array

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def row(self, number: int) -> "DeviceArray":
        """One entry of the first axis, in this array's memory."""
        address = self.address + number * (self.nbytes // self.shape[0])
        view = View(self.device.index, address, self._view.dtype, self.shape[1:])
        return DeviceArray(self.device, view, self._streams[0], self)

    def part(self, offset: int, dtype: DType, shape: tuple[int, ...]) -> "DeviceArray":
        """Its memory from byte `offset` on, as another array. The two keep one order of streams."""
        view = View(self.device.index, self.address + offset, dtype, shape)
        part = DeviceArray(self.device, view, self._streams[0], self)
        part._streams = self._streams
        return part

    def use_on(self, stream: int) -> None:
        """Makes `stream` wait for the elements, and the memory's next user wait for `stream`."""
        if stream == self._streams[0]:
            return
        with self.device.current():
            # A graph cannot wait for work outside it. Whoever replays it sees to that.
            if not self.device.is_capturing(stream):
                self.device.order(self._streams[0], stream)
                if stream not in self._streams:
                    self._streams.append(stream)

    def written_on(self, stream: int) -> None:
        """Later readers wait for `stream`, which has been through `use_on`."""
        if stream in self._streams:
            self._streams.sort(key=lambda other: other != stream)

    def assign(self, source: "Array | DeviceArray", stream: int | None) -> None:
        """Copies a row-major array of the same dtype and shape into this one."""
        stream = stream or LEGACY_STREAM
        self.use_on(stream)
        with self.device.current():
            if isinstance(source, DeviceArray):
                source.use_on(stream)
                self.device.copy(self.address, source.address, self.nbytes, stream)
            else:
                self.device.upload(self.address, np.ascontiguousarray(source), stream)
        self.written_on(stream)

    def to_host(self, stream: int | None = None) -> Array:
        """Waits for the elements, and returns a copy."""
        stream = stream or self._streams[0]
        array = np.empty(self.shape, self.dtype)
        with self.device.current():
            if self.device.is_capturing(stream):
                raise InputError(
                    "a GPU array that sets a size cannot be read while a graph is being captured"
                )
            self.use_on(stream)
            self.device.download(array, self.address, stream)
            self.device.wait(stream)
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self.device.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray is shared where it lies, and is not copied")
        if stream != -1:  # DLPack's request for no ordering.
            self.use_on(stream or LEGACY_STREAM)
        return write_capsule(self._view, self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.address if self.nbytes else 0, False)
        layout = {"shape": self.shape, "typestr": self.dtype.str, "strides": None}
        return {"version": 3, "data": data, "stream": self._streams[0], **layout}

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device='cuda:{self.device.index}')"


def device_array(given: Any, stream: int | None, writable: bool = False) -> DeviceArray:
    """`given`, ready for work on `stream`. One that is not row-major is copied, or if `writable`, refused."""
    stream = stream or LEGACY_STREAM
    if isinstance(given, DeviceArray):
        return given
    try:
        capsule = given.__dlpack__(stream=stream)
    except (AttributeError, BufferError, RuntimeError) as error:
        raise InputError(f"a GPU array must be shared through DLPack, which failed: {error}") from None
    view = read_capsule(capsule)
    device = open_device(view.device)
    if view.address % view.dtype.itemsize:
        raise InputError("a GPU array must be aligned to the size of its elements")
    if _is_row_major(view):
        return DeviceArray(device, view, stream, capsule)
    if writable:
        raise InputError(f"a GPU array to fill must be row-major, got strides of {view.strides} bytes")
    assert view.strides is not None
    with device.current():
        if device.is_capturing(stream):
            raise InputError("a GPU array must be row-major while a graph is being captured")
        copy, count = DeviceArray.empty(device, view.dtype, view.shape, stream), math.prod(view.shape)
        arguments = [copy.address, view.address, count, *view.shape, *view.strides]
        gather = _gather_kernel(device, len(view.shape), view.dtype.itemsize)
        device.launch(gather, -(-count // _GATHER_THREADS), arguments, stream)
    copy._owner = capsule
    return copy


def empty_on_gpu(dtype: DType, shape: tuple[int, ...], index: int, stream: int | None = None) -> DeviceArray:
    device, stream = open_device(index), stream or LEGACY_STREAM
    with device.current():
        if device.is_capturing(stream):
            raise InputError(
                "a call that has to take memory cannot be captured in a graph: give it every buffer"
            )
        return DeviceArray.empty(device, dtype, shape, stream)


def copy_to_gpu(source: Array | DeviceArray, index: int, stream: int | None) -> DeviceArray:
    device, stream = open_device(index), stream or LEGACY_STREAM
    with device.current():
        if device.is_capturing(stream):
            raise InputError("a call that has to copy one of its arrays cannot be captured in a graph")
        copy = DeviceArray.empty(device, DType.of(source.dtype), source.shape, stream)
    copy.assign(source, stream)
    return copy


def _is_row_major(view: View) -> bool:
    if view.strides is None or 0 in view.shape:
        return True
    dense = (math.prod(view.shape[axis + 1 :]) * view.dtype.itemsize for axis in range(len(view.shape)))
    return all(size == 1 or a == b for size, a, b in zip(view.shape, view.strides, dense, strict=True))


@functools.cache
def _gather_kernel(device: Device, rank: int, itemsize: int) -> Function:
    names = [f"dim{n}" for n in range(2 * rank)]
    parameters = ", ".join(f"i64 {name}" for name in ("count", *names))
    source = f"""#include <gather.cuh>
        extern "C" __global__ void row_major(u{8 * itemsize}* to, const char* from, {parameters}) {{
          gather<{rank}>(to, from, count, {{{", ".join(names)}}});
        }}"""
    return device.load(source, "row_major", Geometry(_GATHER_THREADS))


def _free(device: Device, address: int, streams: list[int]) -> None:
    """Frees this memory, and any that had to wait, once every stream that used it is done with it."""
    _unfreed.append((device, address, streams))
    for _ in range(len(_unfreed)):
        try:
            device, address, streams = entry = _unfreed.popleft()
        except IndexError:  # Another thread took the rest.
            return
        with device.current():
            if any(map(device.is_capturing, streams)):
                _unfreed.append(entry)
                continue
            for stream in streams[1:]:
                device.order(stream, streams[0])
            device.free(address, streams[0])
