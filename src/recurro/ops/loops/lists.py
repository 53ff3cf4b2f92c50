"""Keeps a sequence that grows in a loop in a store: a tensor with room for more, written in place."""

from collections.abc import Sequence

from recurro.errors import NeedsDataError
from recurro.ir.dims import Dim
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ops import primitives as p
from recurro.ops.array import iota, narrow
from recurro.ops.builder import Tensor
from recurro.ops.items import TensorList
from recurro.ops.loops.room import within_room
from recurro.ops.loops.varying import beginning


class UnequalEntryError(NeedsDataError):
    """An entry was appended that differs along one `axis` from the `entry` that its store has room for."""

    def __init__(self, entry: TensorType, axis: int) -> None:
        super().__init__("the entries of a sequence differ in shape")
        self.entry, self.axis = entry, axis


def differing_axis(runs: Sequence[Tensor]) -> int | None:
    """The axis along which the entries of these runs may differ, if any. There must not be two."""
    guards, shapes = runs[0].guards, [run.shape[1:] for run in runs]
    if len(set(map(len, shapes))) > 1:
        raise NeedsDataError("the entries of a sequence differ in rank")
    axes = [
        axis
        for axis, (first, *others) in enumerate(zip(*shapes, strict=True))
        if not all(guards.has_hint(size - first) and guards.equal(size, first) for size in others)
    ]
    if axes[1:]:
        raise NeedsDataError("the entries of a sequence differ along several axes")
    return axes[0] if axes else None


def stored_list(store: Tensor, length: Dim) -> TensorList:
    """The first `length` entries of a store. Each was checked as it was put there, so they all fit."""
    return TensorList((beginning(store, (length, *store.shape[1:])),), store)


def committed(sequence: TensorList) -> Tensor:
    """The sequence's store, once all that was appended has been put there."""
    if sequence.store is None:
        raise NeedsDataError("a sequence depends on the path that the data takes")
    return put(sequence.store, sequence.runs[1:], sequence.runs[0].shape[0])


def put(store: Tensor, runs: Sequence[Tensor], start: Dim) -> Tensor:
    """The store with these runs of entries in it, from `start` on."""
    builder = store.builder
    for run in runs:
        if (axis := differing_axis([store, run])) is not None:
            raise UnequalEntryError(TensorType(store.dtype, store.shape[1:]), axis)
        places = iota(builder, run.shape[0]) + builder.constant(start, DType.I64)
        store = builder.emit(p.Scatter(0, "set"), store, run, within_room(places, store.shape[0]))
        start += run.shape[0]
    return store


def last_entries(sequence: TensorList, most: int) -> tuple[TensorList, list[Tensor]]:
    """Splits a sequence into its beginning and up to `most` last entries that are sure to exist.

    Each of those is a run of its own.
    """
    runs, last = list(sequence.runs), list[Tensor]()
    while runs and len(last) < most:
        run = runs[-1]
        count = run.shape[0]
        if not (run.guards.has_hint(count) and run.guards.at_least(count, 1)):
            break
        last.insert(0, narrow(run, 0, count - 1, 1))
        runs[-1:] = [] if count == 1 else [narrow(run, 0, 0, count - 1)]
    return TensorList(tuple(runs)), last
