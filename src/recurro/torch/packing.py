"""Takes a PackedSequence to a padded tensor with lengths, and results back."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import PackedSequence


class Padded:
    """A PackedSequence as `data`, which is padded with zeros, and `lengths`.

    Its rows are in the batch's own order, so states need no sorting, unless it `keeps_sorted`.
    `torch.compile` cannot read a size from data, so it takes the batch from an order or the `states`.
    """

    def __init__(
        self,
        sequence: PackedSequence,
        batch_first: bool,
        states: Sequence[torch.Tensor] = (),
        keeps_sorted: bool = False,
    ) -> None:
        self._sequence = sequence
        data, sizes, order, back = sequence
        if not torch.compiler.is_compiling() or (back is None and not states):
            batch = int(sizes[0])
        else:
            batch = states[0].shape[-2] if back is None else back.shape[0]
            torch._assert_async(sizes[0] == batch, "the PackedSequence has another batch than its state")
        #: How many steps all the rows have together.
        self.count = data.shape[0]
        steps, sizes = sizes.shape[0], _moved(sizes, data.device)
        times = torch.repeat_interleave(sizes, output_size=self.count)
        rows = torch.arange(self.count, device=data.device) - (sizes.cumsum(0) - sizes)[times]
        self.lengths = (torch.arange(batch, device=data.device) < sizes.unsqueeze(1)).sum(0)
        if back is not None and not keeps_sorted:
            rows, self.lengths = (back.argsort() if order is None else order)[rows], self.lengths[back]
        self._places = rows * steps + times if batch_first else times * batch + rows
        self._shape = (batch, steps) if batch_first else (steps, batch)
        self.data = self.spread(data)

    def spread(self, data: torch.Tensor) -> torch.Tensor:
        """Pads a tensor that is laid out as the sequence's data."""
        flat = data.new_zeros(self._shape[0] * self._shape[1], *data.shape[1:])
        return flat.index_copy_(0, self._places, data).unflatten(0, self._shape)

    def packed(self, padded: torch.Tensor) -> PackedSequence:
        return PackedSequence(padded.flatten(0, 1).index_select(0, self._places), *self._sequence[1:])


def is_regular(sequence: PackedSequence) -> bool:
    """Whether its batch sizes never grow, and add up to its data. One made by hand may hold anything."""
    sizes = sequence.batch_sizes
    if sizes.dtype != torch.int64 or sizes.ndim != 1 or sizes.shape[0] == 0:
        return False
    if torch.compiler.is_compiling():
        torch._assert_async((sizes.diff() <= 0).all(), "the batch sizes of a PackedSequence must not grow")
        return True
    listed = sizes.tolist()
    return listed == sorted(listed, reverse=True) and listed[-1] >= 0 and sum(listed) == len(sequence.data)


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from pinned memory waits for nothing, so a CUDA graph can hold it."""
    if device.type == "cuda" and not torch.compiler.is_compiling():
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
