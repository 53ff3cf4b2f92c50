"""A layer's weights, as its kernels read them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from recurro.api.arrays import require_dict
from recurro.api.rnn.memory import CallMemory, StridedArray, fixed_shape
from recurro.api.rnn.quantizing import quantized_weights
from recurro.compiler.variants.jobs import Job
from recurro.errors import InputError
from recurro.frontends.layers import LayerConfig
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ir.source import TensorInfo
from recurro.runtime.locks import CompileLock


class PackedWeights:
    """A copy of a layer's weights, made by `RNN.pack`. Threads may share it.

    It reorders the weights once for each kernel that uses them.
    """

    def __init__(self, config: LayerConfig, weights: Mapping[str, Any], memory: CallMemory) -> None:
        self._specs, self._gpu = (config.weights, config.int8), memory.gpu
        floats = replace(config, int8=None)
        self._plain = []
        for what, array, type in weights_by_name("weights", weights, floats):
            self._plain.append(memory.new(type, what))
            memory.assign(self._plain[-1], memory.read(what, array, type))
        if config.int8:
            plain = {x.name: memory.on_host(own) for x, own in zip(floats.weights, self._plain, strict=True)}
            self._plain = [memory.copy_of("weights", x) for x in quantized_weights(config, plain)]
        self._zero = memory.copy_of("zeros", np.zeros(8, np.uint8))
        self._coded_zero = config.int8 and memory.copy_of("zeros", np.full(8, config.int8.shift, np.uint8))
        self._reordered: dict[object, list[StridedArray]] = {}
        self._lock = CompileLock()

    def __reduce__(self) -> NoReturn:
        raise TypeError("packed weights do not pickle: send the plain ones, and pack them again")

    def __repr__(self) -> str:
        return f"<recurro packed weights: {len(self._plain)} tensors>"

    def _suits(self, config: LayerConfig, gpu: int | None) -> bool:
        return (self._specs, self._gpu) == ((config.weights, config.int8), gpu)

    def _zeros(self, type: TensorType, memory: CallMemory) -> StridedArray:
        zero = self._coded_zero if self._coded_zero and type.dtype is DType.U8 else self._zero
        one = memory.part(zero, 0, TensorType(type.dtype, ()))
        shape = fixed_shape(type)
        array = np.broadcast_to(one.array, shape) if memory.gpu is None else one.array
        return StridedArray("zeros", array, type.dtype, shape, (0,) * len(shape))

    def _for(self, job: Job, memory: CallMemory) -> Sequence[StridedArray]:
        """The weights as the job's setup reorders them, which are the job's last inputs."""
        if job.setup is None:
            return ()
        if job.setup.executable in self._reordered:
            return self._reordered[job.setup.executable]
        with self._lock:
            if job.setup.executable not in self._reordered:
                results = [memory.new(type) for type in job.setup.outputs]
                memory.run(job.setup, self._plain, results, None)
                self._reordered[job.setup.executable] = results
            return self._reordered[job.setup.executable]


def weights_by_name(what: str, given: Any, config: LayerConfig) -> list[tuple[str, Any, TensorType]]:
    """For each weight in order: its name in messages, its entry in `given`, and its type."""
    require_dict(what, given)
    names = [info.name for info in config.weights]
    if missing := [name for name in names if name not in given]:
        raise InputError(f"{what}: {missing[0]!r} is missing; the layer has {names!r:.400}")
    if extra := [name for name in given if name not in names]:
        raise InputError(f"{what}: {extra[0]!r:.80} is not among the layer's, which are {names!r:.400}")
    return [(f"{what}[{x.name!r}]", given[x.name], type_of(x, 0, 0)) for x in config.weights]


def type_of(info: TensorInfo, steps: int, batch: int) -> TensorType:
    sizes: dict[object, int] = {"T": steps, "B": batch}
    return TensorType(
        DType.of(info.dtype), tuple(d if isinstance(d, int) else sizes[d] for d in info.shape or ())
    )
