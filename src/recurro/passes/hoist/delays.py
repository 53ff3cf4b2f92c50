"""Finds the carries that only hold on to the last few values of something, and unrolls them over time."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from recurro.ir.dims import Dim, product
from recurro.ir.dtype import Array
from recurro.ir.graph import IRGraph, Value
from recurro.ops import primitives as p
from recurro.ops.array import concat, flip, join, move_axis, narrow, unsqueeze
from recurro.ops.builder import Tensor, reshape

_MOVES = (p.Reshape, p.Transpose, p.Slice, p.Concat, p.Broadcast)
#: Elements are followed through values of up to this size.
_MAX_FOLLOWED = 1 << 24


@dataclass(frozen=True)
class Shift:
    """At each step, `count` fresh entries join a carry at the end of `axis`, or at its front if `backward`,
    and as many leave at the other end."""

    axis: int
    count: int
    backward: bool

    def fresh(self, following: Tensor) -> Tensor:
        start = 0 if self.backward else following.shape[self.axis] - self.count
        return narrow(following, self.axis, start, self.count)

    def advanced(self, carry: Tensor, fresh: Tensor) -> Tensor:
        kept = narrow(
            carry, self.axis, 0 if self.backward else self.count, carry.shape[self.axis] - self.count
        )
        return concat([fresh, kept] if self.backward else [kept, fresh], self.axis)

    def unrolled(self, carry: Tensor, fresh: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Given the fresh entries of all steps: the carry at each, the same joined with that step's fresh
        entries, and the last carry. All are views of one line."""
        axis, length, steps = self.axis, cast(int, carry.shape[self.axis]), fresh.shape[0]

        def forward(x: Tensor, axis: int) -> Tensor:
            return flip(x, axis) if self.backward else x

        line = concat([forward(carry, axis), join(forward(fresh, axis + 1), axis)], axis)
        window = p.Window((length + self.count,), (self.count,), (1,))
        spans = move_axis(
            move_axis(carry.builder.emit(window, move_axis(line, axis, -1)), -2, 0), -1, axis + 1
        )
        return (
            forward(narrow(spans, axis + 1, 0, length), axis + 1),
            forward(spans, axis + 1),
            forward(narrow(line, axis, steps * self.count, length), axis),
        )


def delayed(carry: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
    """Given what follows a carry at all steps: the carry at each, and the last one."""
    steps: Dim = following.shape[0]
    line = concat([unsqueeze(carry, 0), following], 0)
    return narrow(line, 0, 0, steps), reshape(narrow(line, 0, steps, 1), carry.shape)


def shift_of(body: IRGraph, position: int) -> Shift | None:
    """How the carry at `position` moves along itself, if it does."""
    carry = body.inputs[position]
    if not _can_follow(carry) or not carry.shape:
        return None
    own = np.arange(cast(int, product(carry.shape)), dtype=np.int32).reshape(
        cast(tuple[int, ...], carry.shape)
    )
    if (following := _origins(body, carry, own).get(body.outputs[position])) is None:
        return None
    for backward in (False, True):
        old, new = (np.flip(own), np.flip(following)) if backward else (own, following)
        place = np.argwhere(old == new.flat[0])
        if len(place) and np.count_nonzero(place[0]) == 1:
            axis, count = int(place[0].argmax()), int(place[0].max())
            if np.array_equal(np.moveaxis(new, axis, 0)[:-count], np.moveaxis(old, axis, 0)[count:]):
                return Shift(axis, count, backward)
    return None


def _origins(body: IRGraph, carry: Value, numbers: Array) -> dict[Value, Array]:
    """For each value that holds elements of the carry as they are: their numbers, and -1 for others."""
    origins = {carry: numbers}
    for node in body.nodes:
        if origins.keys().isdisjoint(node.operands) or not all(
            map(_can_follow, (*node.operands, *node.outputs))
        ):
            continue
        if isinstance(op := p.primitive_of(node), _MOVES) and not op.is_symbolic:
            foreign = (np.broadcast_to(np.int32(-1), cast(tuple[int, ...], x.shape)) for x in node.operands)
            origins[node.outputs[0]] = op.evaluate(*map(origins.get, node.operands, foreign))
    return origins


def _can_follow(value: Value) -> bool:
    return (
        all(isinstance(dim, int) for dim in value.shape)
        and 0 < cast(int, product(value.shape)) <= _MAX_FOLLOWED
    )
