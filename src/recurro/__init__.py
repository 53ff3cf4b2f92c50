"""recurro compiles recurrent neural networks into native code for CPUs and NVIDIA GPUs."""

from typing import TYPE_CHECKING, Any

from recurro.api.model import Model
from recurro.api.opening import compile, load
from recurro.api.stream import Stream
from recurro.errors import DeviceError, InputError, ModelError, PlanError, RecurroError, UnsupportedError

if TYPE_CHECKING:
    from recurro.api.graph.graph import Graph

__all__ = [
    "DeviceError",
    "Graph",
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


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """`Graph` needs the whole compiler, which a model with saved code starts without."""
        if name != "Graph":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from recurro.api.graph.graph import Graph

        return Graph
