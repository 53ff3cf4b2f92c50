"""Splits packed carries into the pieces that a body reads apart, so that each has cycles of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import TypeAlias

import numpy as np

from recurro.ir.dims import Shape
from recurro.ir.graph import IRGraph, Node, TensorType, Value
from recurro.ir.guards import Guards
from recurro.ops import primitives as p
from recurro.ops.array import concat, split, transpose
from recurro.ops.builder import Builder, Tensor, reshape
from recurro.passes.batch import inline
from recurro.passes.hoist.delays import shift_of
from recurro.passes.rules.untangle import untangled

#: Each round takes one view or one axis off every carry.
MAX_ROUNDS = 16


@dataclass(frozen=True)
class _Viewed:
    """A carry of `shape` that is only ever read through a reshape or a transpose."""

    shape: Shape
    op: p.Reshape | p.Transpose
    count = 1

    def unpack(self, x: Tensor) -> list[Tensor]:
        return [x.builder.emit(self.op, x)]

    def pack(self, pieces: Sequence[Tensor]) -> Tensor:
        if isinstance(self.op, p.Transpose):
            return transpose(pieces[0], map(int, np.argsort(self.op.order)))
        return reshape(pieces[0], self.shape)


@dataclass(frozen=True)
class _Split:
    axis: int
    sizes: tuple[int, ...]

    @property
    def count(self) -> int:
        return len(self.sizes)

    def unpack(self, x: Tensor) -> list[Tensor]:
        return split(x, self.sizes, self.axis)

    def pack(self, pieces: Sequence[Tensor]) -> Tensor:
        return concat(pieces, self.axis)


_Cut: TypeAlias = _Viewed | _Split | None


@dataclass(frozen=True)
class Packing:
    """The way from carries to their pieces. A round has a cut for each piece of the round before."""

    rounds: tuple[Sequence[_Cut], ...] = ()

    def unpack(self, carries: Sequence[Tensor]) -> list[Tensor]:
        for cuts in self.rounds:
            carries = [
                y for cut, x in zip(cuts, carries, strict=True) for y in (cut.unpack(x) if cut else [x])
            ]
        return list(carries)

    def pack(self, pieces: Sequence[Tensor]) -> list[Tensor]:
        for cuts in reversed(self.rounds):
            rest = iter(pieces)
            pieces = [cut.pack(list(islice(rest, cut.count))) if cut else next(rest) for cut in cuts]
        return list(pieces)


def split_carries(body: IRGraph, carries: int, guards: Guards) -> tuple[IRGraph, Packing]:
    """A body whose first inputs and outputs are the pieces of this one's carries."""
    rounds: list[Sequence[_Cut]] = []
    body = _recut(body, [None] * carries, guards)
    while len(rounds) < MAX_ROUNDS:
        users = body.users()
        cuts = [_cut(body, n, users[body.inputs[n]]) for n in range(carries)]
        if not any(cuts):
            break
        rounds.append(cuts)
        body, carries = _recut(body, cuts, guards), sum(cut.count if cut else 1 for cut in cuts)
    return body, Packing(tuple(rounds))


def _cut(body: IRGraph, position: int, users: Sequence[Node]) -> _Cut:
    carry = body.inputs[position]
    if not users or carry in body.outputs or not all(isinstance(dim, int) and dim for dim in carry.shape):
        return None
    if (shift := shift_of(body, position)) is not None:
        others = body.outputs[:position] + body.outputs[position + 1 :]
        readers = set(IRGraph(body.inputs, body.nodes, others).pruned().nodes)
        users = [node for node in users if node in readers]
    ops = list(map(p.primitive_of, users))
    if len(ops) == 1 and isinstance(ops[0], p.Reshape | p.Transpose):
        return _Viewed(carry.shape, ops[0])
    slices = [op for op in ops if isinstance(op, p.Slice) and not op.is_symbolic]
    if len(slices) < len(ops):
        return None
    # Cutting a delay line would leave a chain of short ones.
    for axis in range(len(carry.shape)):
        if (shift is None or axis != shift.axis) and len(sizes := _parts(carry, axis, slices)) > 1:
            return _Split(axis, sizes)
    return None


def _parts(carry: Value, axis: int, slices: Sequence[p.Slice]) -> tuple[int, ...]:
    """The sizes of the most parts that the axis can have, if no slice is to span two."""
    spans = []
    for op in slices:
        start, size = op.starts[axis], op.shape[axis]
        assert isinstance(start, int) and isinstance(size, int)
        low, high = sorted((start, start + (size - 1) * op.steps[axis]))
        spans.append((low, high + 1))
    length = carry.shape[axis]
    assert isinstance(length, int)
    ends = sorted({0, length, *(end for span in spans for end in span)})
    kept = [end for end in ends if not any(low < end < high for low, high in spans)]
    return tuple(stop - start for start, stop in pairwise(kept))


def _recut(body: IRGraph, cuts: Sequence[_Cut], guards: Guards) -> IRGraph:
    packing, builder, probe = Packing((cuts,)), Builder(guards), Builder(guards)
    types = [TensorType(x.dtype, x.shape) for x in body.inputs]
    pieces = [
        builder.input(x.type) for x in packing.unpack([probe.input(type) for type in types[: len(cuts)]])
    ]
    results = inline(builder, body, [*packing.pack(pieces), *map(builder.input, types[len(cuts) :])])
    body = builder.finish([*packing.unpack(results[: len(cuts)]), *results[len(cuts) :]])
    return untangled(body, guards)
