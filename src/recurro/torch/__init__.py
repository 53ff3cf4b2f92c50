"""Recurrent layers for PyTorch, whose forward and backward passes recurro compiles."""

from recurro.torch.exporting import export
from recurro.torch.layers import GRU, LSTM, RNN, replace
from recurro.torch.recurrent import Recurrent

__all__ = ["GRU", "LSTM", "RNN", "Recurrent", "export", "replace"]
