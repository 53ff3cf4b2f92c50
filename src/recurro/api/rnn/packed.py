"""A layer's weights, as its kernels read them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from recurro.api.arrays import require_dict
from recurro.api.rnn.memory import CallMemory, Move, StridedArray, fixed_shape
from recurro.api.rnn.quantizing import quantized_weights
from recurro.api.rnn.short_way import ZEROS, ShortInference
from recurro.compiler.training.jobs import Job
from recurro.compiler.transfers import fill
from recurro.errors import InputError
from recurro.frontends.layers import LayerConfig
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ir.source import TensorInfo
from recurro.runtime.locks import CompileLock

#: The weights are followed by this many bytes of zero, and then by the byte that stands for zero in int8.
_ZEROS = 8


class PackedWeights:
    """A copy of a layer's weights, made by `RNN.pack`. Threads may share it.

    It reorders the weights once for each kernel that uses them.
    """

    def __init__(self, config: LayerConfig, weights: Mapping[str, Any], memory: CallMemory) -> None:
        self._specs, self._gpu = (config.weights, config.int8), memory.gpu
        floats = replace(config, int8=None) if config.int8 else config
        types = weight_types(floats)
        *self._plain, zeros = memory.new([*types, TensorType(DType.U8, (_ZEROS + 1,))], "weights")
        self._zero = zeros.array
        code = np.frombuffer(bytes([0] * _ZEROS + [config.int8.shift if config.int8 else 0]), np.uint8)
        fill("zeros", self._zero, code, memory.stream)
        given = zip(self._plain, weights_by_name("weights", weights, floats), types, strict=True)
        memory.move([Move(own, memory.read(what, array, type)) for own, (what, array), type in given])
        if config.int8:
            named = zip(floats.weights, self._plain, strict=True)
            plain = {x.name: memory.on_host(own.array) for x, own in named}
            self._plain = [memory.copy_of("weights", x) for x in quantized_weights(config, plain)]
        self._reordered: dict[object, list[StridedArray]] = {}
        self._lock = CompileLock()
        #: For each layer, shape of x, and whether a state is given: the way of the last such inference.
        self._short_ways: dict[object, ShortInference] = {}

    def __reduce__(self) -> NoReturn:
        raise TypeError("packed weights do not pickle: send the plain ones, and pack them again")

    def __repr__(self) -> str:
        return f"<recurro packed weights: {len(self._plain)} tensors>"

    def _suits(self, config: LayerConfig, gpu: int | None) -> bool:
        return (self._specs, self._gpu) == ((config.weights, config.int8), gpu)

    def _zeros(self, type: TensorType) -> StridedArray:
        shape, offset = fixed_shape(type), _ZEROS * (type.dtype is DType.U8)
        strides = (0,) * len(shape)
        if self._gpu is None:
            array = np.ndarray(shape, type.dtype.numpy, self._zero, offset, strides)
        else:
            array = self._zero.part(offset, type.dtype, shape)
        return StridedArray(ZEROS, array, type.dtype, shape, strides)

    def _for(self, job: Job, memory: CallMemory) -> Sequence[StridedArray]:
        """The weights as the job's setup reorders them, which are the job's last inputs."""
        if job.setup is None:
            return ()
        if job.setup.executable in self._reordered:
            return self._reordered[job.setup.executable]
        with self._lock:
            if job.setup.executable not in self._reordered:
                results = memory.new(job.setup.outputs)
                memory.run(job.setup, self._plain, results, None)
                self._reordered[job.setup.executable] = results
            return self._reordered[job.setup.executable]


def weights_by_name(what: str, given: Any, config: LayerConfig) -> list[tuple[str, Any]]:
    """For each weight in order: its name in messages, and its entry in `given`."""
    require_dict(what, given)
    names = [info.name for info in config.weights]
    if missing := [name for name in names if name not in given]:
        raise InputError(f"{what}: {missing[0]!r} is missing; the layer has {names!r:.400}")
    if len(given) > len(names):
        extra = next(name for name in given if name not in names)
        raise InputError(f"{what}: {extra!r:.80} is not among the layer's, which are {names!r:.400}")
    return [(f"{what}[{x.name!r}]", given[x.name]) for x in config.weights]


@functools.lru_cache(64)
def weight_types(config: LayerConfig) -> Sequence[TensorType]:
    return [type_of(info, 0, 0) for info in config.weights]


def type_of(info: TensorInfo, steps: int, batch: int) -> TensorType:
    sizes: dict[object, int] = {"T": steps, "B": batch}
    return TensorType(
        DType.of(info.dtype), tuple(d if isinstance(d, int) else sizes[d] for d in info.shape or ())
    )
