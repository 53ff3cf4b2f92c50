"""Recurrent layers for PyTorch, whose forward and backward passes recurro compiles."""

from recurro.torch.exporting import export
from recurro.torch.layers import GRU, LSTM, RNN
from recurro.torch.recurrent import Recurrent
from recurro.torch.replacing import replace

__all__ = ["GRU", "LSTM", "RNN", "Recurrent", "export", "replace"]
