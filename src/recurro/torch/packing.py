"""Takes a PackedSequence to a padded tensor with lengths, and results back."""

import torch
from torch.nn.utils.rnn import PackedSequence


class Padded:
    """Its rows are in the batch's own order, so states need no sorting."""

    def __init__(self, sequence: PackedSequence, batch_first: bool) -> None:
        data, sizes, order, inverse = self._sequence = sequence
        steps, batch = len(sizes), int(sizes[0])
        inside = torch.arange(batch, device="cpu") < sizes.unsqueeze(1)
        times, rows = inside.nonzero().to(data.device).unbind(1)
        rows = rows if order is None else order[rows]
        lengths = inside.sum(0).to(data.device)
        self.lengths = lengths if inverse is None else lengths[inverse]
        self._places = rows * steps + times if batch_first else times * batch + rows
        flat = data.new_zeros(steps * batch, *data.shape[1:]).index_copy_(0, self._places, data)
        self.data = flat.unflatten(0, (batch, steps) if batch_first else (steps, batch))

    def packed(self, padded: torch.Tensor) -> PackedSequence:
        return PackedSequence(padded.flatten(0, 1).index_select(0, self._places), *self._sequence[1:])
