"""Recurrent layers for PyTorch, whose forward and backward passes recurro compiles."""

from importlib.metadata import EntryPoint

from torch._dynamo.backends.registry import _BACKENDS

from recurro.torch.exporting import export
from recurro.torch.layers import GRU, LSTM, RNN
from recurro.torch.recurrent import Recurrent
from recurro.torch.replacing import replace

__all__ = ["GRU", "LSTM", "RNN", "Recurrent", "export", "replace"]

# An install declares this entry point too, for programs that do not import recurro. A checkout has none.
_BACKENDS.setdefault("recurro", EntryPoint("recurro", "recurro.torch.backend.compiling:compile_graph", ""))
