"""What LSTM, GRU and RNN do in TorchScript, which runs without Python: call torch's own ops.

TorchScript compiles torch.nn's `forward` for no subclass, and its hook for giving it another object leaves
that object in the user's model. So this is written in its subset of Python.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


class Scriptable(torch.nn.RNNBase):
    """A base class whose methods TorchScript compiles. Each gives y, h and c.

    A layer that has no c gives h again. Lists of states would be neater, but ONNX's exporter fails on them.
    """

    def _script_tensor(self, x: Tensor, h: Tensor | None, c: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        axis, is_batched = 0 if self.batch_first else 1, x.dim() != 2
        if not is_batched:
            x, h, c = x.unsqueeze(axis), _batched(h), _batched(c)
        y, h, c = self._script_op(x, None, h, c)
        if not is_batched:
            y, h, c = y.squeeze(axis), h.squeeze(1), c.squeeze(1)
        return y, h, c

    def _script_packed(
        self, x: PackedSequence, h: Tensor | None, c: Tensor | None
    ) -> tuple[PackedSequence, Tensor, Tensor]:
        data, sizes, order, back = x
        if h is not None and c is not None:
            h, c = permuted(h, order), permuted(c, order)
        y, h, c = self._script_op(data, sizes, h, c)
        return PackedSequence(y, sizes, order, back), permuted(h, back), permuted(c, back)

    def _script_op(
        self, x: Tensor, sizes: Tensor | None, h: Tensor | None, c: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        self.check_input(x, sizes)
        count, batch, shown = self.get_expected_hidden_size(x, sizes)
        h = x.new_zeros(count, batch, shown) if h is None else h
        self.check_hidden_size(h, (count, batch, shown))
        weights = self._flat_weights
        options = (self.bias, self.num_layers, self.dropout, self.training, self.bidirectional)
        if self.mode == "LSTM":
            c = x.new_zeros(count, batch, self.hidden_size) if c is None else c
            self.check_hidden_size(c, (count, batch, self.hidden_size))
            if sizes is None:
                y, h, c = torch.lstm(x, (h, c), weights, *options, self.batch_first)
            else:
                y, h, c = torch.lstm(x, sizes, (h, c), weights, *options)
            return y, h, c
        if sizes is None:
            if self.mode == "GRU":
                y, h = torch.gru(x, h, weights, *options, self.batch_first)
            elif self.mode == "RNN_TANH":
                y, h = torch.rnn_tanh(x, h, weights, *options, self.batch_first)
            else:
                y, h = torch.rnn_relu(x, h, weights, *options, self.batch_first)
        elif self.mode == "GRU":
            y, h = torch.gru(x, sizes, h, weights, *options)
        elif self.mode == "RNN_TANH":
            y, h = torch.rnn_tanh(x, sizes, h, weights, *options)
        else:
            y, h = torch.rnn_relu(x, sizes, h, weights, *options)
        return y, h, h


def permuted(state: Tensor, order: Tensor | None) -> Tensor:
    """A layer's state, with its rows in this order."""
    return state if order is None else state.index_select(1, order)


def _batched(state: Tensor | None) -> Tensor | None:
    return None if state is None else state.unsqueeze(1)
