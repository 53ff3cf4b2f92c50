"""A sequence whose entries differ in size along one axis, as a loop holds it."""

from __future__ import annotations

from typing import NoReturn

from recurro.errors import NeedsDataError
from recurro.ir.dims import Dim
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ops import array as a
from recurro.ops.builder import Builder, Tensor
from recurro.ops.composite import composite
from recurro.ops.items import TensorList
from recurro.ops.loops.lists import differing_axis


class UnevenList(TensorList):
    """Its entries lie end to end: `slices` lists all their slices along `axis`.

    `bounds` has the place of each entry's first slice, and then the end of the last. An op that does not know
    this form asks for its `runs` or its `store`, and is then left to the host.
    """

    def __init__(self, slices: TensorList, bounds: TensorList, axis: int) -> None:
        self.slices, self.bounds, self.axis = slices, bounds, axis

    @property
    def runs(self) -> NoReturn:
        raise NeedsDataError("the entries of a sequence differ in shape")

    store = runs

    @property
    def length(self) -> Dim:
        return self.bounds.length - 1

    @property
    def parts(self) -> tuple[TensorList, ...]:
        return self.slices, self.bounds

    def with_parts(self, *parts: TensorList) -> TensorList:
        return UnevenList(parts[0], parts[1], self.axis)

    @property
    def uneven_axis(self) -> int:
        return self.axis

    def extended(self, run: Tensor) -> TensorList:
        builder, others = run.builder, self.slices.runs[0]
        if run.rank != others.rank + 1:
            raise NeedsDataError("the entries of a sequence differ in rank")
        slices = a.move_axis(a.join(run, self.axis), self.axis, 0)
        if differing_axis([others, slices]) is not None:
            raise NeedsDataError("the entries of a sequence differ along several axes")
        size, start = (builder.constant(n, DType.I64) for n in (run.shape[1 + self.axis], self.slices.length))
        ends = (a.iota(builder, run.shape[0]) + 1) * size + start
        return self.with_parts(self.slices.extended(slices), self.bounds.extended(ends))


@composite("uneven_list", method=None)
def uneven_list(slices: Tensor, bounds: Tensor, *, axis: int) -> TensorList:
    """Makes a sequence of unequal entries from the two tensors in which the host hands it to a loop."""
    return UnevenList(TensorList((slices,)), TensorList((bounds,)), axis)


def empty_uneven(builder: Builder, entry: TensorType, axis: int) -> TensorList:
    """A sequence for entries like this one, of any size along `axis`."""
    slices = a.full(builder, (0, *entry.shape[:axis], *entry.shape[axis + 1 :]), 0, entry.dtype)
    return uneven_list(slices, a.full(builder, (1,), 0, DType.I64), axis=axis)


def as_uneven(sequence: TensorList, axis: int) -> TensorList:
    """The same entries, in the form that takes others of any size along `axis`."""
    first = sequence.runs[0]
    result = empty_uneven(first.builder, TensorType(first.dtype, first.shape[1:]), axis)
    for run in sequence.runs:
        result = result.extended(run)
    return result
