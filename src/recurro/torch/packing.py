"""Lays out the data of a PackedSequence as the kernels take it, and takes results back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


class Arrangement(NamedTuple):
    """Puts each entry of a sequence at its place among two leading axes. Without `places`, none moves.

    `tables` tell the kernels where the rows are.
    """

    sequence: PackedSequence
    batch: int
    shape: tuple[int, int]
    places: Tensor | None = None
    tables: tuple[Tensor, ...] = ()

    def spread(self, data: Tensor) -> Tensor:
        """Arranges a tensor that is laid out as the sequence's data. Places without an entry get zeros."""
        size = self.shape[0] * self.shape[1]
        if self.places is not None and size == data.shape[0] and data.is_cpu:
            # This copies whole rows, where `index_copy_` takes an element at a time.
            entries = torch.arange(size, device=data.device)
            data = data.index_select(0, entries.index_copy(0, self.places, entries))
        elif self.places is not None:
            new = data.new_empty if size == data.shape[0] else data.new_zeros
            data = new(size, *data.shape[1:]).index_copy_(0, self.places, data)
        return data.unflatten(0, self.shape)

    def packed(self, arranged: Tensor) -> PackedSequence:
        data = arranged.flatten(0, 1)
        return PackedSequence(
            data if self.places is None else data.index_select(0, self.places), *self.sequence[1:]
        )


def padded(sequence: PackedSequence, batch_first: bool) -> Arrangement:
    """Pads the rows, in the batch's own order. The one table has their lengths."""
    _, sizes, order, back = sequence
    steps, batch = sizes.shape[0], _batch_of(sequence, ())
    (starts, lengths), entries = _end_to_end(sequence, batch)
    rows = torch.searchsorted(-starts, -entries)
    times = entries - starts[rows]
    if back is not None:
        rows, lengths = (back.argsort() if order is None else order)[rows], lengths[back]
    if batch_first:
        return Arrangement(sequence, batch, (batch, steps), rows * steps + times, (lengths,))
    return Arrangement(sequence, batch, (steps, batch), times * batch + rows, (lengths,))


def unpadded(sequence: PackedSequence, states: Sequence[Tensor]) -> Arrangement:
    """Leaves rows of one length as they are, and lays any others end to end.

    Those have two tables: the spans of a packed scan, and one that is as long as the longest row.
    """
    count, steps, batch = sequence.data.shape[0], sequence.batch_sizes.shape[0], _batch_of(sequence, states)
    if count == steps * batch:
        return Arrangement(sequence, batch, (steps, batch))
    spans, entries = _end_to_end(sequence, batch)
    return Arrangement(sequence, batch, (count, 1), entries, (spans, entries[:steps]))


def _batch_of(sequence: PackedSequence, states: Sequence[Tensor]) -> int:
    """`torch.compile` cannot read a size from data, so it takes the batch from an order or the `states`."""
    _, sizes, _, back = sequence
    if not torch.compiler.is_compiling() or (back is None and not states):
        return int(sizes[0])
    batch: int = states[0].shape[-2] if back is None else back.shape[0]
    torch._assert_async(sizes[0] == batch, "the PackedSequence has another batch than its state")
    return batch


def _end_to_end(sequence: PackedSequence, batch: int) -> tuple[Tensor, Tensor]:
    """The rows' starts and lengths [2, B], and the place of each entry, if the longest row lies last."""
    data, sizes = sequence[:2]
    find = torch.ops.recurro.end_to_end if torch.compiler.is_compiling() else _table
    table = _moved(find(sizes, data.shape[0], batch), data.device)
    return table[: 2 * batch].view(2, batch), table[2 * batch :]


def _table(batch_sizes: Tensor, count: int, batch: int) -> Tensor:
    """NumPy does this in a fifth of the time that torch's ops take, and a GPU then needs just one copy."""
    sizes = np.array(batch_sizes.tolist())
    rows = np.arange(count) - (sizes.cumsum() - sizes).repeat(sizes)
    lengths = np.bincount(rows)
    starts = count - lengths.cumsum()
    return torch.from_numpy(
        np.concatenate([starts, lengths, starts[rows] + np.arange(len(sizes)).repeat(sizes)])
    )


_op = torch.library.custom_op("recurro::end_to_end", _table, mutates_args=())
_op.register_fake(lambda sizes, count, batch: sizes.new_empty(2 * batch + count))


def is_regular(sequence: PackedSequence) -> bool:
    """Whether its batch sizes never grow or reach 0, and add up to its data. One made by hand may not."""
    sizes = sequence.batch_sizes
    if sizes.dtype != torch.int64 or sizes.ndim != 1 or sizes.shape[0] == 0:
        return False
    if torch.compiler.is_compiling():
        holds = (sizes.diff() <= 0).all() & (sizes[-1] > 0)
        torch._assert_async(holds, "the batch sizes of a PackedSequence must not grow, or reach 0")
        return True
    listed = sizes.tolist()
    return listed == sorted(listed, reverse=True) and listed[-1] > 0 and sum(listed) == len(sequence.data)


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pinned memory waits for nothing, so a CUDA graph can hold it."""
    if device.type == "cuda" and not torch.compiler.is_compiling():
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
