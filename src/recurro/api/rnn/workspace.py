"""Lays out what a forward pass keeps for its backward pass: a stamp, the lengths, and the saved values."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from recurro.api.rnn.memory import CallMemory, StridedArray, address_of
from recurro.errors import InputError
from recurro.ir.dims import evaluate
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Node, TensorType, Value
from recurro.ir.source import Source, TensorInfo
from recurro.lower.arena import ALIGNMENT

_STAMP = TensorType(DType.I64, (4,))
#: The stamps last written on a GPU, by address, so that reading one need not wait for the GPU.
_recent: dict[int, "Stamp"] = {}
_MAX_RECENT = 4096


class Stamp(NamedTuple):
    """Says which call filled a workspace. `layer` is a digest of the configuration."""

    layer: int
    has_lengths: int
    steps: int
    batch: int


def stamped(source: Source, layer: int, has_lengths: bool) -> Source:
    """The source with the stamp as one more output."""
    graph = source.graph
    fixed = Node("constant", (), (Value(),), {"value": np.array([layer, has_lengths], np.int64)})
    sizes = Node("shape", graph.inputs[:1], (Value(),), {"end": 2})
    whole = Node("concat", (*fixed.outputs, *sizes.outputs), (Value(),), {"axis": 0})
    return replace(
        source,
        graph=IRGraph(graph.inputs, (*graph.nodes, fixed, sizes, whole), (*graph.outputs, *whole.outputs)),
        outputs=(*source.outputs, TensorInfo("stamp", _STAMP.dtype.numpy, (4,))),
    )


def contents(batch: int, saved: Sequence[TensorType]) -> list[TensorType]:
    return [_STAMP, TensorType(DType.I64, (batch,)), *saved]


def size_for(types: Sequence[TensorType]) -> int:
    return _offsets(types)[-1]


def parts(memory: CallMemory, block: StridedArray, types: Sequence[TensorType]) -> list[StridedArray]:
    """Cuts a workspace into arrays. Offsets count from its start, so a copy of it serves as well."""
    *offsets, size = _offsets(types)
    if block.shape[0] < size:
        raise InputError(f"{block.what}: expected at least {size:,} bytes, got {block.shape[0]:,}")
    if address_of(block.array) % 16:
        raise InputError(f"{block.what}: expected memory that starts at a multiple of 16 bytes")
    return [memory.part(block, offset, type) for offset, type in zip(offsets, types, strict=True)]


def note(block: StridedArray, stamp: Stamp) -> None:
    """Remembers the stamp of a workspace on a GPU."""
    if not isinstance(block.array, np.ndarray):
        if len(_recent) >= _MAX_RECENT:
            _recent.clear()
        _recent[address_of(block.array)] = stamp


def has_lengths(memory: CallMemory, block: StridedArray, layer: int, steps: int, batch: int) -> bool:
    """Whether the call that filled a workspace had lengths. It must have had this layer and these sizes."""
    expected = (layer, steps, batch)
    stamp = _recent.get(address_of(block.array)) if memory.stays else None
    if stamp is None or (stamp.layer, stamp.steps, stamp.batch) != expected:
        found = parts(memory, block, [_STAMP])[0].array
        stamp = Stamp(*map(int, found if isinstance(found, np.ndarray) else found.to_host(memory.stream)))
    if stamp.layer != layer:
        raise InputError("workspace: it was not filled by forward() of a layer with this configuration")
    if (stamp.steps, stamp.batch) != (steps, batch):
        sizes = f"T={stamp.steps} and B={stamp.batch}, but x has T={steps} and B={batch}"
        raise InputError(f"workspace: it was filled for {sizes}")
    return bool(stamp.has_lengths)


def _offsets(types: Sequence[TensorType]) -> list[int]:
    sizes = (evaluate(type.size, {}) * type.dtype.itemsize for type in types)
    return list(accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))
