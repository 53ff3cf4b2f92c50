"""Takes a PackedSequence to a padded tensor with lengths, and results back."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import PackedSequence


class Padded:
    """Its rows are in the batch's own order, so states need no sorting.

    `torch.compile` cannot read a size from data, so it takes the batch from the order or the `states`.
    """

    def __init__(
        self, sequence: PackedSequence, batch_first: bool, states: Sequence[torch.Tensor] = ()
    ) -> None:
        self._sequence = sequence
        data, sizes, order = sequence.data, sequence.batch_sizes, sequence.sorted_indices
        if order is not None:
            batch = order.shape[0]
        elif states and torch.compiler.is_compiling():
            batch = states[0].shape[-2]
            torch._assert_async(sizes[0] == batch, "the state and the PackedSequence differ in their batch")
        else:
            batch = int(sizes[0])
        steps, sizes = sizes.shape[0], _moved(sizes, data.device)
        times = torch.repeat_interleave(sizes, output_size=data.shape[0])
        rows = torch.arange(data.shape[0], device=data.device) - (sizes.cumsum(0) - sizes)[times]
        lengths = (torch.arange(batch, device=data.device) < sizes.unsqueeze(1)).sum(0)
        rows = rows if order is None else order[rows]
        self.lengths = lengths if order is None else lengths[sequence.unsorted_indices]
        self._places = rows * steps + times if batch_first else times * batch + rows
        flat = data.new_zeros(steps * batch, *data.shape[1:]).index_copy_(0, self._places, data)
        self.data = flat.unflatten(0, (batch, steps) if batch_first else (steps, batch))

    def packed(self, padded: torch.Tensor) -> PackedSequence:
        return PackedSequence(padded.flatten(0, 1).index_select(0, self._places), *self._sequence[1:])


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from pinned memory waits for nothing, so a CUDA graph can hold it."""
    if device.type == "cuda" and not torch.compiler.is_compiling():
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
