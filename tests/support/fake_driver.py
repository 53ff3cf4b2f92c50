"""A stand-in for CUDA's driver, under the real `Device`, whose streams do their work as late as they may.

So a missing wait shows as a wrong value. Freed memory is filled with NaN, a destroyed stream is an error,
and there are two GPUs. Kernels run on the emulator.
"""

import ctypes
import itertools
import threading
from collections import deque
from dataclasses import replace

import numpy as np
from cuda.bindings import driver

from recurro.ir.dtype import DType
from recurro.runtime.cuda.driver import device as real
from recurro.runtime.cuda.memory.dlpack import GpuView, _tensor_in, write_capsule

Status = driver.CUresult
OK = Status.CUDA_SUCCESS
_FIRST_CONTEXT, _FIRST_STREAM = 100, 1000


class _Stream:
    def __init__(self, number, gpu):
        self.number, self.gpu, self.work, self.done, self.capture = number, gpu, deque(), 0, None

    @property
    def end(self):
        return self, self.done + len(self.work)

    def run(self, until):
        while self.done < until:
            self.done += 1
            self.work.popleft()()


class _Graph:
    def __init__(self):
        self.work, self.farewells = [], []


class _Thread(threading.local):
    context, mode = 0, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


class FakeDriver:
    """Its methods named `cu...` replace the driver's. `taken` has the pool's memory that is not freed."""

    def __init__(self, emulator, monkeypatch):
        self.thread, self.taken, self.room = _Thread(), {}, 1 << 40
        self._streams, self._all, self._numbers = {}, [], itertools.count(1)
        self._events, self._memory, self._pinned = {}, [], []
        self._emulator, self._thresholds = emulator, {}
        #: The largest allocation that a pool would keep once it is freed.
        self.most_kept = 0
        for name in dir(self):
            if name.startswith("cu"):
                monkeypatch.setattr(driver, name, getattr(self, name))
        monkeypatch.setattr(real, "_devices", {})
        monkeypatch.setattr(real.Device, "_describe", lambda _: replace(emulator.target))
        monkeypatch.setattr(real.Device, "load", lambda _, *given: emulator.load(*given))
        monkeypatch.setattr(real.Device, "launch", lambda _, *given: self._launch(*given))

    @property
    def gpu(self):
        """The current one."""
        return self.thread.context - _FIRST_CONTEXT

    def new_stream(self, gpu=0):
        """It has the handle of one that was destroyed, if there is any."""
        handle = next(n for n in itertools.count(_FIRST_STREAM) if n not in self._streams)
        self._streams[handle] = self._new(gpu)
        return handle

    def queue(self, handle, work, gpu=0):
        stream = self._stream(handle, gpu)
        (stream.work if stream.capture is None else stream.capture.work).append(work)

    def finish(self, handle, gpu=0):
        _Stream.run(*self._stream(handle, gpu).end)

    def finish_all(self):
        for stream in self._all:
            _Stream.run(*stream.end)

    def pinned(self, array):
        self._pinned.append(array)
        return array

    def _new(self, gpu):
        self._all.append(_Stream(next(self._numbers), gpu))
        return self._all[-1]

    def _stream(self, handle, gpu=None):
        if handle in (real.LEGACY_STREAM, real.THREAD_STREAM):
            gpu = self.gpu if gpu is None else gpu
            assert gpu >= 0, "no context is current"
            if (handle, gpu) not in self._streams:
                self._streams[handle, gpu] = self._new(gpu)
            handle = handle, gpu
        assert handle in self._streams, "the stream has been destroyed"
        return self._streams[handle]

    def _queue(self, handle, work):
        self.queue(handle, work, self.gpu)
        return (OK,)

    def _launch(self, function, blocks, arguments, stream):
        assert self._stream(stream).gpu == self.gpu
        self._queue(stream, lambda: self._emulator.launch(function, blocks, arguments, stream))

    def _take(self, size):
        self._memory.append(memory := np.full(size + 256, 0xFF, np.uint8))
        return -(-memory.ctypes.data // 256) * 256

    def _is_pinned(self, address):
        return any(0 <= address - x.ctypes.data < x.nbytes for x in self._pinned)

    def cuInit(self, *_):
        return (OK,)

    cuMemPoolTrimTo = cuStreamUpdateCaptureDependencies = cuInit
    cuMemFreeHost = cuGraphExecDestroy = cuInit

    def cuDriverGetVersion(self):
        return OK, 13000

    def cuDeviceGetCount(self):
        return OK, 2

    def cuDeviceGet(self, given, *_):
        return OK, given

    cuGraphInstantiate = cuDeviceGet

    def cuMemPoolCreate(self, _):
        return OK, next(self._numbers)

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        assert attribute == driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self._thresholds[pool] = int(value)
        return (OK,)

    def cuDevicePrimaryCtxRetain(self, gpu):
        return OK, _FIRST_CONTEXT + gpu

    def cuCtxGetCurrent(self):
        return OK, self.thread.context

    def cuCtxSetCurrent(self, context):
        self.thread.context = context
        return (OK,)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode, self.thread.mode = self.thread.mode, mode
        return OK, mode

    def cuCtxSynchronize(self):
        assert all(stream.capture is None for stream in self._all), "a capture is open"
        self.finish_all()
        return (OK,)

    def cuStreamCreate(self, _):
        return OK, self.new_stream(self.gpu)

    def cuStreamDestroy(self, handle):
        del self._streams[handle]
        return (OK,)

    def cuStreamGetId(self, handle):
        return OK, self._stream(handle).number

    def cuStreamGetDevice(self, handle):
        return OK, self._stream(handle).gpu

    def cuStreamSynchronize(self, handle):
        self.finish(handle, self.gpu)
        return (OK,)

    def cuEventCreate(self, _):
        return OK, next(self._numbers)

    def cuEventRecord(self, event, handle):
        self._events[event] = self._stream(handle).end
        return (OK,)

    def cuEventQuery(self, event):
        stream, place = self._events[event]
        return (OK if stream.done >= place else Status.CUDA_ERROR_NOT_READY,)

    def cuStreamWaitEvent(self, handle, event, _):
        stream, place = self._events[event]
        return self._queue(handle, lambda: stream.run(place))

    def cuMemAllocFromPoolAsync(self, size, pool, handle):
        self._stream(handle)
        self.most_kept = max(self.most_kept, min(size, self._thresholds[pool]))
        if sum(self.taken.values()) + size > self.room:
            return Status.CUDA_ERROR_OUT_OF_MEMORY, None
        self.taken[address := self._take(size)] = size
        return OK, address

    def cuMemFreeAsync(self, address, handle):
        size = self.taken.pop(address)
        return self._queue(handle, lambda: ctypes.memset(address, 0xFF, size))

    def cuMemAlloc(self, size):
        return OK, self._take(size)

    def cuMemFree(self, _):
        self.finish_all()
        return (OK,)

    def cuMemHostAlloc(self, size, _):
        address = self._take(size)
        self.pinned(self._memory[-1])
        return OK, address

    def cuPointerGetAttribute(self, _, address):
        return (OK, 1) if self._is_pinned(address) else (Status.CUDA_ERROR_INVALID_VALUE, None)

    def cuMemcpyHtoDAsync(self, target, source, size, handle):
        source = source if self._is_pinned(source) else ctypes.string_at(source, size)
        return self.cuMemcpyDtoDAsync(target, source, size, handle)

    def cuMemcpyDtoHAsync(self, target, source, size, handle):
        self.cuMemcpyDtoDAsync(target, source, size, handle)
        return (OK,) if self._is_pinned(target) else self.cuStreamSynchronize(handle)

    def cuMemcpyDtoDAsync(self, target, source, size, handle):
        return self._queue(handle, lambda: ctypes.memmove(target, source, size))

    def cuStreamIsCapturing(self, handle):
        return OK, driver.CUstreamCaptureStatus(self._stream(handle).capture is not None)

    def cuStreamBeginCapture(self, handle, _):
        self._stream(handle).capture = _Graph()
        return (OK,)

    def cuStreamEndCapture(self, handle):
        stream = self._stream(handle)
        graph, stream.capture = stream.capture, None
        return (Status.CUDA_ERROR_ILLEGAL_STATE, None) if graph is None else (OK, graph)

    def cuStreamGetCaptureInfo(self, handle):
        graph = self._stream(handle).capture
        return OK, 1, id(graph), graph, []

    def cuGraphLaunch(self, graph, handle):
        return self._queue(handle, lambda: [work() for work in graph.work])

    def cuGraphDestroy(self, graph):
        for farewell in graph.farewells:
            farewell()
        return (OK,)

    def cuUserObjectCreate(self, address, function, *_):
        return OK, lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(int(function))(address)

    def cuGraphRetainUserObject(self, graph, farewell, *_):
        graph.farewells.append(farewell)
        return (OK,)


class Foreign:
    """Another library's array, on a GPU or in managed memory, whose own stream is `stream`."""

    def __init__(self, fake, values, gpu=0, stream=real.LEGACY_STREAM, managed=False):
        self.memory, self._kind = np.array(values), 13 if managed else 2
        self._fake, self._gpu, self._stream = fake, gpu, stream
        if managed:
            fake.pinned(self.memory)

    def __dlpack_device__(self):
        return self._kind, self._gpu

    def __dlpack__(self, *, stream=None, **_):
        memory, fake = self.memory, self._fake
        if stream is not None:
            assert fake.gpu == self._gpu, "it would order the streams of another GPU"
            own, place = fake._stream(self._stream).end
            fake.queue(stream, lambda: own.run(place), self._gpu)
        capsule = write_capsule(
            GpuView(self._gpu, memory.ctypes.data, DType.of(memory.dtype), memory.shape), self
        )
        _tensor_in(capsule, b"dltensor").contents.device_type = self._kind
        return capsule
