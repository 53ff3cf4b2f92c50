"""What LSTM, GRU and RNN do in TorchScript, which runs without Python: call torch's own ops.

TorchScript compiles torch.nn's `forward` for no subclass, and its hook for giving it another object leaves
that object in the user's model. So this is written in its subset of Python.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


class Scriptable(torch.nn.RNNBase):
    """A base class whose methods TorchScript compiles. Their states are lists, which may be empty."""

    def _script_tensor(self, x: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        if x.dim() != 2:
            return self._script_op(x, None, states)
        axis = 0 if self.batch_first else 1
        y, states = self._script_op(x.unsqueeze(axis), None, [state.unsqueeze(1) for state in states])
        return y.squeeze(axis), [state.squeeze(1) for state in states]

    def _script_packed(self, x: PackedSequence, states: list[Tensor]) -> tuple[PackedSequence, list[Tensor]]:
        data, sizes, order, back = x
        y, states = self._script_op(data, sizes, permuted(states, order))
        return PackedSequence(y, sizes, order, back), permuted(states, back)

    def _script_op(
        self,
        x: Tensor,
        sizes: Tensor | None,
        states: list[Tensor],
    ) -> tuple[Tensor, list[Tensor]]:
        self.check_input(x, sizes)
        shape = self.get_expected_hidden_size(x, sizes)
        shapes = [shape, (shape[0], shape[1], self.hidden_size)] if self.mode == "LSTM" else [shape]
        if len(states) == 0:
            states = [x.new_zeros(each) for each in shapes]
        for n, each in enumerate(shapes):
            self.check_hidden_size(states[n], each)
        weights, h = self._flat_weights, states[0]
        options = (self.bias, self.num_layers, self.dropout, self.training, self.bidirectional)
        if self.mode == "LSTM":
            if sizes is None:
                y, h, c = torch.lstm(x, states, weights, *options, self.batch_first)
            else:
                y, h, c = torch.lstm(x, sizes, states, weights, *options)
            return y, [h, c]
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
        return y, [h]


def permuted(states: list[Tensor], order: Tensor | None) -> list[Tensor]:
    """The states of a layer, with their rows in this order."""
    if order is None:
        return states
    return [state.index_select(1, order) for state in states]
