"""One GPU, and all that recurro asks its driver to do there."""

import ctypes
import functools
import weakref
from array import array as typed_array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from recurro.errors import DeviceError, InputError
from recurro.ir.dtype import Array
from recurro.runtime.cuda.commands import Geometry, GpuTarget
from recurro.runtime.cuda.driver.blas import Blas
from recurro.runtime.cuda.driver.calling import RELAXED, DriverContext, call, failure, results_of
from recurro.runtime.cuda.driver.handles import Allocation, Function, Mark, Owned, Recorded
from recurro.runtime.cuda.driver.leftovers import Leftovers
from recurro.runtime.cuda.nvrtc import compile_cubin
from recurro.runtime.os import TIME_FUNCTION

#: The handles that the driver, DLPack and the CUDA array interface all give to the two default streams.
LEGACY_STREAM, THREAD_STREAM = 1, 2
#: What `Device.number_of` gives for the legacy stream. The driver's own numbers are not negative.
LEGACY_NUMBER = -1

_NOT_CAPTURING = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
_CLUSTER_SIZES = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16)


class Device(DriverContext):
    """A GPU's primary context, which torch and CuPy share. Its methods are called inside `current`."""

    def __init__(self, index: int) -> None:
        try:
            call(driver.cuInit, 0)
        except (RuntimeError, DeviceError) as error:
            raise DeviceError(
                f"device 'cuda' needs an NVIDIA GPU and its driver, release 580 or later ({error})"
            ) from None
        if call(driver.cuDriverGetVersion) < 13000:
            raise DeviceError("device 'cuda' needs the NVIDIA driver of release 580 or later")
        if index >= (count := call(driver.cuDeviceGetCount)):
            raise DeviceError(f"there is no device 'cuda:{index}': the driver sees {count}")
        self.index = index
        self._handle = call(driver.cuDeviceGet, index)
        super().__init__(call(driver.cuDevicePrimaryCtxRetain, self._handle))
        self._idle_events = Leftovers[Any]()
        #: The handles of dead graphs, each with the function that destroys it.
        self._retired = Leftovers[tuple[Any, Any]]()
        #: What callers' graphs point to, each with a word that is set when its graph has gone.
        self._tied: dict[tuple[int, int], tuple[ctypes.c_int64, object]] = {}
        # The driver may set such a word after the interpreter has ended.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._tied))
        self._last_number = LEGACY_NUMBER
        with self.current():
            self.target = self._describe()
            self._pool, self._rare_pool = self._create_pool(keeps=2**64 - 1), self._create_pool(keeps=0)
            #: For uploads of weights and for recording graphs; no caller's work waits for it.
            self.own_stream = self.create_stream()

    @functools.cached_property
    def blas(self) -> Blas:
        return Blas()

    def load(self, source: str, name: str, geometry: Geometry, cubin: bytes | None = None) -> Function:
        """`cubin` is the source's machine code, if it has been compiled before."""
        module = call(driver.cuModuleLoadData, cubin or compile_cubin(source, self.target.capability))
        return Function(Owned(self, module, driver.cuModuleUnload), name, geometry)

    def launch(self, function: Function, blocks: int, arguments: Sequence[int], stream: int) -> None:
        """Every argument is a pointer or an int64."""
        # The bindings would convert the arguments one by one, which takes as long as the launch.
        values = typed_array("q", arguments)
        start, count = values.buffer_info()
        pointers = typed_array("q", range(start, start + 8 * count, 8))
        configuration = function.configuration(blocks, stream)
        call(driver.cuLaunchKernelEx, configuration, function.handle, pointers.buffer_info()[0], 0)

    def allocate(self, block: Allocation, stream: int) -> int:
        """Gives a block memory for work that is queued on `stream` from now on, and returns its address."""
        function, pool = driver.cuMemAllocFromPoolAsync, self._rare_pool if block.is_rare else self._pool
        # Ctrl-C could come at the end of a plain call, and the pointer would be lost.
        [(status, pointer)] = map(function, [max(block.size, 1)], [pool], [stream])
        if status != driver.CUresult.CUDA_SUCCESS:
            raise failure(function, status)
        block.pointer = pointer
        return int(pointer)

    def free(self, block: Allocation, stream: int) -> None:
        """Gives its memory, if it has any, back to the pool once `stream` has done what is queued now."""
        pointer, block.pointer = block.pointer, None
        if pointer is not None and (status := driver.cuMemFreeAsync(pointer, stream)[0]):
            raise failure(driver.cuMemFreeAsync, status)

    def trim(self) -> None:
        """Gives idle memory back to the driver."""
        for key, (is_gone, _) in self._tied.copy().items():
            if is_gone:
                self._tied.pop(key, None)
        self._destroy_retired()
        call(driver.cuMemPoolTrimTo, self._pool, 0)

    def reserve(self, size: int) -> Owned:
        """Memory for any stream. Destroying it waits for the GPU."""
        return Owned(self, int(call(driver.cuMemAlloc, max(size, 1))), driver.cuMemFree)

    def pinned(self, size: int) -> Array:
        """Bytes of the host that kernels can reach at the same address."""
        address = int(call(driver.cuMemHostAlloc, max(size, 1), driver.CU_MEMHOSTALLOC_DEVICEMAP))
        memory = (ctypes.c_uint8 * size).from_address(address)
        weakref.finalize(memory, self.destroy, driver.cuMemFreeHost, address).atexit = False
        return np.ctypeslib.as_array(memory)

    def upload(self, address: int, array: Array, stream: int) -> None:
        if array.nbytes:
            call(driver.cuMemcpyHtoDAsync, address, array.ctypes.data, array.nbytes, stream)

    def is_pageable(self, array: Array) -> bool:
        """Whether `upload` reads it at once. Pinned and managed memory are read in the stream's turn."""
        kind = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        return bool(driver.cuPointerGetAttribute(kind, array.ctypes.data)[0] != driver.CUresult.CUDA_SUCCESS)

    def download(self, array: Array, address: int, stream: int) -> None:
        if array.nbytes:
            call(driver.cuMemcpyDtoHAsync, array.ctypes.data, address, array.nbytes, stream)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        if size:
            call(driver.cuMemcpyDtoDAsync, target, source, size, stream)

    def create_stream(self) -> Owned:
        stream = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return Owned(self, int(stream), driver.cuStreamDestroy)

    def wait(self, stream: int) -> None:
        call(driver.cuStreamSynchronize, stream)

    def wait_for_all(self) -> None:
        call(driver.cuCtxSynchronize)

    def drain(self) -> None:
        """As `wait_for_all`, but harmless to a capture. Freeing plain memory waits for every stream."""
        call(driver.cuMemFree, call(driver.cuMemAlloc, 1))

    def number_of(self, stream: int) -> int | None:
        """What names a stream for good, unlike its handle. None while it is being captured."""
        if stream == LEGACY_STREAM:
            return LEGACY_NUMBER
        if self.is_capturing(stream):
            return None
        if (number := int(call(driver.cuStreamGetId, stream))) != self._last_number:
            if (index := int(call(driver.cuStreamGetDevice, stream))) != int(self._handle):
                raise InputError(f"stream: expected one of cuda:{self.index}, got one of cuda:{index}")
            self._last_number = number
        return number

    def mark(self, stream: int) -> Mark:
        """It passes when the work now queued on `stream` is done."""
        if (event := self._idle_events.take()) is None:
            event = call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._idle_events.watch(mark := Mark(event), event)
        call(driver.cuEventRecord, event, stream)
        return mark

    def has_passed(self, mark: Mark) -> bool:
        return bool(driver.cuEventQuery(mark.event)[0] != driver.CUresult.CUDA_ERROR_NOT_READY)

    def follow(self, mark: Mark, stream: int) -> None:
        """Makes later work on `stream` wait for the mark."""
        call(driver.cuStreamWaitEvent, stream, mark.event, 0)

    def time(self, enqueue: Callable[[int], None], stream: int) -> float:
        """Does what `enqueue` puts on a stream, as a graph that waits for no Python. Returns the seconds.

        An event takes about as long as a small kernel, so the gap between two more is taken off.
        """
        events = (call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DEFAULT) for _ in range(3))
        idle, start, end = (Owned(self, event, driver.cuEventDestroy) for event in events)

        def between_events(recorded: int) -> None:
            in_graph = int(driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)
            call(driver.cuEventRecordWithFlags, idle.handle, recorded, in_graph)
            call(driver.cuEventRecordWithFlags, start.handle, recorded, in_graph)
            enqueue(recorded)
            call(driver.cuEventRecordWithFlags, end.handle, recorded, in_graph)

        launch = self.record(between_events)
        launch(stream)
        self.wait(stream)
        gap, lap = (
            call(driver.cuEventElapsedTime, a.handle, b.handle) for a, b in ((idle, start), (start, end))
        )
        return max(float(lap - gap), 0) / 1e3

    def is_capturing(self, stream: int) -> bool:
        return stream != LEGACY_STREAM and bool(call(driver.cuStreamIsCapturing, stream) != _NOT_CAPTURING)

    def tie_to_graph(self, needed: object, stream: int) -> None:
        """Keeps an object until the graph that is captured on `stream` has gone, and `trim` is called."""
        _, capture, graph, *_ = results_of(driver.cuStreamGetCaptureInfo, stream)
        if (key := (int(capture), id(needed))) in self._tied:
            return
        self._tied[key] = (is_gone := ctypes.c_int64()), needed
        # A thread of the driver's calls this with the word's address, so it has to be C. It stores the time.
        note = driver.CUhostFn(TIME_FUNCTION)
        unsynchronised = int(driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        token = call(driver.cuUserObjectCreate, ctypes.addressof(is_gone), note, 1, unsynchronised)
        moved = int(driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        call(driver.cuGraphRetainUserObject, graph, token, 1, moved)

    def frontier(self, stream: int) -> list[Any]:
        """The nodes for which the next work captured on `stream` would wait."""
        return list(results_of(driver.cuStreamGetCaptureInfo, stream)[3])

    def continue_from(self, nodes: Sequence[Any], stream: int) -> None:
        """Makes the next work captured on `stream` wait for those nodes only."""
        distinct = list({int(node): node for node in nodes}.values())
        instead = int(driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES)
        call(driver.cuStreamUpdateCaptureDependencies, stream, distinct, None, len(distinct), instead)

    def record(self, enqueue: Callable[[int], None]) -> Callable[[int], None]:
        """Captures what `enqueue` puts on a stream, and returns a function that launches it on one."""
        self._destroy_retired()
        recorded, draft = Recorded(), Recorded()
        stream = int(call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        try:
            call(driver.cuStreamBeginCapture, stream, RELAXED)
            enqueue(stream)
        finally:
            # Not through `call`, where Ctrl-C could come first: a capture left open fails other calls.
            status, graph = driver.cuStreamEndCapture(stream)
            driver.cuStreamDestroy(stream)
            if not status:
                self._retired.watch(draft, (driver.cuGraphDestroy, graph))
        if status:
            raise failure(driver.cuStreamEndCapture, status)
        flags = int(driver.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY)
        recorded.ready = call(driver.cuGraphInstantiate, graph, flags)
        self._retired.watch(recorded, (driver.cuGraphExecDestroy, recorded.ready))
        return recorded

    def _destroy_retired(self) -> None:
        for destroy, handle in iter(self._retired.take, None):
            destroy(handle)

    def attribute(self, name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(driver.cuDeviceGetAttribute, which, self._handle))

    def _describe(self) -> GpuTarget:
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        if major < 8:
            raise DeviceError(f"recurro needs compute capability 8.0 or later; the GPU has {major}.{minor}")
        capability, shared = 10 * major + minor, self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        clusters = self._count_clusters(capability, shared) if self.attribute("CLUSTER_LAUNCH") else ()
        return GpuTarget(capability, self.attribute("MULTIPROCESSOR_COUNT"), shared, clusters)

    def _count_clusters(self, capability: int, shared: int) -> tuple[tuple[int, int], ...]:
        """The driver says this only of a kernel, so it is asked about an empty one."""
        cubin = compile_cubin('extern "C" __global__ void empty() {}', capability)
        module = Owned(self, call(driver.cuModuleLoadData, cubin), driver.cuModuleUnload)
        counts = []
        for size in _CLUSTER_SIZES:
            function = Function(module, "empty", Geometry(256, shared, size))
            configuration = function.configuration(size, 0)
            status, count = driver.cuOccupancyMaxActiveClusters(function.handle, configuration)
            if status == driver.CUresult.CUDA_SUCCESS and count:
                counts.append((size, count))
        return tuple(counts)

    def _create_pool(self, keeps: int) -> Any:
        """A memory pool. At each wait for the GPU, the driver takes back idle memory beyond `keeps` bytes."""
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.index
        pool = call(driver.cuMemPoolCreate, properties)
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call(driver.cuMemPoolSetAttribute, pool, threshold, driver.cuuint64_t(keeps))
        return pool


_devices: dict[int, Device] = {}


def open_device(index: int) -> Device:
    """The process's one `Device` for that GPU, even if several threads ask at once."""
    return _devices.get(index) or _devices.setdefault(index, Device(index))
