"""recurro compiles recurrent neural networks into native code for CPUs and NVIDIA GPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from recurro.api.model import Model
from recurro.api.opening import compile, load
from recurro.errors import DeviceError, InputError, ModelError, PlanError, RecurroError, UnsupportedError

if TYPE_CHECKING:
    from recurro.api.graph.graph import Graph
    from recurro.api.rnn.rnn import RNN
    from recurro.api.streaming.pool import Pool
    from recurro.api.streaming.stream import Stream
    from recurro.quantization.quantizer import quantize
    from recurro.session.options import ExecutionMode, GraphOptimizationLevel, RunOptions, SessionOptions
    from recurro.session.patch import patch_onnxruntime
    from recurro.session.providers import get_available_providers, get_device
    from recurro.session.session import InferenceSession, set_default_logger_severity

    __version__: str

__all__ = [
    "RNN",
    "DeviceError",
    "ExecutionMode",
    "Graph",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InputError",
    "Model",
    "ModelError",
    "PlanError",
    "Pool",
    "RecurroError",
    "RunOptions",
    "SessionOptions",
    "Stream",
    "UnsupportedError",
    "compile",
    "get_available_providers",
    "get_device",
    "load",
    "patch_onnxruntime",
    "quantize",
    "set_default_logger_severity",
]

#: Where the names lie that are imported when first used, so that a model with saved code starts without them.
_LATE = {
    "RNN": "api.rnn.rnn",
    "Graph": "api.graph.graph",
    "Pool": "api.streaming.pool",
    "Stream": "api.streaming.stream",
    "quantize": "quantization.quantizer",
    "ExecutionMode": "session.options",
    "GraphOptimizationLevel": "session.options",
    "RunOptions": "session.options",
    "SessionOptions": "session.options",
    "patch_onnxruntime": "session.patch",
    "get_available_providers": "session.providers",
    "get_device": "session.providers",
    "InferenceSession": "session.session",
    "set_default_logger_severity": "session.session",
}


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name not in _LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LATE[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
