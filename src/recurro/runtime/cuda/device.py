"""One GPU, and every call that recurro makes to its driver."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from recurro.errors import DeviceError
from recurro.ir.dtype import Array
from recurro.runtime.cuda.blas import Blas
from recurro.runtime.cuda.nvrtc import compile_cubin
from recurro.runtime.cuda.plan import Geometry, Target

#: The handles that the driver, DLPack and the CUDA array interface all give to the two default streams.
LEGACY_STREAM, THREAD_STREAM = 1, 2

_CLUSTER_SIZES = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16)
#: Streams have priority 0 unless they ask for a lower number.
_HIGH_PRIORITY = -1
_Attribute = driver.CUdevice_attribute
_FunctionAttribute = driver.CUfunction_attribute


def _call(function: Any, *arguments: Any) -> Any:
    return next(iter(_results(function, *arguments)), None)


def _results(function: Any, *arguments: Any) -> list[Any]:
    status, *results = function(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise DeviceError("the GPU is out of memory")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"the CUDA driver failed in {function.__name__}: {status.name}")
    return list(results)


class Owned:
    """A handle of the driver's, which is destroyed with this object."""

    def __init__(self, device: "Device", handle: Any, destroy: Any) -> None:
        self.handle = handle
        weakref.finalize(self, device.destroy, destroy, handle).atexit = False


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
        with self.current():
            self.target = self._describe()
            self._pool = self._create_pool()
            #: For uploads of weights and for recording graphs; no caller's work waits for it.
            self.own_stream = self.create_stream()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """The relaxed mode lets this thread load code and free memory while some stream is being captured."""
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _call(driver.cuCtxPushCurrent, self._context)
        _, mode = driver.cuThreadExchangeStreamCaptureMode(relaxed)
        try:
            yield
        finally:
            driver.cuThreadExchangeStreamCaptureMode(mode)
            driver.cuCtxPopCurrent()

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

    def allocate(self, size: int, stream: int) -> int:
        """Memory for work that is queued on `stream` from now on."""
        return int(_call(driver.cuMemAllocFromPoolAsync, max(size, 1), self._pool, stream))

    def free(self, address: int, stream: int) -> None:
        """Gives it back to the pool once `stream` has done the work that is queued now."""
        _call(driver.cuMemFreeAsync, address, stream)

    def trim(self) -> None:
        """Gives the pool's idle memory back to the driver."""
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

    def mark(self, stream: int) -> Owned:
        """An event that passes when the work now queued on `stream` is done."""
        event = self._create_event(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        _call(driver.cuEventRecord, event.handle, stream)
        return event

    def has_passed(self, event: Owned) -> bool:
        return bool(driver.cuEventQuery(event.handle)[0] != driver.CUresult.CUDA_ERROR_NOT_READY)

    def time(self, enqueue: Callable[[int], None], stream: int) -> float:
        """Does what `enqueue` puts on a stream, as a graph that waits for no Python. Returns the seconds."""
        start, end = (self._create_event(driver.CUevent_flags.CU_EVENT_DEFAULT) for _ in range(2))

        def between_events(recorded: int) -> None:
            in_graph = int(driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)
            _call(driver.cuEventRecordWithFlags, start.handle, recorded, in_graph)
            enqueue(recorded)
            _call(driver.cuEventRecordWithFlags, end.handle, recorded, in_graph)

        launch = self.record(between_events)
        launch(stream)
        self.wait(stream)
        return float(_call(driver.cuEventElapsedTime, start.handle, end.handle)) / 1e3

    def order(self, first: int, then: int) -> None:
        """Makes later work on the stream `then` wait for what is now queued on `first`."""
        if first != then:
            event = self.mark(first)
            _call(driver.cuStreamWaitEvent, then, event.handle, 0)

    def is_capturing(self, stream: int) -> bool:
        none = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
        return bool(_call(driver.cuStreamIsCapturing, stream) != none)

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
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _call(driver.cuStreamBeginCapture, stream.handle, relaxed)
        try:
            enqueue(stream.handle)
        finally:
            graph = Owned(self, _call(driver.cuStreamEndCapture, stream.handle), driver.cuGraphDestroy)
        flags = int(driver.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY)
        ready = Owned(self, _call(driver.cuGraphInstantiate, graph.handle, flags), driver.cuGraphExecDestroy)
        return lambda onto: _call(driver.cuGraphLaunch, ready.handle, onto)

    def _create_event(self, flags: Any) -> Owned:
        return Owned(self, _call(driver.cuEventCreate, flags), driver.cuEventDestroy)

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


@functools.cache
def open_device(index: int) -> Device:
    return Device(index)
