"""Arrays in a GPU's memory, which come and go through DLPack with no copy and no wait."""

import functools
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from recurro.errors import InputError
from recurro.ir.dtype import Array, DType
from recurro.runtime.cuda.commands import Geometry
from recurro.runtime.cuda.driver.device import (
    LEGACY_NUMBER,
    LEGACY_STREAM,
    THREAD_STREAM,
    Device,
    open_device,
)
from recurro.runtime.cuda.driver.handles import Allocation, Function, Mark
from recurro.runtime.cuda.memory.allocations import Lease, memory_of
from recurro.runtime.cuda.memory.dlpack import CUDA, DTYPES, GpuView, read_capsule, write_capsule

_GATHER_THREADS = 256
_IN_CAPTURE = "while a graph is being captured"


class DeviceArray:
    """A row-major array on a GPU. Other libraries take it with their `from_dlpack`."""

    __slots__ = ("__weakref__", "_block", "_dtype", "_owner", "address", "device", "dtype", "shape")

    def __init__(
        self,
        device: Device,
        address: int,
        dtype: DType,
        shape: tuple[int, ...],
        block: Allocation,
        owner: object,
    ) -> None:
        self.device, self.address, self.shape, self.dtype = device, address, shape, dtype.numpy
        self._dtype, self._block, self._owner = dtype, block, owner

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def row(self, number: int) -> "DeviceArray":
        """One entry of the first axis, in this array's memory."""
        return self.part(number * (self.nbytes // self.shape[0]), self._dtype, self.shape[1:])

    def part(self, offset: int, dtype: DType, shape: tuple[int, ...]) -> "DeviceArray":
        """Its memory from byte `offset` on, as another array. The two keep one order of streams."""
        return DeviceArray(self.device, self.address + offset, dtype, shape, self._block, self)

    def assign(self, source: "Array | DeviceArray", stream: int | None) -> None:
        """Copies in a row-major array of the same dtype and shape. One on the host is read at once."""
        device = self.device
        with device.current():
            work = StreamWork(device, stream)
            if isinstance(source, DeviceArray):
                work.use([self, source])
                device.copy(self.address, source.address, self.nbytes, work.stream)
            else:
                work.use([self])
                work.upload(self.address, np.ascontiguousarray(source))
            work.wrote([self])

    def to_host(self, stream: int | None = None) -> Array:
        """Waits for the elements, and returns a copy."""
        device, array, written = self.device, np.empty(self.shape, self.dtype), self._block.written
        stream = stream or (written if isinstance(written, int) else THREAD_STREAM)
        with device.current():
            work = StreamWork(device, stream, f"a GPU array that sets a size cannot be read {_IN_CAPTURE}")
            work.follow(self._block)
            device.download(array, self.address, work.stream)
            device.wait(work.stream)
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
            self._lend(stream)
        return write_capsule(GpuView(self.device.index, self.address, self._dtype, self.shape), self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """It names the legacy stream, since the one that wrote the elements may be gone."""
        self._lend(LEGACY_STREAM)
        data = (self.address if self.nbytes else 0, False)
        layout = {"shape": self.shape, "typestr": self.dtype.str, "strides": None}
        return {"version": 3, "data": data, "stream": LEGACY_STREAM, **layout}

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device='cuda:{self.device.index}')"

    def _lend(self, stream: int | None) -> None:
        if (stream or LEGACY_STREAM) != LEGACY_STREAM or self._block.users != {LEGACY_NUMBER}:
            with self.device.current():
                work = StreamWork(self.device, stream)
                work.use([self])
                if work.number is not None:
                    memory_of(self.device).collect(work.stream, work.number)


class StreamWork:
    """What one call puts on a stream, in order with other streams' work on the same arrays.

    It is used inside `Device.current`, and never after the call, when the stream may be gone. A graph
    cannot wait for work outside it, so a captured stream is not ordered: whoever replays it sees to that.
    """

    def __init__(self, device: Device, stream: int | None, if_captured: str = "") -> None:
        """`if_captured` is the error to raise on a stream that is being captured, if that is one."""
        self._device, self.stream = device, int(stream or LEGACY_STREAM)
        self.number = device.number_of(self.stream)
        self.is_captured = self.number is None
        #: Whether it uses an array whose owner has to outlive the work.
        self.borrows = False
        if self.is_captured and if_captured:
            raise InputError(if_captured)

    def empty(self, dtype: DType, shape: tuple[int, ...]) -> DeviceArray:
        """A new array. Other streams may use it once it has been given to `wrote`."""
        device, size = self._device, math.prod(shape) * dtype.itemsize
        block = memory_of(device).block(lease := Lease(), size, self.stream, self.number)
        return DeviceArray(device, block.address, dtype, shape, block, lease)

    def use(self, arrays: Sequence[DeviceArray]) -> None:
        """Makes the stream wait for the elements, and the memory's next user wait for the stream."""
        device, number, stream, last = self._device, self.number, self.stream, None
        for array in arrays:
            if array.device is not device:
                raise InputError(
                    f"expected arrays on cuda:{device.index}, got one on cuda:{array.device.index}"
                )
            if (block := array._block) is not last and number is not None:
                if block.written != stream:
                    self.follow(block)
                block.users.add(number)
                last = block
                if block.is_borrowed:
                    self.borrows = True

    def follow(self, block: Allocation) -> None:
        if isinstance(written := block.written, int):
            if written != self.stream:
                self._device.follow(self._device.mark(written), self.stream)
        elif written is not None and block.writer != self.number:
            self._device.follow(written, self.stream)

    def upload(self, address: int, array: Array, is_awaited: bool = False) -> None:
        """The array has been read when this returns, unless the caller waits for the stream anyway."""
        self._device.upload(address, array, self.stream)
        if not (is_awaited or self._device.is_pageable(array)):
            self._device.wait(self.stream)

    def wrote(self, arrays: Sequence[DeviceArray], end: Mark | None = None) -> None:
        """Later readers wait for what is queued now, which `end` marks if it is given."""
        if self.number is not None:
            written = self.stream if self.number == LEGACY_NUMBER else end or self._device.mark(self.stream)
            for array in arrays:
                array._block.writer, array._block.written = self.number, written


def ready_array(given: Any, device: Device, stream: int | None) -> DeviceArray | None:
    """`given` as it is, if it is ours, or a plain row-major torch tensor whose current stream is `stream`.

    DLPack would say the same of such a tensor, but takes longer than a small model does.
    """
    if type(given) is DeviceArray:
        return given
    if (found := ready_places([given], device, stream)) is None or (dtype := dtype_of(given.dtype)) is None:
        return None
    block = _IN_LEGACY_ORDER if (stream or LEGACY_STREAM) == LEGACY_STREAM else _foreign(stream)
    return DeviceArray(device, found[0][0], dtype, tuple(given.shape), block, given)


def ready_places(
    arrays: Iterable[Any], device: Device, stream: int | None = None
) -> tuple[list[int], tuple[Any, ...]] | None:
    """The arrays' addresses, and their dtypes and shapes in one tuple, if work on `stream` needs no more.

    That holds for torch's tensors as in `ready_array`, and for ours that lie in the legacy stream's order.
    """
    torch: Any = sys.modules.get("torch")
    tensor, index, has_tensor = getattr(torch, "Tensor", None), device.index, False
    addresses: list[int] = []
    types: list[Any] = []
    for x in arrays:
        if type(x) is DeviceArray:
            if (
                x._block.written != LEGACY_STREAM
                or LEGACY_NUMBER not in x._block.users
                or x.device is not device
            ):
                return None
            addresses.append(x.address)
        elif type(x) is tensor and x.layout is torch.strided and x.is_cuda and x.get_device() == index:
            if x.requires_grad or not x.is_contiguous() or (address := x.data_ptr()) % x.itemsize:
                return None
            addresses.append(address)
            has_tensor = True
        else:
            return None
        types += x.dtype, x.shape
    if has_tensor and (torch._C._cuda_getCurrentRawStream(index) or LEGACY_STREAM) != (
        stream or LEGACY_STREAM
    ):
        return None
    return addresses, tuple(types)


def borrowed(given: Any, index: int, stream: int | None) -> tuple[DeviceArray, tuple[int, ...] | None]:
    """Any library's array on GPU `index`, for one call on `stream`, and its strides, in bytes."""
    device = open_device(index)
    if (array := ready_array(given, device, stream)) is not None:
        return array, None
    view = read_capsule(capsule := _capsule_of(given, device, stream))
    if view.address % view.dtype.itemsize:
        raise InputError("expected a GPU array that is aligned to the size of its elements")
    return DeviceArray(device, view.address, view.dtype, view.shape, _foreign(stream), capsule), view.strides


def device_array(given: Any, index: int, stream: int | None, writable: bool = False) -> DeviceArray:
    """`given`, ready for work on `stream`. One that is not row-major is copied, or if `writable`, refused."""
    array, strides = borrowed(given, index, stream)
    device, shape, itemsize = array.device, array.shape, array.dtype.itemsize
    if strides is None or _is_row_major(shape, strides, itemsize):
        return array
    if writable:
        raise InputError(f"a GPU array to fill must be row-major, got strides of {strides} bytes")
    with device.current():
        work = StreamWork(device, stream, f"a GPU array must be row-major {_IN_CAPTURE}")
        copy, count = work.empty(array._dtype, shape), math.prod(shape)
        arguments = [copy.address, array.address, count, *shape, *strides]
        gather = _gather_kernel(device, len(shape), itemsize)
        device.launch(gather, -(-count // _GATHER_THREADS), arguments, work.stream)
        work.wrote([copy])
    copy._owner, copy._block.is_borrowed = (copy._owner, array), True
    return copy


def wait_for_managed(given: Any, index: int, stream: int | None) -> None:
    """Waits for the work that its library has queued on an array in managed memory."""
    device = open_device(index)
    with device.current():
        work = StreamWork(device, stream, f"an array in managed memory cannot be used {_IN_CAPTURE}")
        _capsule_of(given, device, work.stream)
        device.wait(work.stream)


def empty_on_gpu(dtype: DType, shape: tuple[int, ...], index: int, stream: int | None = None) -> DeviceArray:
    device = open_device(index)
    with device.current():
        refusal = "a call that has to take memory cannot be captured in a graph: give it every buffer"
        work = StreamWork(device, stream, refusal)
        work.wrote([array := work.empty(dtype, shape)])
        return array


def copy_to_gpu(source: Array | DeviceArray, index: int, stream: int | None) -> DeviceArray:
    device = open_device(index)
    with device.current():
        refusal = "a call that has to copy one of its arrays cannot be captured in a graph"
        copy = StreamWork(device, stream, refusal).empty(DType.of(source.dtype), source.shape)
    copy.assign(source, stream)
    return copy


def _foreign(stream: int | None, is_borrowed: bool = True) -> Allocation:
    """Stands for another library's memory, which is ready for work on `stream`."""
    block = Allocation(0, None)
    block.written, block.is_borrowed = int(stream or LEGACY_STREAM), is_borrowed
    return block


#: Stands for torch's tensors on the legacy stream. torch itself reuses their memory in that stream's order.
_IN_LEGACY_ORDER = _foreign(LEGACY_STREAM, is_borrowed=False)


@functools.lru_cache(typed=True)
def dtype_of(dtype: object) -> DType | None:
    """Ours for one of NumPy's or of torch's."""
    return DTYPES.get(str(dtype).removeprefix("torch."))


def _capsule_of(given: Any, device: Device, stream: int | None) -> Any:
    """A library orders `stream` after its own stream on the current device, so that has to be the array's.

    torch keeps a current device of its own, and refuses to share a tensor of any other.
    """
    torch, handle = sys.modules.get("torch"), int(stream or LEGACY_STREAM)
    try:
        if torch is None or not isinstance(given, torch.Tensor):
            with device.current():
                return given.__dlpack__(stream=handle)
        if torch.cuda.current_device() == device.index:
            return given.__dlpack__(stream=handle)
        with torch.cuda.device(device.index):
            return given.__dlpack__(stream=handle)
    except (BufferError, RuntimeError) as error:
        raise InputError(f"a GPU array must be shared through DLPack, which failed: {error}") from None


def _is_row_major(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    dense = (math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, strides, dense, strict=True))


@functools.cache
def _gather_kernel(device: Device, rank: int, itemsize: int) -> Function:
    names = [f"dim{n}" for n in range(2 * rank)]
    parameters = ", ".join(f"i64 {name}" for name in ("count", *names))
    source = f"""#include <gather.cuh>
        extern "C" __global__ void row_major(u{8 * itemsize}* to, const char* from, {parameters}) {{
          gather<{rank}>(to, from, count, {{{", ".join(names)}}});
        }}"""
    return device.load(source, "row_major", Geometry(_GATHER_THREADS))
