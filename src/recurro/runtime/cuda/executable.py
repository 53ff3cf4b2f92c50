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
from recurro.ir.signature import Signature
from recurro.runtime.cuda.call import FULL_ALIGNMENT, GpuCall, Start
from recurro.runtime.cuda.commands import (
    Either,
    Launch,
    LaunchList,
    Multiply,
    Repetition,
    all_commands,
    misaligned_source,
)
from recurro.runtime.cuda.driver.device import LEGACY_NUMBER, LEGACY_STREAM, THREAD_STREAM, Device
from recurro.runtime.cuda.driver.handles import Allocation, Function, Mark, Owned
from recurro.runtime.cuda.faults import FaultRecord
from recurro.runtime.cuda.footprints import CallFootprint, Footprints
from recurro.runtime.cuda.graphs import Graphs
from recurro.runtime.cuda.memory.allocations import Lease, memory_of
from recurro.runtime.cuda.memory.arrays import DeviceArray, StreamWork, ready_places
from recurro.runtime.cuda.replay import ALIGNMENT, Replay, offsets_of
from recurro.runtime.cuda.staging import HostCopies, StagedPorts
from recurro.runtime.executable import CHECKED_STREAM, CheckedStream
from recurro.runtime.interrupts import Lock

#: A recorded call keeps its memory. Past this size the launches that it would save hardly matter.
_REPLAY_BYTES = 64 << 20
_REPLAYS = 4
#: A pool has a size for each number of streams, so it keeps more and smaller ones.
_REPLAYS_OF_A_POOL = 32
#: Where a call has this many launches, those of its moving arrays that have up to this size are staged.
_STAGING_LAUNCHES, _STAGED_BYTES = 3, 4 << 20
#: A call of cuBLASLt takes the host as long as this many launches.
_LAUNCHES_PER_PRODUCT = 3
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
        self._reads_data = any(
            isinstance(c, Either | Repetition) and c.condition is not None for c in commands
        )
        #: The input that each output changes in place, if any.
        self._tables = {n: y.updates for n, y in enumerate(signature.outputs) if y.updates is not None}
        self._made = tuple(n for n in range(len(signature.outputs)) if n not in self._tables)
        count = sum({Launch: 1, Multiply: _LAUNCHES_PER_PRODUCT}.get(type(c), 0) for c in commands)
        #: The ports that are worth staging if their arrays move.
        self._movable = self._plain_ports() if count >= _STAGING_LAUNCHES and not self._reads_data else []
        self._graphs, self._footprints = Graphs(device), Footprints(signature, launches.bins)
        self._memory = memory_of(device)
        with device.current():
            self._late_faults = FaultRecord(device, launches.checks)
        self._idle_faults: deque[FaultRecord] = deque()
        #: All that a graph of the caller's points to.
        self._needed = (constants, self._functions, self._for_misaligned, self._late_faults)
        self._lock = Lock()
        #: The borrowed arrays of calls that may still be running, whose owners must not reuse them yet.
        self._in_flight: deque[tuple[Mark, list[DeviceArray]]] = deque()
        replays = _REPLAYS_OF_A_POOL if self._tables else _REPLAYS
        self._idle_replays: deque[tuple[object, Replay]] = deque(maxlen=replays)
        self._recent_keys: deque[object] = deque(maxlen=replays)
        self._last_large_call = -math.inf
        weakref.finalize(self, _trim, device).atexit = False

    def try_run(self, feeds: Any, raises_late: bool = False) -> dict[str, Any] | None:
        """It takes arrays that are ready for the legacy stream.

        If kernels could find a fault in them, it does so only for a caller that `raises_late`.
        """
        if type(feeds) is not dict or len(feeds) != len(self._input_names):
            return None
        if self._launches.checks and not raises_late:
            return None
        device, outputs = self._device, list[Any](self._output_names)
        if not (feeds and (ready := ready_places(map(feeds.get, self._input_names), device))):
            return None
        addresses, types = ready
        if (footprint := self._footprints.for_types(types)) is None:
            return None
        self._late_faults.raise_any()
        results = {}
        with device.current():
            footprint.new_outputs(self._made).fill(
                outputs, device, self._memory, LEGACY_STREAM, LEGACY_NUMBER
            )
            for n, name in enumerate(self._output_names):
                if n in self._tables:
                    addresses.append(addresses[self._tables[n]])
                else:
                    results[name] = array = outputs[n]
                    addresses.append(array.address)
            self._launch(footprint, addresses, self._late_faults, LEGACY_STREAM, LEGACY_NUMBER)
        return results

    def try_fill(self, buffers: Any, keys: Sequence[object], workspace: Any) -> bool | None:
        """As that of a `NativeExecutable`, for arrays that are ready for the legacy stream."""
        if type(buffers) is not dict or len(buffers) != len(keys) or workspace is not None:
            return None
        if (ready := ready_places(map(buffers.get, keys), self._device)) is None:
            return None
        addresses, types = ready
        if (footprint := self._footprints.for_types(types)) is None or footprint.has_overlap(addresses):
            return None
        self._late_faults.raise_any()
        with self._device.current():
            self._launch(footprint, addresses, self._late_faults, LEGACY_STREAM, LEGACY_NUMBER)
        return True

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

    def _plain_ports(self) -> list[int]:
        """The row-major inputs and outputs that kernels use, but for weights and what changes in place."""
        inputs, outputs, tables = self.signature.inputs, self.signature.outputs, self._tables
        used = set(self._launches.homes) - {*tables.values(), *(len(inputs) + n for n in tables)}
        return [n for n, x in enumerate((*inputs, *outputs)) if n in used and not (x.strides or x.steady)]

    def _load(self, commands: Sequence[Launch], cubins: Mapping[str, bytes]) -> dict[str, Function]:
        geometries = {launch.function: launch.geometry for launch in commands}

        def load(name: str) -> Function:
            source = self._launches.sources[name]
            with self._device.current():
                return self._device.load(source, name, geometries[name], cubins.get(name))

        # A recurrence takes NVRTC as long as many other kernels do, so it must not start last.
        names = sorted(geometries, key=lambda name: -len(self._launches.sources[name]))
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return dict(zip(names, threads.map(load, names), strict=True))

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
        device, is_checked = self._device, isinstance(stream, CheckedStream) and bool(self._launches.checks)
        work = StreamWork(device, stream)
        stream, capturing = work.stream, work.is_captured
        if capturing:
            self._check_capturable(inputs, out)
        outputs, missing = list(out), tuple([n for n, x in enumerate(out) if x is None])
        if stays_on_gpu:
            footprint.new_outputs(missing).fill(outputs, device, self._memory, stream, work.number)
        for n in () if stays_on_gpu else missing:
            outputs[n] = np.empty(footprint.outputs[n][1], footprint.outputs[n][0].numpy)
        arrays: list[Any] = [*inputs, *outputs]
        written = [array for array in outputs if type(array) is DeviceArray]
        resident = [array for array in inputs if type(array) is DeviceArray] + written
        work.use(resident)
        waits = is_checked or not stays_on_gpu or len(written) < len(outputs)
        faults = self._take_faults() if waits else self._late_faults

        addresses = [array.address if type(array) is DeviceArray else 0 for array in arrays]
        hosted = {n: x for n, x in enumerate(arrays) if type(x) is not DeviceArray}
        copies = HostCopies(work, hosted, footprint.bytes, len(inputs), waits) if hosted else None
        self._launch(footprint, addresses, faults, stream, work.number, copies, seconds)
        if not waits:
            self._finish(work, resident, written)
            return outputs
        if written:
            work.wrote(written)
        device.wait(stream)
        faults.raise_any()
        self._idle_faults.append(faults)
        return outputs

    def _launch(
        self,
        footprint: CallFootprint,
        addresses: list[int],
        faults: FaultRecord,
        stream: int,
        number: int | None,
        hosted: HostCopies | None = None,
        seconds: list[float] | None = None,
    ) -> None:
        """Starts a call in scratch memory of its own, through which moving and `hosted` arrays pass."""
        device, is_captured = self._device, number is None
        if is_captured or (staged := footprint.staged) is None:
            small = [n for n in self._movable if 0 < footprint.bytes[n] <= _STAGED_BYTES]
            staged = StagedPorts(footprint.bytes, len(footprint.inputs), small, addresses)
        if not is_captured:
            staged = footprint.staged = staged.after(addresses)
        end = staged.bytes + (hosted.bytes if hosted else 0)
        block = self._scratch(lease := Lease(), end + footprint.arena_bytes, stream, number)
        scratch = block.address if block else ALIGNMENT  # Without memory it is still not a null pointer.
        try:
            places = staged.copy_in(device, addresses, scratch, stream)
            if hosted:
                hosted.copy_in(places, scratch + staged.bytes)
            if seconds is None:
                self._start(footprint, faults, places, scratch + end, stream, staged, scratch)
            else:
                self._enqueue(footprint, faults, places, scratch + end, stream, seconds)
            if hosted:
                hosted.copy_out(device, places)
        finally:
            if block:
                self._memory.release(block, stream)
            del lease

    def _scratch(self, owner: Lease, size: int, stream: int, number: int | None) -> Allocation | None:
        is_rare = False
        if size > _LARGE_SCRATCH_BYTES:
            before, self._last_large_call = self._last_large_call, time.monotonic()
            is_rare = self._last_large_call - before > _RECURRING_SECONDS
        return self._memory.block(owner, size, stream, number, True, is_rare) if size else None

    def _start(
        self,
        footprint: CallFootprint,
        faults: FaultRecord,
        ports: list[int],
        arena: int,
        stream: int,
        staged: StagedPorts | None = None,
        scratch: int = 0,
    ) -> None:
        """Launches the commands, and then copies out what is `staged` in the memory at `scratch`."""

        def work(stream: int, started: list[Start] | None = None) -> None:
            self._enqueue(footprint, faults, ports, arena, stream, None, started)
            if staged:
                staged.copy_out(self._device, scratch, stream)

        if self._device.is_capturing(stream):
            self._device.tie_to_graph(self._needed, stream)
            work(stream)
        elif self._reads_data:
            work(stream)
        elif not self._graphs.launch(
            (footprint, staged, scratch, faults.address, arena, *ports), work, stream
        ):
            alignments = tuple([address % FULL_ALIGNMENT for address in ports])
            if (starts := footprint.starts.get(alignments)) is None:
                work(stream, starts := [])
                self._footprints.keep(footprint, alignments, starts)
                return
            addresses, fault = self._addresses(footprint, ports, arena), faults.address
            for start in starts:
                start(addresses, fault, stream)
            if staged:
                staged.copy_out(self._device, scratch, stream)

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
        if self._in_flight and not work.is_captured:
            self._forget_finished()
        if work.borrows:
            self._in_flight.append((end := self._device.mark(work.stream), used))
            work.wrote(written, end)
        else:
            work.wrote(written)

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


def _trim(device: Device) -> None:
    with device.current():
        memory_of(device).reclaim(device.drain)
        device.trim()
