"""Gives the body of a scan the entry of a sequence that its step reads."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from recurro.errors import UnsupportedError
from recurro.ir.dims import MAX_DIMS, Dim
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import Value
from recurro.ops.array import concat, narrow, squeeze
from recurro.ops.builder import Tensor, broadcast_to
from recurro.ops.items import Item
from recurro.ops.primitives.sources import without_repeats
from recurro.passes.reroll.stacks import StackedItems


class StepEntries(NamedTuple):
    """A sequence. It `is_gathered` if its entries had to be copied together."""

    at: Callable[[Dim], Item]
    is_gathered: bool = False


def entries_of(values: Sequence[Value], items: StackedItems) -> StepEntries:
    """Integers that grow evenly become formulas of the step, so that what they index becomes a sequence."""
    given = items.built(values)
    if given and all(x is given[0] for x in given):
        return StepEntries(lambda _: given[0])
    if given is not None:
        tensors = [x for x in given if isinstance(x, Tensor)]
        if len(tensors) < len(given) or any(x.type != tensors[0].type for x in tensors):
            raise UnsupportedError("its steps read values of different types")
        if len(arrays := [array for x in tensors if (array := x.known) is not None]) == len(tensors):
            return _of_constants(tensors[0], np.stack(arrays))
    runs = list(items.runs(values))
    return StepEntries(functools.partial(_entry, concat(runs, 0)), len(runs) > 1)


def _of_constants(first: Tensor, table: Array) -> StepEntries:
    builder, dtype = first.builder, first.dtype
    bits = table if table.dtype == object else table.view(f"u{table.itemsize}")
    if np.all(bits == bits[0]):
        return StepEntries(lambda _: first)
    if dtype in (DType.I32, DType.I64):
        start, stride = (_shrunk(x) for x in (table[0, ...], table[1, ...].astype(object) - table[0, ...]))
        steps = np.arange(len(table)).reshape(-1, *[1] * first.rank)
        is_small = np.broadcast(start, stride).size <= MAX_DIMS
        if (
            is_small
            and all(isinstance(n, int) for n in stride.flat)
            and np.all(table == start + steps * stride)
        ):
            return StepEntries(
                lambda step: broadcast_to(builder.constant(start + stride * step, dtype), first.shape)
            )
    return StepEntries(functools.partial(_entry, builder.constant(table, dtype)), True)


def _shrunk(array: Array) -> Array:
    """As objects, and with size 1 along the axes where it does not vary."""
    array = without_repeats(np.asarray(array))
    for axis in range(array.ndim):
        array = first if np.all(array == (first := array.take([0], axis))) else array
    return array.astype(object)


def _entry(stack: Tensor, step: Dim) -> Tensor:
    return squeeze(narrow(stack, 0, step, 1), 0)
