"""cuDNN's recurrent layer called directly, since torch does not always pick its fastest algorithm."""

import ctypes
import functools
from typing import Any

import torch

from problems.layers import LayerProblem, Tensors

# The values of cudnn_graph.h's and cudnn_adv.h's enums.
ALGORITHMS = {"standard": 0, "persist_static": 1, "persist_dynamic": 2, "small_h": 3}
CELL_MODES = {"lstm": 2, "gru": 3}
DATA_TYPES = {"float32": 0, "float16": 2}
MATH_TYPES = {"float32": 3, "float16": 1}  # FMA_MATH, which rules out tf32, and TENSOR_OP_MATH
DOUBLE_BIAS, UNIDIRECTIONAL, LINEAR_INPUT, PADDED_IO_DISABLED = 2, 0, 0, 0
SEQ_MAJOR_PACKED, INFERENCE = 1, 0


class CudnnError(Exception):
    pass


class CudnnLayer:
    """One algorithm, set up for one problem and bound to its feeds. Its descriptors are never freed."""

    def __init__(self, problem: LayerProblem, algorithm: str, feeds: Tensors) -> None:
        self._problem, self._feeds = problem, feeds
        self._rnn = _rnn_descriptor(problem, algorithm)
        steps, batch, hidden = problem.steps, problem.batch, problem.hidden
        data_type = DATA_TYPES[problem.dtype]

        self._sequence, self._state = _create("RNNDataDescriptor"), _create("TensorDescriptor")
        layout = (data_type, SEQ_MAJOR_PACKED, steps, batch, hidden, _ints(*[steps] * batch))
        _call("SetRNNDataDescriptor", self._sequence, *layout, None)
        dims, strides = _ints(1, batch, hidden), _ints(batch * hidden, hidden, 1)
        _call("SetTensorNdDescriptor", self._state, data_type, 3, dims, strides)

        work_size, reserve_size = ctypes.c_size_t(), ctypes.c_size_t()
        sizes = (ctypes.byref(work_size), ctypes.byref(reserve_size))
        _call("GetRNNTempSpaceSizes", _handle(), self._rnn, INFERENCE, self._sequence, *sizes)
        self._work = torch.empty(work_size.value, dtype=torch.uint8, device="cuda")
        self._lengths = torch.full((batch,), steps, dtype=torch.int32, device="cuda")
        self._weights = self._packed_weights()
        self._outputs = {name: feeds["X"].new_empty(shape) for name, shape in problem.output_shapes.items()}

    def forward(self) -> Tensors:
        feeds, outputs = self._feeds, self._outputs
        _call("SetStream", _handle(), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
        _call(
            "RNNForward",
            *(_handle(), self._rnn, INFERENCE, self._lengths),
            *(self._sequence, feeds["X"], self._sequence, outputs["Y"]),
            *(self._state, feeds["initial_h"], outputs["Y_h"]),
            *(self._state, feeds.get("initial_c"), outputs.get("Y_c")),
            *_sized(self._weights),
            *_sized(self._work),
            *(ctypes.c_size_t(0), None),
        )
        return outputs

    def _packed_weights(self) -> Any:
        """cuDNN numbers its matrices as torch orders them: the input's gates, then the state's."""
        size = ctypes.c_size_t()
        _call("GetRNNWeightSpaceSize", _handle(), self._rnn, ctypes.byref(size))
        space = torch.zeros(size.value, dtype=torch.uint8, device="cuda")
        w, r, w_bias, r_bias = (
            p.chunk(self._problem.gates) for p in self._problem.module("cuda").parameters()
        )
        descriptors = _create("TensorDescriptor"), _create("TensorDescriptor")
        for index, parts in enumerate(zip(w + r, w_bias + r_bias, strict=True)):
            addresses = ctypes.c_void_p(), ctypes.c_void_p()
            places = (descriptors[0], ctypes.byref(addresses[0]), descriptors[1], ctypes.byref(addresses[1]))
            _call("GetRNNWeightParams", _handle(), self._rnn, 0, *_sized(space), index, *places)
            for address, part in zip(addresses, parts, strict=True):
                start = address.value - space.data_ptr()
                space[start : start + part.nbytes] = part.flatten().view(torch.uint8)
        return space


def _rnn_descriptor(problem: LayerProblem, algorithm: str) -> ctypes.c_void_p:
    dropout, rnn = _create("DropoutDescriptor"), _create("RNNDescriptor")
    no_dropout = (ctypes.c_float(0), None, ctypes.c_size_t(0), ctypes.c_ulonglong(0))
    _call("SetDropoutDescriptor", dropout, _handle(), *no_dropout)
    _call(
        "SetRNNDescriptor_v8",
        *(rnn, ALGORITHMS[algorithm], CELL_MODES[problem.cell], DOUBLE_BIAS, UNIDIRECTIONAL, LINEAR_INPUT),
        *(DATA_TYPES[problem.dtype], DATA_TYPES["float32"], MATH_TYPES[problem.dtype]),
        *(problem.hidden, problem.hidden, problem.hidden, 1, dropout, PADDED_IO_DISABLED),
    )
    if algorithm == "persist_dynamic":
        _call("BuildRNNDynamic", _handle(), rnn, problem.batch)
    return rnn


@functools.cache
def _library() -> ctypes.CDLL:
    torch.backends.cudnn.version()  # loads torch's own copy, which the bare name then finds
    return ctypes.CDLL("libcudnn.so.9")


@functools.cache
def _handle() -> ctypes.c_void_p:
    return _create("")


def _call(function: str, *arguments: Any) -> None:
    raw = [ctypes.c_void_p(a.data_ptr()) if isinstance(a, torch.Tensor) else a for a in arguments]
    if status := getattr(_library(), f"cudnn{function}")(*raw):
        raise CudnnError(f"cudnn{function} returned status {status}")


def _create(kind: str) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _call(f"Create{kind}", ctypes.byref(handle))
    return handle


def _ints(*values: int) -> Any:
    return (ctypes.c_int * len(values))(*values)


def _sized(buffer: Any) -> tuple[ctypes.c_size_t, Any]:
    return ctypes.c_size_t(buffer.nbytes), buffer
