"""Gives generated code the arrays of one call, on the host or on a GPU, with whatever strides they have."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from recurro.api.arrays import gpu_arrays, show_shape, stream_handle
from recurro.api.graph.buffers import BufferForm, opened
from recurro.compiler.options import Options
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.training.jobs import Job
from recurro.compiler.training.passes import Differentiation
from recurro.compiler.training.trainable import Trainable
from recurro.compiler.transfers import Overlaps, copied
from recurro.errors import InputError
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Node, TensorType, Value
from recurro.ir.source import Source, TensorInfo
from recurro.ir.strides import keeps_apart
from recurro.lower.arena import ALIGNMENT
from recurro.runtime.alignment import aligned_offsets

#: One program on a GPU copies up to this many arrays.
_MOST_MOVES = 12


class StridedArray(NamedTuple):
    """A NumPy array or a `DeviceArray` on the engine's device, which messages call `what`.

    `strides` count elements, and are None for row-major. The `array` of an output that is yet to be made is
    None.
    """

    what: str
    array: Any
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None

    @property
    def bytes(self) -> int:
        """The bytes from its first element to the end of its last."""
        if self.strides is None or 0 in self.shape:
            return math.prod(self.shape) * self.dtype.itemsize
        last = sum((n - 1) * by for n, by in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize


class Move(NamedTuple):
    """Copies or adds one array to another, and converts its dtype."""

    target: StridedArray
    source: StridedArray
    adds: bool = False


class CallMemory:
    """The arrays of one call of a layer.

    An array that cannot be used where it lies is copied. `finish` fills outputs that were written elsewhere.
    """

    def __init__(self, gpu: int | None, stream: Any) -> None:
        self.gpu, self.stream = gpu, stream_handle(stream)
        if gpu is None and self.stream is not None:
            raise InputError("stream: expected None, since the layer is not on a GPU")
        #: Whether the caller has given an array on the GPU, and so wants the results there.
        self.stays = False
        self._read, self._written = Overlaps[StridedArray](), Overlaps[StridedArray]()
        #: The outputs that are computed elsewhere, with their places in the job, and likewise the blocks.
        self._pending: list[tuple[StridedArray, int, bool]] = []
        self._blocks: list[Move] = []
        self._jobs: list[Job] = []

    def opened(self, what: str, given: Any, *, writable: bool = False) -> tuple[Any, BufferForm]:
        given = np.frombuffer(given, np.uint8) if isinstance(given, bytearray) else given
        return opened(what, given, self.stream, self.gpu is not None, writable=writable)

    def read(self, what: str, given: Any, type: TensorType) -> StridedArray:
        return self.read_opened(what, *self.opened(what, given), type)

    def read_opened(self, what: str, array: Any, form: BufferForm, type: TensorType) -> StridedArray:
        if (operand := self._in_place(what, array, form, type)) is None:
            return self.copy_of(what, array)
        self._read.add(array, operand.bytes, operand)
        return operand

    def outputs(
        self, given: Sequence[tuple[str, Any]], types: Sequence[TensorType], adding: int = 0
    ) -> list[StridedArray]:
        """Checks a job's first outputs, and gives what to compute them in. All inputs must have been `read`.

        The last `adding` results are added to what their outputs hold.
        """
        found = []
        for n, ((what, array), type) in enumerate(zip(given, types, strict=True)):
            adds, direct = n >= len(given) - adding, None
            if array is not None:
                own, direct = self._written_in(what, *self.opened(what, array, writable=True), type)
                if adds or direct is None:
                    self._pending.append((own, n, adds))
            found.append(
                StridedArray(what, None, type.dtype, fixed_shape(type)) if adds or not direct else direct
            )
        return found

    def block(self, what: str, given: Any, *, writable: bool, kept: bool = True) -> StridedArray:
        """Takes a buffer as plain bytes. One that is not `kept` is scratch, and is never copied to a GPU."""
        array, form = self.opened(what, given, writable=writable)
        if not form.is_contiguous or form.dtype.hasobject:
            raise InputError(
                f"{what}: expected contiguous memory, got shape {show_shape(form.shape)} with gaps"
            )
        type = TensorType(DType.U8, (form.size * form.dtype.itemsize,))
        if form.on_gpu:
            array = _view(array, 0, type)
        elif self.gpu is not None and not kept:
            raise InputError(f"{what}: expected memory on the GPU, got an array on the host")
        else:
            array = array.reshape(-1).view(np.uint8)
        form = BufferForm(array.dtype, array.shape, (1,), form.on_gpu)
        if not writable:
            self._written.add(array, form.size, StridedArray(what, array, DType.U8, array.shape))
            return self.read_opened(what, array, form, type)
        for other in self._read.met_by(array, form.size):
            raise InputError(f"{what}: it overlaps {other.what}")
        own, direct = self._written_in(what, array, form, type)
        if direct is None:
            (direct,) = self.new([type], what)
            self._blocks.append(Move(own, direct))
        return direct

    def parts(
        self, memory: Any, offsets: Sequence[int], types: Sequence[TensorType], what: str = ""
    ) -> list[StridedArray]:
        """Cuts an array of bytes into others."""
        pairs = zip(offsets, types, strict=True)
        return [StridedArray(what, _view(memory, at, x), x.dtype, fixed_shape(x)) for at, x in pairs]

    def new(self, types: Sequence[TensorType], what: str = "") -> list[StridedArray]:
        """Allocates arrays in one piece of the engine's device, each aligned as scratch memory is."""
        *offsets, size = offsets_of(types)
        if self.gpu is None:
            whole = np.empty(size + ALIGNMENT, np.uint8)
            whole = whole[-address_of(whole) % ALIGNMENT :]
        else:
            whole = gpu_arrays().empty_on_gpu(DType.U8, (size,), self.gpu, self.stream)
        return self.parts(whole, offsets, types, what)

    def copy_of(self, what: str, array: Any) -> StridedArray:
        """Copies an array from the host to the engine's device."""
        own = np.array(array, order="C")
        copy = own if self.gpu is None else copied(own, self.gpu, self.stream)
        return StridedArray(what, copy, DType.of(array.dtype), array.shape)

    def move(self, moves: Sequence[Move]) -> None:
        """Their arrays are on the engine's device."""
        if self.gpu is None:
            for target, source, adds in moves:
                if adds:
                    np.add(target.array, source.array, out=target.array)
                else:
                    np.copyto(target.array, source.array)
            return
        for some in (moves[n : n + _MOST_MOVES] for n in range(0, len(moves), _MOST_MOVES)):
            # A map on the GPU takes each element once, so it may store where it has loaded.
            inputs = [x for move in some for x in (move.source, move.target)[: 1 + move.adds]]
            kinds = tuple([(x.source.dtype, x.target.dtype, len(x.source.shape), x.adds) for x in some])
            targets = [move.target for move in some]
            shapes, strides = tuple([x.shape for x in inputs]), tuple([x.strides for x in inputs + targets])
            self.run(_mover(self.gpu, kinds).job("inference", shapes, strides), inputs, targets, None)

    def run(
        self,
        job: Job,
        inputs: Sequence[StridedArray],
        outputs: Sequence[StridedArray],
        scratch: StridedArray | None,
    ) -> list[Any]:
        """Gives the outputs' arrays. The engine makes those that are None, unless it is given `scratch`."""
        arrays, out = [x.array for x in inputs], [x.array for x in outputs]
        self._jobs.append(job)
        if scratch is None or scratch.shape[0] < job.scratch_size:
            return job.executable.run(arrays, job.sizes, out, self.stream)
        out = [
            self.new([type])[0].array if x is None else x for x, type in zip(out, job.outputs, strict=True)
        ]
        job.run(arrays, out, scratch.array, self.stream)
        return out

    def finish(self, results: Sequence[Any]) -> None:
        """Fills the outputs that were computed elsewhere, given the `results` of the job."""
        if not (self._blocks or self._pending):
            return
        moves = list(self._blocks)
        for own, n, adds in self._pending:
            moves.append(Move(own, StridedArray(own.what, results[n], own.dtype, own.shape), adds))
        if self.gpu is not None:
            self.move([x for x in moves if not isinstance(x.target.array, np.ndarray)])
            hosted = [x for x in moves if isinstance(x.target.array, np.ndarray)]
            moves = [x._replace(source=x.source._replace(array=self.on_host(x.source.array))) for x in hosted]
        CallMemory(None, None).move(moves)

    def result(self, array: Any) -> Any:
        """Gives the caller an array that the call made: on the GPU if the call had arrays there."""
        return array if self.stays else self.on_host(array)

    def on_host(self, array: Any) -> Any:
        """Waits for the work so far, and gives a row-major array of the engine's as a NumPy array."""
        if self.gpu is None:
            return array
        while self._jobs:
            self._jobs.pop().executable.synchronize()
        return array.to_host(self.stream)

    def _written_in(
        self, what: str, array: Any, form: BufferForm, type: TensorType
    ) -> tuple[StridedArray, StridedArray | None]:
        """Checks an output. Gives it, and gives it again if it can be computed where it lies."""
        target = self._in_place(what, array, form, type)
        own = target or StridedArray(what, array, type.dtype, form.shape)
        is_dense = target is not None and target.strides is None
        if not (is_dense or keeps_apart(form.shape, [abs(by) // form.dtype.itemsize for by in form.strides])):
            raise InputError(f"{what}: with the strides {form.strides}, its elements overlap")
        span = own.bytes
        # Outputs on a GPU may lie between one another's elements, which only their owner knows.
        for other in self._written.met_by(array, span):
            if not (form.on_gpu and (own.strides or other.strides)):
                raise InputError(f"{what}: it overlaps {other.what}")
        self._written.add(array, span, own)
        return own, None if self._read.met_by(array, span) else target

    def _in_place(self, what: str, array: Any, form: BufferForm, type: TensorType) -> StridedArray | None:
        if form.dtype != type.dtype.numpy:
            raise InputError(f"{what}: expected dtype {type.dtype}, got {form.dtype}")
        if form.shape != type.shape:
            raise InputError(f"{what}: expected shape {list(type.shape)}, got {show_shape(form.shape)}")
        is_forward, strides = _strides_of(form)
        if form.on_gpu and not is_forward:
            raise InputError(f"{what}: expected no negative stride on a GPU, got {form.strides}")
        self.stays |= form.on_gpu
        if not form.on_gpu and (self.gpu is not None or not is_forward):
            return None
        return StridedArray(what, array, type.dtype, form.shape, strides)


@functools.lru_cache(1024)
def _strides_of(form: BufferForm) -> tuple[bool, tuple[int, ...] | None]:
    """Whether no stride that counts is negative, and the strides in elements unless they are row-major."""
    is_forward = all(by >= 0 or size < 2 for size, by in zip(form.shape, form.strides, strict=True))
    return is_forward, None if form.is_contiguous else tuple(by // form.dtype.itemsize for by in form.strides)


def _view(memory: Any, offset: int, type: TensorType) -> Any:
    if isinstance(memory, np.ndarray):
        return np.ndarray(fixed_shape(type), type.dtype.numpy, memory, offset)
    return memory.part(offset, type.dtype, type.shape)


def offsets_of(types: Sequence[TensorType]) -> list[int]:
    """Where arrays start that lie one after another, and where the last one ends."""
    sizes = [math.prod(fixed_shape(type)) * type.dtype.itemsize for type in types]
    return aligned_offsets(sizes, ALIGNMENT)


def address_of(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.address)


def fixed_shape(type: TensorType) -> tuple[int, ...]:
    """The shape of a type that has no symbols."""
    return cast("tuple[int, ...]", type.shape)


@functools.cache
def _mover(gpu: int, kinds: tuple[tuple[DType, DType, int, bool], ...]) -> Trainable:
    """The program for some moves on a GPU. Each kind is the two dtypes, the rank and whether it adds."""
    inputs: dict[Value, TensorInfo] = {}
    outputs: dict[Value, TensorInfo] = {}
    nodes = []
    for n, (source, target, rank, adds) in enumerate(kinds):
        dims, given, held = tuple(f"d{n}_{axis}" for axis in range(rank)), Value(), Value()
        inputs[given] = TensorInfo(f"source{n}", source.numpy, dims)
        nodes.append(Node("cast", (given,), (Value(),), {"to": target}))
        if adds:
            inputs[held] = TensorInfo(f"held{n}", target.numpy, dims)
            nodes.append(Node("add", (*nodes[-1].outputs, held), (Value(),)))
        outputs[nodes[-1].outputs[0]] = TensorInfo(f"target{n}", target.numpy, dims)
    graph = IRGraph(tuple(inputs), tuple(nodes), tuple(outputs))
    store = CodeStore(Options(f"cuda:{gpu}"), f"move {kinds}")
    return Trainable(
        Source(graph, tuple(inputs.values()), tuple(outputs.values())), Differentiation(()), store
    )
