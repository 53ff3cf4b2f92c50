"""A launch list that has been loaded on a GPU, and is ready to be called."""

import functools
import math
import os
import time
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from recurro.errors import InputError
from recurro.ir.dims import Symbol
from recurro.ir.dtype import Array, DType
from recurro.ir.signature import Signature
from recurro.runtime.cuda.arrays import DeviceArray, Lease, StreamWork, ready_array
from recurro.runtime.cuda.call import FULL_ALIGNMENT, GpuCall, Start
from recurro.runtime.cuda.commands import (
    Either,
    Launch,
    LaunchList,
    Multiply,
    Repeat,
    all_commands,
    misaligned_source,
)
from recurro.runtime.cuda.device import LEGACY_STREAM, THREAD_STREAM, Device
from recurro.runtime.cuda.faults import FaultRecord
from recurro.runtime.cuda.footprints import CallFootprint, Footprints
from recurro.runtime.cuda.graphs import Graphs
from recurro.runtime.cuda.handles import Allocation, Function, Mark, Owned
from recurro.runtime.cuda.memory import memory_of
from recurro.runtime.cuda.replay import ALIGNMENT, Replay, offsets_of
from recurro.runtime.executable import CHECKED_STREAM
from recurro.runtime.interrupts import Lock

#: A recorded call keeps its memory. Past this size the launches that it would save hardly matter.
_REPLAY_BYTES = 64 << 20
_REPLAYS = 4
#: A pool has a size for each number of streams, so it keeps more and smaller ones.
_REPLAYS_OF_A_POOL = 32
#: A graph is tied to addresses, and those of a stream's frames seldom recur. So where a graph saves this many
#: launches for each array, small ones pass through the arena.
_LAUNCHES_PER_COPY, _STAGED_BYTES = 4, 1 << 20
#: A call of cuBLASLt takes the host as long as this many launches.
_LAUNCHES_PER_PRODUCT = 3
#: A call's outputs of up to this size share one allocation, and so live as long as any of them.
_JOINED_BYTES = 32 << 10
#: Scratch memory beyond this size goes back to the driver, unless the last call that needed so much came
#: within this many seconds. Getting it again takes longer than many a call.
_LARGE_SCRATCH_BYTES, _RECURRING_SECONDS = 64 << 20, 5


