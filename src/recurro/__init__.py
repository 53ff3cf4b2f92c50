"""recurro compiles recurrent neural networks into native code for CPUs and NVIDIA GPUs."""

from recurro.api.model import Model
from recurro.api.opening import compile, load
from recurro.api.stream import Stream
from recurro.errors import DeviceError, InputError, ModelError, PlanError, RecurroError, UnsupportedError

__all__ = [
    "DeviceError",
    "InputError",
    "Model",
    "ModelError",
    "PlanError",
    "RecurroError",
    "Stream",
    "UnsupportedError",
    "compile",
    "load",
]
