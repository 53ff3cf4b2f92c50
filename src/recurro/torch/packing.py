"""Lays out the data of a PackedSequence as the kernels take it, and takes results back."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from recurro.ir.dtype import Array

#: The tables of batches this small are remembered. Their sizes recur, and a table costs as much as the layer.
_FEW_ENTRIES = 256


class Arrangement(NamedTuple):
    """Puts each entry of a sequence at its place among two leading axes. Without `places`, none moves.

    `tables` tell the kernels where the rows are. If every place has an entry, `sources` may say which.
    """

    batch: int
    shape: tuple[int, int]
    places: Tensor | None = None
    tables: tuple[Tensor, ...] = ()
    sources: Tensor | None = None

    def spread(self, data: Tensor) -> Tensor:
        """Arranges a tensor that has the entries along its first axis. Places without an entry get zeros."""
        if self.sources is not None:
            data = data.index_select(0, self.sources)
        elif self.places is not None:
            data = data.new_zeros(self.shape[0] * self.shape[1], *data.shape[1:]).index_copy_(
                0, self.places, data
            )
        return torch.unflatten(data, 0, self.shape)

    def taken(self, arranged: Tensor) -> Tensor:
        data = arranged.flatten(0, 1)
        return data if self.places is None else data.index_select(0, self.places)

    def packed(self, arranged: Tensor, like: PackedSequence) -> PackedSequence:
        return PackedSequence(self.taken(arranged), *like[1:])


def padded(sequence: PackedSequence, batch_first: bool) -> Arrangement:
    """Pads the rows, in the batch's own order. The one table has their lengths."""
    _, sizes, order, back = sequence
    steps, batch = sizes.shape[0], _batch_of(sequence, ())
    (starts, lengths), entries, _ = _end_to_end(sequence, batch)
    rows = torch.searchsorted(-starts, -entries)
    times = entries - starts[rows]
    if back is not None:
        rows, lengths = (back.argsort() if order is None else order)[rows], lengths[back]
    if batch_first:
        return Arrangement(batch, (batch, steps), rows * steps + times, (lengths,))
    return Arrangement(batch, (steps, batch), times * batch + rows, (lengths,))


def unpadded(sequence: PackedSequence, states: Sequence[Tensor]) -> Arrangement:
    """Leaves rows of one length as they are, and lays any others end to end.

    Those have two tables: the spans of a packed scan, and one that is as long as the longest row.
    """
    count, steps, batch = sequence.data.shape[0], sequence.batch_sizes.shape[0], _batch_of(sequence, states)
    if count == steps * batch:
        return Arrangement(batch, (steps, batch))
    spans, entries, sources = _end_to_end(sequence, batch)
    return Arrangement(batch, (count, 1), entries, (spans, entries[:steps]), sources)


def compacted(
    lengths: list[int], shape: tuple[int, int], batch_first: bool, device: torch.device
) -> tuple[Arrangement, tuple[Tensor, Tensor]]:
    """Takes the real steps of padded rows end to end, with the tables that `unpadded` gives.

    It also gives the order in which the tables have the rows, and its inverse.
    """
    given, batch = np.array(lengths), len(lengths)
    order = np.argsort(-given, kind="stable")
    counts = given[order]
    starts = counts.sum() - counts.cumsum()
    rows, firsts = (x[::-1].repeat(counts[::-1]) for x in (order, starts))
    times = np.arange(len(rows)) - firsts
    places = rows * shape[1] + times if batch_first else times * batch + rows
    table = _moved(torch.from_numpy(np.concatenate([starts, counts, order, order.argsort(), places])), device)
    spans, ordered, back, entries = table.split_with_sizes([2 * batch, batch, batch, len(places)])
    return Arrangement(batch, shape, entries, (spans.view(2, batch), entries[: counts[0]])), (ordered, back)


def _batch_of(sequence: PackedSequence, states: Sequence[Tensor]) -> int:
    """`torch.compile` cannot read a size from data, so it takes the batch from an order or the `states`."""
    _, sizes, _, back = sequence
    if not torch.compiler.is_compiling() or (back is None and not states):
        return int(sizes[0] if torch.compiler.is_compiling() else sizes.tolist()[0])
    batch: int = states[0].shape[-2] if back is None else back.shape[0]
    torch._assert_async(sizes[0] == batch, "the PackedSequence has another batch than its state")
    return batch


def _end_to_end(sequence: PackedSequence, batch: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows' starts and lengths [2, B] if the longest lies last, each entry's place, and the inverse."""
    data, sizes = sequence[:2]
    find = torch.ops.recurro.end_to_end if torch.compiler.is_compiling() else _table
    table = _moved(find(sizes, data.shape[0], batch), data.device)
    spans, places, sources = table.split_with_sizes([2 * batch, data.shape[0], data.shape[0]])
    return spans.view(2, batch), places, sources


def _table(batch_sizes: Tensor, count: int, batch: int) -> Tensor:
    """NumPy does this in a fifth of the time that torch's ops take, and a GPU then needs just one copy."""
    find = _remembered_table if count <= _FEW_ENTRIES else _table_for
    return torch.from_numpy(find(tuple(batch_sizes.tolist()), count).copy())


def _table_for(batch_sizes: tuple[int, ...], count: int) -> Array:
    sizes, numbers = np.array(batch_sizes), np.arange(count)
    rows = numbers - (sizes.cumsum() - sizes).repeat(sizes)
    lengths = np.bincount(rows)
    starts = count - lengths.cumsum()
    places, sources = starts[rows] + np.arange(len(sizes)).repeat(sizes), np.empty(count, np.int64)
    sources[places] = numbers
    return np.concatenate([starts, lengths, places, sources])


_remembered_table = functools.lru_cache(256)(_table_for)
_op = torch.library.custom_op("recurro::end_to_end", _table, mutates_args=())
_op.register_fake(lambda sizes, count, batch: sizes.new_empty(2 * batch + 2 * count))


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