class CudaExecutable:
    """One variant on a GPU, ready to run.

    Calls on GPU arrays return at once, and calls on NumPy arrays wait. A call that recurs is one graph. Each
    call takes its arena from a pool in the order of its stream, so threads and streams share nothing.
    """

    def __init__(
        self,
        device: Device,
        signature: Signature,
        launches: LaunchList,
        constants: Sequence[Owned],
        cubins: Mapping[str, bytes],
    ) -> None:
        self.signature = signature
        self._input_names = [port.name for port in signature.inputs]
        self._output_names = [port.name for port in signature.outputs]
        self._device, self._launches, self._constants = device, launches, constants
        self._constant_addresses = [constant.handle for constant in constants]
        commands = list(all_commands(launches.commands))
        self._functions = self._load([command for command in commands if isinstance(command, Launch)], cubins)
        self._for_misaligned: dict[str, Function] = {}
        self._reads_data = any(isinstance(c, Either | Repeat) and c.condition is not None for c in commands)
        can_stage = not self._reads_data and all(
            x.strides is None for x in (*signature.inputs, *signature.outputs)
        )
        count = sum({Launch: 1, Multiply: _LAUNCHES_PER_PRODUCT}.get(type(c), 0) for c in commands)
        #: The most arrays that are worth passing through the arena.
        self._most_staged = count // _LAUNCHES_PER_COPY if can_stage else 0
        self._graphs, self._footprints = Graphs(device), Footprints(signature, launches.bins)
        with device.current():
            self._late_faults = FaultRecord(device, launches.checks)
        self._idle_faults: deque[FaultRecord] = deque()
        #: All that a graph of the caller's points to.
        self._needed = (constants, self._functions, self._for_misaligned, self._late_faults)
        self._lock = Lock()
        #: The arrays of calls that may still be running, so that their owners do not reuse the memory.
        self._in_flight: deque[tuple[Mark, list[DeviceArray]]] = deque()
        #: The input that each output changes in place, if any.
        self._tables = {n: y.updates for n, y in enumerate(signature.outputs) if y.updates is not None}
        replays = _REPLAYS_OF_A_POOL if self._tables else _REPLAYS
        self._idle_replays: deque[tuple[object, Replay]] = deque(maxlen=replays)
        self._recent_keys: deque[object] = deque(maxlen=replays)
        self._last_large_call = -math.inf
        weakref.finalize(self, _trim, device).atexit = False

    def try_run(self, feeds: Any) -> dict[str, Any] | None:
        """It takes arrays that are ready on the GPU, unless the kernels could find a fault in them."""
        if type(feeds) is not dict or len(feeds) != len(self._input_names) or self._launches.checks:
            return None
        device = self._device
        inputs: list[Any] = [ready_array(feeds.get(name), device, None) for name in self._input_names]
        if not inputs or None in inputs or (footprint := self._footprints.for_inputs(inputs)) is None:
            return None
        self._late_faults.raise_any()
        with device.current():
            outputs = self._run(inputs, footprint, [None] * len(self._output_names), LEGACY_STREAM, True)
        return dict(zip(self._output_names, outputs, strict=True))

    def run(
        self, inputs: Sequence[Any], sizes: Mapping[Symbol, int], out: Sequence[Any], stream: int | None
    ) -> list[Any]:
        self._late_faults.raise_any()
        on_gpu, footprint = [*map(type, (*inputs, *out))].count(DeviceArray), self._footprints.of(sizes)
        is_hosted = on_gpu == 2 * len(self._tables) and (stream is None or stream is CHECKED_STREAM)
        with self._device.current():
            if is_hosted and (replayed := self._replay(inputs, footprint, out)) is not None:
                return replayed
            if is_hosted and not on_gpu:
                return self._run(inputs, footprint, out, THREAD_STREAM, False)
            return self._run(inputs, footprint, out, stream or LEGACY_STREAM, on_gpu > 0)

    def workspace_size(self, sizes: Mapping[Symbol, int]) -> int:
        """The bytes that `run_in` needs, wherever they start."""
        size = self._footprints.of(sizes).arena_bytes
        return size and size + ALIGNMENT

    def run_in(
        self,
        workspace: DeviceArray,
        inputs: Sequence[DeviceArray],
        sizes: Mapping[Symbol, int],
        out: Sequence[DeviceArray],
        stream: int | None,
    ) -> None:
        """As `run`, with the caller's memory for an arena. It neither allocates nor waits."""
        self._late_faults.raise_any()
        ports = [*inputs, *out]
        with self._device.current():
            work = StreamWork(self._device, stream)
            work.use([*ports, workspace])
            arena = workspace.address + -workspace.address % ALIGNMENT
            addresses = [array.address for array in ports]
            self._start(self._footprints.of(sizes), self._late_faults, addresses, arena, work.stream)
            self._finish(work, [*ports, workspace], [*out, workspace])

    def run_at(self, workspace: int, ports: list[int], sizes: Mapping[Symbol, int], stream: int) -> None:
        """As `run_in`, by the addresses of the inputs and outputs, for a caller whose memory is ordered by
        `stream` already."""
        self._late_faults.raise_any()
        with self._device.current():
            arena = workspace + -workspace % ALIGNMENT
            self._start(self._footprints.of(sizes), self._late_faults, ports, arena, stream or LEGACY_STREAM)

    def synchronize(self) -> None:
        """Waits for the whole GPU, since the caller may have replayed a captured call on any stream."""
        with self._device.current():
            self._device.wait_for_all()
            self._forget_finished()
        self._late_faults.raise_any()

    def profile(self, inputs: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[float]:
        """Each kernel runs alone, though in a real call independent ones overlap."""
        seconds = [0.0] * self._launches.kernels
        with self._device.current():
            out = [None] * len(self.signature.outputs)
            self._run(inputs, self._footprints.of(sizes), out, LEGACY_STREAM, False, seconds)
        return seconds

    def _load(self, commands: Sequence[Launch], cubins: Mapping[str, bytes]) -> dict[str, Function]:
        geometries = {launch.function: launch.geometry for launch in commands}

        def load(name: str) -> Function:
            source = self._launches.sources[name]
            with self._device.current():
                return self._device.load(source, name, geometries[name], cubins.get(name))

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return dict(zip(geometries, threads.map(load, geometries), strict=True))

    def _function(self, launch: Launch, is_aligned: bool) -> Function:
        name, known = launch.function, self._functions if is_aligned else self._for_misaligned
        if name not in known:
            source = misaligned_source(self._launches.sources[name])
            known.setdefault(name, self._device.load(source, name, launch.geometry))
        return known[name]

    def _run(
        self,
        inputs: Sequence[Any],
        footprint: CallFootprint,
        out: Sequence[Any],
        stream: int,
        stays_on_gpu: bool,
        seconds: list[float] | None = None,
    ) -> list[Any]:
        device, is_checked = self._device, stream is CHECKED_STREAM and bool(self._launches.checks)
        work = StreamWork(device, stream)
        stream, capturing = work.stream, work.is_captured
        if capturing:
            self._check_capturable(inputs, out)
        outputs = _outputs(out, footprint, work if stays_on_gpu else None)
        arrays: list[Any] = [*inputs, *outputs]
        written = [array for array in outputs if type(array) is DeviceArray]
        resident = [array for array in inputs if type(array) is DeviceArray] + written
        work.use(resident)
        waits = is_checked or not stays_on_gpu or len(written) < len(outputs)
        faults = self._take_faults() if waits else self._late_faults

        staged = [n for n, x in enumerate(arrays) if type(x) is not DeviceArray]
        if self._most_staged and not capturing:
            in_place = set(map(id, inputs)) & set(map(id, outputs))
            if len(resident) - 2 * len(in_place) <= self._most_staged:
                small = (n for n, size in enumerate(footprint.bytes) if size <= _STAGED_BYTES)
                staged = sorted({*staged, *(n for n in small if id(arrays[n]) not in in_place)})
        *starts, end = offsets_of([footprint.bytes[n] for n in staged]) if staged else [0]
        scratch, lease = self._scratch(end + footprint.arena_bytes, work), Lease()
        try:
            # Without memory it is still not a null pointer.
            base = memory_of(device).allocate(lease, scratch, stream) if scratch.size else ALIGNMENT
            places = {n: base + start for n, start in zip(staged, starts, strict=True)}
            addresses = [places.get(n) or array.address for n, array in enumerate(arrays)]
            for n in staged:
                if n >= len(inputs):
                    break
                if isinstance(arrays[n], DeviceArray):
                    device.copy(places[n], arrays[n].address, arrays[n].nbytes, stream)
                elif waits:
                    device.upload(places[n], arrays[n], stream)
                else:
                    work.upload(places[n], arrays[n])
            if seconds is None:
                self._start(footprint, faults, addresses, base + end, stream)
            else:
                self._enqueue(footprint, faults, addresses, base + end, stream, seconds)
            for n in staged:
                if n >= len(inputs):
                    _copy_out(device, arrays[n], places[n], stream)
        finally:
            device.free(scratch, stream)

        if not waits:
            self._finish(work, resident, written)
            return outputs
        if written:
            work.wrote(written)
        device.wait(stream)
        faults.raise_any()
        self._idle_faults.append(faults)
        return outputs

    def _scratch(self, size: int, work: StreamWork) -> Allocation:
        if size <= _LARGE_SCRATCH_BYTES:
            return Allocation(size, work.number)
        before, self._last_large_call = self._last_large_call, time.monotonic()
        return Allocation(size, work.number, is_rare=self._last_large_call - before > _RECURRING_SECONDS)

    def _start(
        self, footprint: CallFootprint, faults: FaultRecord, ports: list[int], arena: int, stream: int
    ) -> None:
        work = functools.partial(self._enqueue, footprint, faults, ports, arena)
        if self._device.is_capturing(stream):
            self._device.tie_to_graph(self._needed, stream)
            work(stream)
        elif self._reads_data:
            work(stream)
        elif not self._graphs.launch((footprint, faults.address, arena, *ports), work, stream):
            alignments = tuple([address % FULL_ALIGNMENT for address in ports])
            if (starts := footprint.starts.get(alignments)) is None:
                work(stream, started=(starts := []))
                self._footprints.keep(footprint, alignments, starts)
                return
            addresses, fault = self._addresses(footprint, ports, arena), faults.address
            for start in starts:
                start(addresses, fault, stream)

    def _replay(
        self, inputs: Sequence[Any], footprint: CallFootprint, out: Sequence[Any]
    ) -> list[Any] | None:
        """Runs the call as a graph, unless its sizes are new or it does not suit one.

        Its arrays are on the host, but for any tables, which it changes in place.
        """
        tables = [inputs[n] for n in self._tables.values()]
        key = footprint.sizes, [table.address for table in tables]
        with self._lock:
            idle = next((entry for entry in self._idle_replays if entry[0] == key), None)
            if idle is not None:
                self._idle_replays.remove(idle)
            elif key not in self._recent_keys:
                self._recent_keys.append(key)
                return None
        replay = self._record(footprint, inputs) if idle is None else idle[1]
        if replay is None:
            return None
        if tables:
            StreamWork(self._device, LEGACY_STREAM).use(tables)
        results = replay.run(inputs, out, LEGACY_STREAM if tables else None)
        with self._lock:
            self._idle_replays.append((key, replay))
        return results

    def _record(self, footprint: CallFootprint, inputs: Sequence[Any]) -> Replay | None:
        resident = {n: inputs[x].address for y, x in self._tables.items() for n in (x, len(inputs) + y)}
        copied = [size for n, size in enumerate(footprint.bytes) if n not in resident]
        most = _REPLAY_BYTES * _REPLAYS // (self._idle_replays.maxlen or 1)
        if self._reads_data or footprint.arena_bytes + offsets_of(copied)[-1] > most:
            return None
        faults = self._take_faults()
        enqueue = functools.partial(self._enqueue, footprint, faults)
        return Replay(
            self._device,
            footprint.inputs,
            footprint.outputs,
            resident,
            footprint.arena_bytes,
            faults,
            enqueue,
        )

    def _enqueue(
        self,
        footprint: CallFootprint,
        faults: FaultRecord,
        ports: list[int],
        arena: int,
        stream: int,
        seconds: list[float] | None = None,
        started: list[Start] | None = None,
    ) -> None:
        addresses, sizes = self._addresses(footprint, ports, arena), dict(footprint.sizes)
        call = GpuCall(self._device, self._function, addresses, sizes, faults, stream, seconds, started)
        call.enqueue(self._launches.commands)

    def _addresses(self, footprint: CallFootprint, ports: list[int], arena: int) -> list[int]:
        """The address of each place."""
        homes = [*ports, *self._constant_addresses, *map(arena.__add__, footprint.bin_starts)]
        return list(map(homes.__getitem__, self._launches.homes))

    def _take_faults(self) -> FaultRecord:
        """A record for one call that waits, so that its fault is not raised in another thread."""
        with self._lock:
            if self._idle_faults:
                return self._idle_faults.pop()
        return FaultRecord(self._device, self._launches.checks)

    def _finish(self, work: StreamWork, used: list[DeviceArray], written: Sequence[DeviceArray]) -> None:
        """Ends a call that does not wait."""
        if not work.is_captured:
            self._forget_finished()
            self._in_flight.append((end := self._device.mark(work.stream), used))
            work.wrote(written, end)

    def _forget_finished(self) -> None:
        with self._lock:
            while self._in_flight and self._device.has_passed(self._in_flight[0][0]):
                self._in_flight.popleft()

    def _check_capturable(self, inputs: Sequence[Any], out: Sequence[Any]) -> None:
        ports = (*self.signature.inputs, *self.signature.outputs)
        for port, array in zip(ports, (*inputs, *out), strict=True):
            if not isinstance(array, DeviceArray):
                raise InputError(
                    f"{port.name!r}: a captured call needs a GPU array for every input and in out="
                )


def _outputs(out: Sequence[Any], footprint: CallFootprint, work: StreamWork | None) -> list[Any]:
    """The given arrays, and new ones in the place of None: on the GPU if there is `work` to order them."""
    layouts = footprint.outputs
    if work is None:
        return [
            np.empty(shape, dtype.numpy) if x is None else x
            for x, (dtype, shape) in zip(out, layouts, strict=True)
        ]
    outputs, sizes = list(out), footprint.output_bytes
    small = [n for n, x in enumerate(out) if x is None and sizes[n] <= _JOINED_BYTES]
    if len(small) > 1:
        *starts, end = offsets_of([sizes[n] for n in small])
        whole = work.empty(DType.U8, (end,))
        for n, start in zip(small, starts, strict=True):
            outputs[n] = whole.part(start, *layouts[n])
    return [work.empty(*layout) if x is None else x for x, layout in zip(outputs, layouts, strict=True)]


def _trim(device: Device) -> None:
    with device.current():
        memory_of(device).reclaim(device.drain)
        device.trim()


def _copy_out(device: Device, array: Array | DeviceArray, address: int, stream: int) -> None:
    if isinstance(array, DeviceArray):
        device.copy(array.address, address, array.nbytes, stream)
    else:
        device.download(array, address, stream)
