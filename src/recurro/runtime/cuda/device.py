"""One GPU, and every call that recurro makes to its driver."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from recurro.errors import DeviceError, InputError
from recurro.ir.dtype import Array
from recurro.runtime.cuda.blas import Blas
from recurro.runtime.cuda.leftovers import Leftovers
from recurro.runtime.cuda.memory import Block, Memory
from recurro.runtime.cuda.nvrtc import compile_cubin
from recurro.runtime.cuda.plan import Geometry, Target
from recurro.runtime.interrupts import sure_exit

#: The handles that the driver, DLPack and the CUDA array interface all give to the two default streams.
LEGACY_STREAM, THREAD_STREAM = 1, 2
#: What `Device.number_of` gives for the legacy stream. The driver's own numbers are not negative.
LEGACY_NUMBER = -1

_CLUSTER_SIZES = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16)
#: Streams have priority 0 unless they ask for a lower number.
_HIGH_PRIORITY = -1
_Attribute = driver.CUdevice_attribute
_FunctionAttribute = driver.CUfunction_attribute
_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def _call(function: Any, *arguments: Any) -> Any:
    return next(iter(_results(function, *arguments)), None)


def _results(function: Any, *arguments: Any) -> list[Any]:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise _failure(function, status)
    return list(results)


def _failure(function: Any, status: Any) -> DeviceError:
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return DeviceError("the GPU is out of memory")
    return DeviceError(f"the CUDA driver failed in {function.__name__}: {status.name}")


class Owned:
    """A handle of the driver's, which is destroyed with this object."""

    def __init__(self, device: "Device", handle: Any, destroy: Any) -> None:
        self.handle = handle
        weakref.finalize(self, device.destroy, destroy, handle).atexit = False


class Mark:
    """A place in a stream's work. Its event serves another mark once this one has died."""

    __slots__ = ("__weakref__", "event")

    def __init__(self, event: Any) -> None:
        self.event = event


class _Current:
    """Makes a context the thread's for one `with`, and puts the thread back as it was even after Ctrl-C.

    The relaxed mode lets the thread load code and free memory while some stream is being captured.
    """

    __slots__ = ("_context", "_other_context", "_other_mode")

    def __init__(self, context: Any) -> None:
        self._context = context
        self._other_context: Any = None
        self._other_mode: Any = None

    def __enter__(self) -> None:
        if int(other := _call(driver.cuCtxGetCurrent)) != int(self._context):
            self._other_context = other
            _call(driver.cuCtxSetCurrent, self._context)
        [(_, self._other_mode)] = map(driver.cuThreadExchangeStreamCaptureMode, [_RELAXED])

    @property
    def __exit__(self) -> Callable[..., None]:  # noqa: PLE0302
        return sure_exit(self._leave)

    def _leave(self) -> None:
        if self._other_mode is not None:
            driver.cuThreadExchangeStreamCaptureMode(self._other_mode)
        if self._other_context is not None:
            driver.cuCtxSetCurrent(self._other_context)


class Function:
    """A loaded kernel, and the shape of its blocks."""

    def __init__(self, module: Owned, name: str, geometry: Geometry) -> None:
        self._module = module
        self._geometry = geometry
        self.handle = _call(driver.cuModuleGetFunction, module.handle, name.encode())
        self._attributes: list[Any] = []
        if geometry.shared_bytes:
            limit = _FunctionAttribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(driver.cuFuncSetAttribute, self.handle, limit, geometry.shared_bytes)
        if geometry.cluster > 1:
            beyond_eight = _FunctionAttribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            _call(driver.cuFuncSetAttribute, self.handle, beyond_eight, 1)
            size = self._add_attribute("CLUSTER_DIMENSION").clusterDim
            size.x, size.y, size.z = geometry.cluster, 1, 1
        if geometry.cooperative:
            self._add_attribute("COOPERATIVE").cooperative = 1
        if geometry.urgent:
            self._add_attribute("PRIORITY").priority = _HIGH_PRIORITY

    def _add_attribute(self, name: str) -> Any:
        attribute = driver.CUlaunchAttribute()
        attribute.id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        self._attributes.append(attribute)
        return attribute.value

    def configuration(self, blocks: int, stream: int) -> Any:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self._geometry.threads, 1, 1
        config.sharedMemBytes, config.hStream = self._geometry.shared_bytes, stream
        if self._attributes:
            config.attrs, config.numAttrs = self._attributes, len(self._attributes)
        return config


