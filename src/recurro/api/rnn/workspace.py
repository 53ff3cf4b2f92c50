"""Lays out what a forward pass keeps for its backward pass: a stamp, the lengths, and the saved values."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from recurro.api.rnn.memory import CallMemory, StridedArray, address_of, offsets_of
from recurro.compiler.transfers import on_host
from recurro.errors import InputError
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import IRGraph, Node, TensorType, Value
from recurro.ir.source import Source, TensorInfo

_STAMP = TensorType(DType.I64, (4,))
#: The stamps last written on a GPU, by address, so that reading one need not wait for the GPU.
_recent: dict[int, "Stamp"] = {}
#: The layers that have left out padding. Their stamps are always read, since a workspace with other rows may
#: have been copied to a known address.
_unpadding: set[int] = set()
_MAX_RECENT = 4096


class RowLayout(IntEnum):
    """How a call's rows lie: all of one length, padded, or end to end."""

    WHOLE = 0
    PADDED = 1
    UNPADDED = 2


class Stamp(NamedTuple):
    """Says which call filled a workspace. `layer` is a digest of the configuration."""

    layer: int
    rows: int
    steps: int
    batch: int


def stamped(source: Source, layer: int, rows: RowLayout) -> Source:
    """The source with the stamp as one more output."""
    graph = source.graph
    fixed = Node("constant", (), (Value(),), {"value": np.array([layer, rows], np.int64)})
    sizes = Node("shape", graph.inputs[:1], (Value(),), {"end": 2})
    whole = Node("concat", (*fixed.outputs, *sizes.outputs), (Value(),), {"axis": 0})
    return replace(
        source,
        graph=IRGraph(graph.inputs, (*graph.nodes, fixed, sizes, whole), (*graph.outputs, *whole.outputs)),
        outputs=(*source.outputs, TensorInfo("stamp", _STAMP.dtype.numpy, (4,))),
    )


class WorkspaceLayout(NamedTuple):
    """The arrays in a workspace. Their offsets count from its start, so a copy of it serves as well."""

    types: Sequence[TensorType]
    offsets: Sequence[int]
    size: int

    @staticmethod
    def of(types: Sequence[TensorType]) -> "WorkspaceLayout":
        *offsets, size = offsets_of(types)
        return WorkspaceLayout(types, offsets, size)

    def parts(self, memory: CallMemory, block: StridedArray) -> list[StridedArray]:
        if block.shape[0] < self.size:
            raise InputError(f"{block.what}: expected at least {self.size:,} bytes, got {block.shape[0]:,}")
        if address_of(block.array) % 16:
            raise InputError(f"{block.what}: expected memory that starts at a multiple of 16 bytes")
        return memory.parts(block.array, self.offsets, self.types)


_STAMP_ALONE = WorkspaceLayout.of([_STAMP])


def layout_for(batch: int, saved: Sequence[TensorType]) -> WorkspaceLayout:
    return WorkspaceLayout.of([_STAMP, TensorType(DType.I64, (batch,)), *saved])


def note(block: StridedArray, stamp: Stamp) -> None:
    """Remembers the stamp of a workspace on a GPU."""
    if not isinstance(block.array, np.ndarray):
        if len(_recent) >= _MAX_RECENT:
            _recent.clear()
        _recent[address_of(block.array)] = stamp
        if stamp.rows == RowLayout.UNPADDED:
            _unpadding.add(stamp.layer)


def rows_in(
    memory: CallMemory, block: StridedArray, layer: int, steps: int, batch: int
) -> tuple[RowLayout, Array | None]:
    """The rows of the call that filled a workspace, with their lengths if they were unpadded.

    That call must have had this layer and these sizes.
    """
    expected = (layer, steps, batch)
    stamp = _recent.get(address_of(block.array)) if memory.stays and layer not in _unpadding else None
    if stamp is None or (stamp.layer, stamp.steps, stamp.batch) != expected:
        found = _STAMP_ALONE.parts(memory, block)[0].array
        stamp = Stamp(*on_host(found, memory.stream).tolist())
    if stamp.layer != layer or stamp.rows not in tuple(RowLayout):
        raise InputError("workspace: it was not filled by forward() of a layer with this configuration")
    if (stamp.steps, stamp.batch) != (steps, batch):
        sizes = f"T={stamp.steps} and B={stamp.batch}, but x has T={steps} and B={batch}"
        raise InputError(f"workspace: it was filled for {sizes}")
    if stamp.rows != RowLayout.UNPADDED:
        return RowLayout(stamp.rows), None
    lengths = on_host(layout_for(batch, []).parts(memory, block)[1].array, memory.stream)
    if not ((lengths > 0) & (lengths <= steps)).all():
        raise InputError("workspace: it has been changed since forward() filled it")
    return RowLayout.UNPADDED, lengths
