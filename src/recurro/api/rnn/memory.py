"""Gives generated code the arrays of one call, on the host or on a GPU, with whatever strides they have."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recurro.api.arrays import show_shape, stream_handle
from recurro.api.graph.buffers import BufferForm, opened
from recurro.compiler.options import Options
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.transfers import copied, overlap
from recurro.compiler.variants.jobs import Job
from recurro.compiler.variants.passes import Differentiation
from recurro.compiler.variants.training import Trainable
from recurro.errors import InputError
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Node, TensorType, Value
from recurro.ir.source import Source, TensorInfo
from recurro.ir.strides import keeps_apart
from recurro.lower.arena import ALIGNMENT


class StridedArray(NamedTuple):
    """A NumPy array or a `DeviceArray` on the engine's device, which messages call `what`.

    `strides` count elements, and are None for row-major.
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

    def meets(self, other: "StridedArray") -> bool:
        return overlap(self.array, other.array, (self.bytes, other.bytes))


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
        self._read: list[StridedArray] = []
        self._written: list[StridedArray] = []
        self._pending: list[tuple[StridedArray, StridedArray, bool]] = []
        self._jobs: list[Job] = []

    def opened(self, what: str, given: Any, *, writable: bool = False) -> tuple[Any, BufferForm]:
        given = np.frombuffer(given, np.uint8) if isinstance(given, bytearray) else given
        return opened(what, given, self.stream, self.gpu is not None, writable=writable)

    def read(self, what: str, given: Any, type: TensorType) -> StridedArray:
        array, form = self.opened(what, given)
        operand = self._in_place(what, array, form, type)
        self._read.append(self.copy_of(what, array) if operand is None else operand)
        return self._read[-1]

    def written(self, what: str, given: Any, type: TensorType, *, adds: bool = False) -> StridedArray:
        """Checks an output, and gives the array to compute it in. All inputs must have been `read` before.

        If it `adds`, the result is added to what the output holds.
        """
        array, form = self.opened(what, given, writable=True)
        target = self._in_place(what, array, form, type)
        if not keeps_apart(form.shape, [abs(by) // form.dtype.itemsize for by in form.strides]):
            raise InputError(f"{what}: with the strides {form.strides}, its elements overlap")
        own = target or StridedArray(what, array, type.dtype, form.shape)
        # Outputs on a GPU may lie between one another's elements, which only their owner knows.
        for other in self._written:
            if own.meets(other) and not (form.on_gpu and (own.strides or other.strides)):
                raise InputError(f"{what}: it overlaps {other.what}")
        self._written.append(own)
        if target is not None and not adds and not any(map(target.meets, self._read)):
            return target
        result = self.new(type, what)
        self._pending.append((own, result, adds))
        return result

    def block(self, what: str, given: Any, *, writable: bool, kept: bool = True) -> StridedArray:
        """Takes a buffer as plain bytes. One that is not `kept` is scratch, and is never copied to a GPU."""
        array, form = self.opened(what, given, writable=writable)
        if not form.is_contiguous or form.dtype.hasobject:
            raise InputError(
                f"{what}: expected contiguous memory, got shape {show_shape(form.shape)} with gaps"
            )
        type = TensorType(DType.U8, (form.size * form.dtype.itemsize,))
        if form.on_gpu:
            array = self._view(array, 0, type)
        elif self.gpu is not None and not kept:
            raise InputError(f"{what}: expected memory on the GPU, got an array on the host")
        else:
            array = array.reshape(-1).view(np.uint8)
        own = StridedArray(what, array, DType.U8, array.shape)
        if writable and (other := next(filter(own.meets, self._read), None)):
            raise InputError(f"{what}: it overlaps {other.what}")
        block = self.written(what, array, type) if writable else self.read(what, array, type)
        self._written += [] if writable else [own]
        return block

    def part(self, block: StridedArray, offset: int, type: TensorType, what: str = "") -> StridedArray:
        return StridedArray(what, self._view(block.array, offset, type), type.dtype, fixed_shape(type))

    def new(self, type: TensorType, what: str = "") -> StridedArray:
        """Allocates an array on the engine's device, aligned as scratch memory is."""
        shape = fixed_shape(type)
        if self.gpu is None:
            raw = np.empty(math.prod(shape) * type.dtype.itemsize + ALIGNMENT, np.uint8)
            return StridedArray(what, self._view(raw, -address_of(raw) % ALIGNMENT, type), type.dtype, shape)
        from recurro.runtime.cuda.arrays import empty_on_gpu

        return StridedArray(what, empty_on_gpu(type.dtype, shape, self.gpu, self.stream), type.dtype, shape)

    def copy_of(self, what: str, array: Any) -> StridedArray:
        """Copies an array from the host to the engine's device."""
        own = np.array(array, order="C")
        copy = own if self.gpu is None else copied(own, self.gpu, self.stream)
        return StridedArray(what, copy, DType.of(array.dtype), array.shape)

    def assign(self, target: StridedArray, source: StridedArray, *, adds: bool = False) -> None:
        """Copies or adds one array on the engine's device to another, converting its dtype."""
        if self.gpu is None:
            if adds:
                np.add(target.array, source.array, out=target.array)
            else:
                np.copyto(target.array, source.array)
            return
        # A map on the GPU takes each element once, so it may store where it has loaded.
        inputs = [source, *[target] * adds]
        mover = _mover(self.gpu, source.dtype, target.dtype, len(source.shape), adds)
        job = mover.job(
            "inference", tuple(x.shape for x in inputs), tuple(x.strides for x in (*inputs, target))
        )
        self.run(job, inputs, [target], None)

    def run(
        self,
        job: Job,
        inputs: Sequence[StridedArray],
        outputs: Sequence[StridedArray],
        scratch: StridedArray | None,
    ) -> None:
        if scratch is None or scratch.shape[0] < job.scratch_size:
            has_none = outputs and not job.scratch_size
            scratch = outputs[0] if has_none else self.new(TensorType(DType.U8, (job.scratch_size,)))
        job.run([x.array for x in inputs], [x.array for x in outputs], scratch.array, self.stream)
        self._jobs.append(job)

    def finish(self) -> None:
        for target, source, adds in self._pending:
            self._fill(target, source, adds)

    def result(self, operand: StridedArray) -> Any:
        """Gives the caller an array that `new` made: on the GPU if the call had arrays there."""
        return operand.array if self.stays else self.on_host(operand)

    def on_host(self, operand: StridedArray) -> Any:
        """Waits for the work so far, and gives an array that `new` made as a NumPy array."""
        if self.gpu is None:
            return operand.array
        while self._jobs:
            self._jobs.pop().executable.synchronize()
        return operand.array.to_host(self.stream)

    def _in_place(self, what: str, array: Any, form: BufferForm, type: TensorType) -> StridedArray | None:
        if form.dtype != type.dtype.numpy:
            raise InputError(f"{what}: expected dtype {type.dtype}, got {form.dtype}")
        if form.shape != type.shape:
            raise InputError(f"{what}: expected shape {list(type.shape)}, got {show_shape(form.shape)}")
        is_forward = all(by >= 0 or size < 2 for size, by in zip(form.shape, form.strides, strict=True))
        if form.on_gpu and not is_forward:
            raise InputError(f"{what}: expected no negative stride on a GPU, got {form.strides}")
        self.stays |= form.on_gpu
        if not form.on_gpu and (self.gpu is not None or not is_forward):
            return None
        strides = None if form.is_contiguous else tuple(by // form.dtype.itemsize for by in form.strides)
        return StridedArray(what, array, type.dtype, form.shape, strides)

    def _fill(self, target: StridedArray, source: StridedArray, adds: bool) -> None:
        if self.gpu is not None and isinstance(target.array, np.ndarray):
            CallMemory(None, None).assign(target, source._replace(array=self.on_host(source)), adds=adds)
        else:
            self.assign(target, source, adds=adds)

    def _view(self, array: Any, offset: int, type: TensorType) -> Any:
        shape = fixed_shape(type)
        if isinstance(array, np.ndarray):
            end = offset + math.prod(shape) * type.dtype.itemsize
            return array[offset:end].view(type.dtype.numpy).reshape(shape)
        return array.part(offset, type.dtype, shape)


def address_of(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.address)


def fixed_shape(type: TensorType) -> tuple[int, ...]:
    """The shape of a type that has no symbols."""
    return tuple(size for size in type.shape if isinstance(size, int))


@functools.cache
def _mover(gpu: int, source: DType, target: DType, rank: int, adds: bool) -> Trainable:
    """The program that copies or adds one strided array to another on a GPU."""
    dims = tuple(f"d{axis}" for axis in range(rank))
    inputs = tuple(Value() for _ in range(1 + adds))
    nodes = [Node("cast", inputs[:1], (Value(),), {"to": target})]
    nodes += [Node("add", (nodes[0].outputs[0], inputs[-1]), (Value(),))] if adds else []
    infos = (TensorInfo("source", source.numpy, dims), TensorInfo("target", target.numpy, dims))
    graph = IRGraph(inputs, tuple(nodes), nodes[-1].outputs)
    store = CodeStore(Options(f"cuda:{gpu}"), f"move {source} {target} {rank} {adds}")
    return Trainable(Source(graph, infos[: len(inputs)], infos[1:]), Differentiation(()), store)