class Device:
    """Works in the primary context, which torch and CuPy share. Its methods are called inside `current`."""

    def __init__(self, index: int) -> None:
        try:
            _call(driver.cuInit, 0)
        except (RuntimeError, DeviceError) as error:
            raise DeviceError(
                f"device 'cuda' needs an NVIDIA GPU and its driver, release 580 or later ({error})"
            ) from None
        if _call(driver.cuDriverGetVersion) < 13000:
            raise DeviceError("device 'cuda' needs the NVIDIA driver of release 580 or later")
        if index >= (count := _call(driver.cuDeviceGetCount)):
            raise DeviceError(f"there is no device 'cuda:{index}': the driver sees {count}")
        self.index = index
        self._handle = _call(driver.cuDeviceGet, index)
        self._context = _call(driver.cuDevicePrimaryCtxRetain, self._handle)
        self.memory, self._idle_events = Memory(self), Leftovers[Any]()
        #: What callers' graphs point to, each with a word that is set when its graph has gone.
        self._tied: dict[tuple[int, int], tuple[ctypes.c_int64, object]] = {}
        # The driver may set such a word after the interpreter has ended.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._tied))
        self._last_number = LEGACY_NUMBER
        with self.current():
            self.target = self._describe()
            self._pool = self._create_pool()
            #: For uploads of weights and for recording graphs; no caller's work waits for it.
            self.own_stream = self.create_stream()

    def current(self) -> _Current:
        return _Current(self._context)

    def destroy(self, function: Any, handle: Any) -> None:
        """A failure is not reported: it means that the context has failed, which its next use will say."""
        with self.current():
            function(handle)

    @functools.cached_property
    def blas(self) -> Blas:
        return Blas()

    def load(self, source: str, name: str, geometry: Geometry, cubin: bytes | None = None) -> Function:
        """`cubin` is the source's machine code, if it has been compiled before."""
        module = _call(driver.cuModuleLoadData, cubin or compile_cubin(source, self.target.capability))
        return Function(Owned(self, module, driver.cuModuleUnload), name, geometry)

    def launch(self, function: Function, blocks: int, arguments: Sequence[int], stream: int) -> None:
        """Every argument is a pointer or an int64."""
        typed = (tuple(arguments), (ctypes.c_longlong,) * len(arguments))
        _call(driver.cuLaunchKernelEx, function.configuration(blocks, stream), function.handle, typed, 0)

    def allocate(self, block: Block, stream: int) -> int:
        """Gives a block memory for work that is queued on `stream` from now on, and returns its address."""
        function = driver.cuMemAllocFromPoolAsync
        # Ctrl-C could come at the end of a plain call, and the pointer would be lost.
        [(status, pointer)] = map(function, [max(block.size, 1)], [self._pool], [stream])
        if status != driver.CUresult.CUDA_SUCCESS:
            raise _failure(function, status)
        block.pointer = pointer
        return int(pointer)

    def free(self, block: Block, stream: int) -> None:
        """Gives its memory, if it has any, back to the pool once `stream` has done what is queued now."""
        pointer, block.pointer = block.pointer, None
        if pointer is not None and (status := driver.cuMemFreeAsync(pointer, stream)[0]):
            raise _failure(driver.cuMemFreeAsync, status)

    def trim(self) -> None:
        """Gives idle memory back to the driver."""
        for key, (is_gone, _) in self._tied.copy().items():
            if is_gone:
                self._tied.pop(key, None)
        self.memory.reclaim(self.drain)
        _call(driver.cuMemPoolTrimTo, self._pool, 0)

    def reserve(self, size: int) -> Owned:
        """Memory for any stream. Destroying it waits for the GPU."""
        return Owned(self, int(_call(driver.cuMemAlloc, max(size, 1))), driver.cuMemFree)

    def pinned(self, size: int) -> Array:
        """Bytes of the host that kernels can reach at the same address."""
        address = int(_call(driver.cuMemHostAlloc, max(size, 1), driver.CU_MEMHOSTALLOC_DEVICEMAP))
        memory = (ctypes.c_uint8 * size).from_address(address)
        weakref.finalize(memory, self.destroy, driver.cuMemFreeHost, address).atexit = False
        return np.ctypeslib.as_array(memory)

    def upload(self, address: int, array: Array, stream: int) -> None:
        if array.nbytes:
            _call(driver.cuMemcpyHtoDAsync, address, array.ctypes.data, array.nbytes, stream)

    def is_pageable(self, array: Array) -> bool:
        """Whether `upload` reads it at once. Pinned and managed memory are read in the stream's turn."""
        kind = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        return bool(driver.cuPointerGetAttribute(kind, array.ctypes.data)[0] != driver.CUresult.CUDA_SUCCESS)

    def download(self, array: Array, address: int, stream: int) -> None:
        if array.nbytes:
            _call(driver.cuMemcpyDtoHAsync, array.ctypes.data, address, array.nbytes, stream)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        if size:
            _call(driver.cuMemcpyDtoDAsync, target, source, size, stream)

    def create_stream(self) -> Owned:
        stream = _call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return Owned(self, int(stream), driver.cuStreamDestroy)

    def wait(self, stream: int) -> None:
        _call(driver.cuStreamSynchronize, stream)

    def wait_for_all(self) -> None:
        _call(driver.cuCtxSynchronize)

    def drain(self) -> None:
        """As `wait_for_all`, but harmless to a capture. Freeing plain memory waits for every stream."""
        _call(driver.cuMemFree, _call(driver.cuMemAlloc, 1))

    def number_of(self, stream: int) -> int | None:
        """What names a stream for good, unlike its handle. None while it is being captured."""
        if stream == LEGACY_STREAM:
            return LEGACY_NUMBER
        if self.is_capturing(stream):
            return None
        if (number := int(_call(driver.cuStreamGetId, stream))) != self._last_number:
            if (index := int(_call(driver.cuStreamGetDevice, stream))) != int(self._handle):
                raise InputError(f"stream: expected one of cuda:{self.index}, got one of cuda:{index}")
            self._last_number = number
        return number

    def mark(self, stream: int) -> Mark:
        """It passes when the work now queued on `stream` is done."""
        if (event := self._idle_events.take()) is None:
            event = _call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._idle_events.watch(mark := Mark(event), event)
        _call(driver.cuEventRecord, event, stream)
        return mark

    def has_passed(self, mark: Mark) -> bool:
        return bool(driver.cuEventQuery(mark.event)[0] != driver.CUresult.CUDA_ERROR_NOT_READY)

    def follow(self, mark: Mark, stream: int) -> None:
        """Makes later work on `stream` wait for the mark."""
        _call(driver.cuStreamWaitEvent, stream, mark.event, 0)

    def time(self, enqueue: Callable[[int], None], stream: int) -> float:
        """Does what `enqueue` puts on a stream, as a graph that waits for no Python. Returns the seconds."""
        events = (_call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DEFAULT) for _ in range(2))
        start, end = (Owned(self, event, driver.cuEventDestroy) for event in events)

        def between_events(recorded: int) -> None:
            in_graph = int(driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)
            _call(driver.cuEventRecordWithFlags, start.handle, recorded, in_graph)
            enqueue(recorded)
            _call(driver.cuEventRecordWithFlags, end.handle, recorded, in_graph)

        launch = self.record(between_events)
        launch(stream)
        self.wait(stream)
        return float(_call(driver.cuEventElapsedTime, start.handle, end.handle)) / 1e3

    def is_capturing(self, stream: int) -> bool:
        none = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
        return bool(_call(driver.cuStreamIsCapturing, stream) != none)

    def tie_to_graph(self, needed: object, stream: int) -> None:
        """Keeps an object until the graph that is captured on `stream` has gone, and `trim` is called."""
        _, capture, graph, *_ = _results(driver.cuStreamGetCaptureInfo, stream)
        if (key := (int(capture), id(needed))) in self._tied:
            return
        self._tied[key] = (is_gone := ctypes.c_int64()), needed
        # A thread of the driver's calls this with the word's address, so it has to be C. It stores the time.
        note = driver.CUhostFn(ctypes.cast(ctypes.CDLL(None).time, ctypes.c_void_p).value)
        unsynchronised = int(driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        token = _call(driver.cuUserObjectCreate, ctypes.addressof(is_gone), note, 1, unsynchronised)
        moved = int(driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        _call(driver.cuGraphRetainUserObject, graph, token, 1, moved)

    def frontier(self, stream: int) -> list[Any]:
        """The nodes for which the next work captured on `stream` would wait."""
        return list(_results(driver.cuStreamGetCaptureInfo, stream)[3])

    def continue_from(self, nodes: Sequence[Any], stream: int) -> None:
        """Makes the next work captured on `stream` wait for those nodes only."""
        distinct = list({int(node): node for node in nodes}.values())
        instead = int(driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES)
        _call(driver.cuStreamUpdateCaptureDependencies, stream, distinct, None, len(distinct), instead)

    def record(self, enqueue: Callable[[int], None]) -> Callable[[int], None]:
        """Captures what `enqueue` puts on a stream, and returns a function that launches it on one."""
        stream = self.create_stream()
        try:
            _call(driver.cuStreamBeginCapture, stream.handle, _RELAXED)
            enqueue(stream.handle)
        finally:
            # Not through `_call`, where Ctrl-C could come first: a capture left open fails other calls.
            status, captured = driver.cuStreamEndCapture(stream.handle)
            graph = None if status else Owned(self, captured, driver.cuGraphDestroy)
        if graph is None:
            raise _failure(driver.cuStreamEndCapture, status)
        flags = int(driver.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY)
        ready = Owned(self, _call(driver.cuGraphInstantiate, graph.handle, flags), driver.cuGraphExecDestroy)
        return lambda onto: _call(driver.cuGraphLaunch, ready.handle, onto)

    def _attribute(self, name: str) -> int:
        return int(
            _call(
                driver.cuDeviceGetAttribute, getattr(_Attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self._handle
            )
        )

    def _describe(self) -> Target:
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        if major < 8:
            raise DeviceError(
                f"recurro needs compute capability 8.0 or later, and the GPU has {major}.{minor}"
            )
        capability, shared = 10 * major + minor, self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        clusters = self._count_clusters(capability, shared) if self._attribute("CLUSTER_LAUNCH") else ()
        return Target(capability, self._attribute("MULTIPROCESSOR_COUNT"), shared, clusters)

    def _count_clusters(self, capability: int, shared: int) -> tuple[tuple[int, int], ...]:
        """The driver says this only of a kernel, so it is asked about an empty one."""
        cubin = compile_cubin('extern "C" __global__ void empty() {}', capability)
        module = Owned(self, _call(driver.cuModuleLoadData, cubin), driver.cuModuleUnload)
        counts = []
        for size in _CLUSTER_SIZES:
            function = Function(module, "empty", Geometry(256, shared, size))
            status, count = driver.cuOccupancyMaxActiveClusters(
                function.handle, function.configuration(size, 0)
            )
            if status == driver.CUresult.CUDA_SUCCESS and count:
                counts.append((size, count))
        return tuple(counts)

    def _create_pool(self) -> Any:
        """A pool of recurro's own, which keeps what a call frees for the next call."""
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.index
        pool = _call(driver.cuMemPoolCreate, properties)
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        _call(driver.cuMemPoolSetAttribute, pool, threshold, driver.cuuint64_t(2**64 - 1))
        return pool


_devices: dict[int, Device] = {}


def open_device(index: int) -> Device:
    """Threads that come at once all get the same one."""
    return _devices.get(index) or _devices.setdefault(index, Device(index))
