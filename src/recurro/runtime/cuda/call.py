"""Puts the commands of one call on a stream."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from recurro.errors import InputError
from recurro.ir.dims import Symbol, evaluate
from recurro.runtime.cuda.commands import (
    BySize,
    Command,
    Either,
    Launch,
    Matrix,
    Multiply,
    Pipeline,
    Repetition,
    places_of,
)
from recurro.runtime.cuda.driver.blas import BlasMatrix, Problem
from recurro.runtime.cuda.driver.device import Device
from recurro.runtime.cuda.driver.handles import Function
from recurro.runtime.cuda.faults import FaultRecord

#: cuBLASLt asks for no more alignment than this.
FULL_ALIGNMENT = 256
_WIDEST_ACCESS = 16

#: Starts one kernel or product, given the address of each place, that of the fault record, and a stream.
Start: TypeAlias = Callable[[Sequence[int], int, int], None]


@dataclass
class GpuCall:
    """One call's commands on their way to a stream.

    `addresses` has one for each place. With `seconds`, each kernel is timed, and its time added there.
    With `started`, all that it starts is added to that list.
    """

    device: Device
    function: Callable[[Launch, bool], Function]
    addresses: Sequence[int]
    sizes: dict[Symbol, int]
    faults: FaultRecord
    stream: int
    seconds: list[float] | None = None
    started: list[Start] | None = None

    def enqueue(self, commands: Sequence[Command]) -> None:
        """In a graph, a command waits only for those whose memory it meets, so others run beside it."""
        device, stream = self.device, self.stream
        if not device.is_capturing(stream):
            self._in_turn(commands)
            return
        start = device.frontier(stream)
        ends: list[list[Any]] = []
        #: For each command, a bit for each of those that end before it starts.
        ancestors: list[int] = []
        # By address, since places share memory.
        writer: dict[int, int] = {}
        readers: defaultdict[int, list[int]] = defaultdict(list)

        def continue_after(numbers: Iterable[int]) -> int:
            nodes, covered = [], 0
            for number in sorted(numbers, reverse=True):
                if not covered >> number & 1:
                    nodes += ends[number]
                    covered |= ancestors[number] | 1 << number
            device.continue_from(nodes or start, stream)
            return covered

        for n, command in enumerate(commands):
            used, written = ({self.addresses[place] for place in places} for places in places_of(command))
            awaited = [writer[address] for address in used if address in writer]
            awaited += (reader for address in written for reader in readers.pop(address, ()))
            ancestors.append(continue_after(awaited))
            self._in_turn([command])
            ends.append(device.frontier(stream))
            writer |= dict.fromkeys(written, n)
            for address in used - written:
                readers[address].append(n)
        continue_after(range(len(commands)))

    def _in_turn(self, commands: Sequence[Command]) -> None:
        for command in commands:
            match command:
                case Launch() | Multiply() if self.seconds is not None:
                    start = partial(self._start, command)
                    self.seconds[command.kernel] += self.device.time(start, self.stream)
                case Launch() | Multiply():
                    self._start(command, self.stream)
                case Repetition(_, int(place), body, measured=Symbol() as size):
                    self.sizes[size] = self._read(place, np.int64)
                    self._in_turn(body)
                case Repetition(counter, condition, body):
                    for count in range(evaluate(counter.high, self.sizes) + 1):
                        if condition is not None and not self._read(condition):
                            break
                        self.sizes[counter] = count
                        self.sizes |= {symbol: evaluate(dim, self.sizes) for symbol, dim in command.sizes}
                        self._in_turn(body)
                case Either(condition, then, otherwise):
                    self._in_turn(then if self._read(condition) else otherwise)
                case BySize(size, choices):
                    value = evaluate(size, self.sizes)
                    self._in_turn(next(choice for limit, choice in choices if value <= limit))
                case Pipeline():
                    self._pipeline(command)

    def _pipeline(self, pipeline: Pipeline) -> None:
        dims = (pipeline.chunk.total, pipeline.chunk.steps.high, pipeline.length)
        total, room, length = (evaluate(dim, self.sizes) for dim in dims)
        if 2 * length <= room and self.device.is_capturing(self.stream):
            self._overlap(pipeline, total, length, -(-total // length) if room == total else room // length)
            return
        for number, first in enumerate(range(0, total, room)):
            self._enter(pipeline, number, first, min(room, total - first), place=0)
            for lane in pipeline.lanes:
                self._in_turn(lane)

    def _overlap(self, pipeline: Pipeline, total: int, length: int, places: int) -> None:
        """A lane waits for its own last chunk, for the lane before it, and for the place to be free."""
        device, lanes = self.device, range(len(pipeline.lanes))
        ends: dict[tuple[int, int], list[Any]] = {(-1, 0): device.frontier(self.stream)}
        for number, first in enumerate(range(0, total, length)):
            self._enter(pipeline, number, first, min(length, total - first), number % places * length)
            for lane in lanes:
                awaited = ((lane, number - 1), (lane - 1, number), (lane + 1, number - places))
                device.continue_from([node for key in awaited for node in ends.get(key, ())], self.stream)
                self._in_turn(pipeline.lanes[lane])
                ends[lane, number] = device.frontier(self.stream)

    def _enter(self, pipeline: Pipeline, number: int, first: int, steps: int, place: int) -> None:
        chunk = pipeline.chunk
        self.sizes |= {chunk.number: number, chunk.first: first, chunk.steps: steps, chunk.place: place}

    def _start(self, command: Launch | Multiply[int], stream: int) -> None:
        if start := self._multiply(command) if isinstance(command, Multiply) else self._launch(command):
            start(self.addresses, self.faults.address, stream)
            if self.started is not None:
                self.started.append(start)

    def _launch(self, command: Launch) -> Start | None:
        if (blocks := evaluate(command.blocks, self.sizes)) <= 0:
            return None
        is_aligned = not any(self.addresses[place] % _WIDEST_ACCESS for place in command.aligned)
        device, function, places = self.device, self.function(command, is_aligned), command.places
        sizes = [self.sizes[size] for size in command.sizes]
        return lambda addresses, fault, stream: device.launch(
            function, blocks, (fault, *map(addresses.__getitem__, places), *sizes), stream
        )

    def _multiply(self, command: Multiply[int]) -> Start | None:
        dims = (command.batch, command.rows, command.columns, command.depth)
        batch, rows, columns, depth = [evaluate(dim, self.sizes) for dim in dims]
        if min(batch, rows, columns) <= 0:
            return None
        a, i, operand = self._locate(command.operand, rows, depth)
        b, j, weights = self._locate(command.weights, columns, depth)
        c, k, result = self._locate(command.result, rows, columns)
        if result.transposed:
            a, i, operand, b, j, weights = b, j, weights, a, i, operand
        multiply = self.device.blas.prepared(Problem(batch, operand, weights, result, command.tf32))
        workspace = command.workspace
        return lambda at, _, stream: multiply((at[a] + i, at[b] + j, at[c] + k), at[workspace], stream)

    def _locate(self, matrix: Matrix[int], rows: int, columns: int) -> tuple[int, int, BlasMatrix]:
        """Its place, its offset there in bytes, and its layout."""
        dims = (matrix.offset, matrix.pitch, matrix.batch_stride)
        offset, pitch, batch_stride = [evaluate(dim, self.sizes) for dim in dims]
        itemsize = matrix.dtype.itemsize
        address = self.addresses[matrix.place] + offset * itemsize
        bits = address | pitch * itemsize | batch_stride * itemsize | FULL_ALIGNMENT
        shape = (columns, rows) if matrix.transposed else (rows, columns)
        layout = BlasMatrix(matrix.dtype, *shape, pitch, batch_stride, bits & -bits, matrix.transposed)
        return matrix.place, offset * itemsize, layout

    def _read(self, place: int, dtype: type[np.generic] = np.bool_) -> int:
        if self.device.is_capturing(self.stream):
            raise InputError("a model whose loops or branches depend on data cannot be captured in a graph")
        scalar = np.empty((), dtype)
        self.device.download(scalar, self.addresses[place], self.stream)
        self.device.wait(self.stream)
        self.faults.raise_any()
        return int(scalar)
