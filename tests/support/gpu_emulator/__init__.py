"""A stand-in for the GPU, which compiles the engine's kernels with g++ and runs their threads as coroutines.

It checks indices, layouts and the protocols between blocks. It says nothing of speed, nor of the PTX itself.
"""

import contextlib
import ctypes
import functools
import subprocess
import threading
import time
from pathlib import Path

import numpy as np

from recurro.runtime.cuda.commands import GpuTarget
from recurro.runtime.cuda.driver.device import LEGACY_NUMBER
from recurro.runtime.cuda.nvrtc import INCLUDE
from support.remembering import remembered

HERE = Path(__file__).parent
H100 = GpuTarget(
    90,
    132,
    232448,
    ((2, 66), (3, 39), (4, 30), (5, 22), (6, 17), (7, 15), (8, 15), (10, 7), (12, 7), (14, 7), (16, 7)),
)
_NOT_A_NUMBER = 0xFFFE


class _Memory:
    def __init__(self, size):
        self._array = np.full(size // 2 + 129, _NOT_A_NUMBER, np.uint16)
        self.handle = -(-self._array.ctypes.data // 256) * 256


class _Handle:
    def __init__(self, handle):
        self.handle = handle


def _bytes_at(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


class EmulatedDevice:
    """Has the methods of `Device`. Work is done as soon as it is queued. `folder` keeps what it compiles."""

    index = 0
    own_stream = _Handle(3)
    # Kernels bind to the first copy of threads.cpp that a process loads, so all devices must share it.
    _threads, _lock = None, threading.Lock()

    def __init__(self, folder, target=H100):
        self.target, self.blas, self._folder = target, self, Path(folder)
        self._recording = threading.local()
        if self._threads is None:
            source = (HERE / "threads.cpp").read_text()
            EmulatedDevice._threads = self._build(source, ctypes.RTLD_GLOBAL)

    def _build(self, source, mode=ctypes.RTLD_LOCAL):
        def make(library):
            flags = [
                "-std=c++20",
                "-O1",
                "-w",
                "-shared",
                "-fPIC",
                "-fno-strict-aliasing",
                "-U_FORTIFY_SOURCE",
            ]
            command = ["g++", *flags, f"-I{HERE}", f"-I{INCLUDE}", "-xc++", "-", "-o", library]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            assert done.returncode == 0, done.stderr

        return ctypes.CDLL(str(remembered(self._folder, source, make)), mode)

    def load(self, source, name, geometry, cubin=None):
        assert geometry.threads <= 1024 and geometry.shared_bytes <= self.target.shared_bytes
        entry = f'extern "C" void entry(const i64* values) {{ call({name}, values); }}'
        return self._build(f"#include <ptx.cuh>\n{source}\n{entry}").entry, geometry

    def _queued(method):
        @functools.wraps(method)
        def queue(self, *arguments):
            if (recorded := getattr(self._recording, "work", None)) is not None:
                recorded.append((functools.partial(method, self, *arguments), self._recording.frontier))
                self._recording.frontier = [len(recorded) - 1]
            else:
                method(self, *arguments)

        return queue

    def record(self, enqueue):
        """The graph runs in an order far from that of its recording, so that a missing edge shows."""
        work = self._recording.work = []
        self._recording.frontier = []
        enqueue(0)
        self._recording.work = None
        order = {}
        while len(order) < len(work):
            ready = (n for n, (_, after) in enumerate(work) if n not in order and order.keys() >= set(after))
            order[max(ready)] = None
        assert set(order) == {*self._recording.frontier, *(n for _, after in work for n in after)}
        return lambda stream: [work[n][0]() for n in order]

    def frontier(self, stream):
        return self._recording.frontier

    def continue_from(self, nodes, stream):
        self._recording.frontier = nodes

    @_queued
    def launch(self, function, blocks, arguments, stream):
        entry, geometry = function
        assert not geometry.cooperative or blocks <= self.target.processors
        gang = blocks if geometry.cooperative else geometry.cluster
        values = (ctypes.c_longlong * len(arguments))(*arguments)
        with self._lock:
            self._threads.launch(entry, values, blocks, gang, geometry.threads, geometry.shared_bytes)

    def prepared(self, problem):
        return functools.partial(self.multiply, problem)

    @_queued
    def multiply(self, problem, addresses, workspace, stream):
        def stack(matrix, address):
            assert matrix.row_stride >= matrix.columns and address % matrix.alignment == 0
            shape, strides = (
                (problem.batch, matrix.rows, matrix.columns),
                (matrix.batch_stride, matrix.row_stride, 1),
            )
            size = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
            itemsize = matrix.dtype.itemsize
            memory = _bytes_at(address, size * itemsize)
            return np.ndarray(shape, matrix.dtype.numpy, memory, 0, [stride * itemsize for stride in strides])

        operand, weights, result = map(stack, (problem.operand, problem.weights, problem.result), addresses)
        operand, weights = (
            x.mT if m.transposed else x for x, m in zip((operand, weights), problem[1:3], strict=True)
        )
        result[...] = operand.astype(np.float64) @ weights.astype(np.float64).mT

    @_queued
    def upload(self, address, array, stream):
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    @_queued
    def download(self, array, address, stream):
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    @_queued
    def copy(self, target, source, size, stream):
        ctypes.memmove(target, source, size)

    def allocate(self, block, stream):
        block.pointer = _Memory(block.size)
        return block.pointer.handle

    def free(self, block, stream):
        block.pointer = None

    def reserve(self, size):
        return _Memory(size)

    def pinned(self, size):
        return np.empty(size, np.uint8)

    def current(self):
        return contextlib.nullcontext()

    def create_stream(self):
        return self.own_stream

    def time(self, enqueue, stream):
        start = time.perf_counter()
        enqueue(stream)
        return time.perf_counter() - start

    def is_capturing(self, stream):
        return getattr(self._recording, "work", None) is not None

    def number_of(self, stream):
        return None if self.is_capturing(stream) else LEGACY_NUMBER

    def mark(self, stream):
        return object()

    def has_passed(self, _):
        return True

    is_pageable = has_passed

    def wait(self, *_):
        pass

    wait_for_all = drain = trim = follow = tie_to_graph = wait
