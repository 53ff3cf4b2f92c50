"""Adds up the shares of one value's gradient.

Slices that lie side by side are joined, and not padded and added: that gives the gates' gradients as one row.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

from recurro.ir.dims import Shape
from recurro.ops import primitives as p
from recurro.ops.array import cast, concat, flip, full, narrow, pad, unsqueeze
from recurro.ops.builder import Tensor, reshape
from recurro.ops.primitives.views import replaced


@dataclass(frozen=True)
class SliceGradient:
    """The gradient of a slice."""

    place: p.Slice
    gradient: Tensor


Share: TypeAlias = Tensor | SliceGradient


def wide(x: Tensor) -> Tensor:
    """Gradients have the dtype that arithmetic uses."""
    return cast(x, x.dtype.computed_as)


def zeros_for(x: Tensor) -> Tensor:
    return full(x.builder, x.shape, 0, x.dtype.computed_as)


def added(shares: Sequence[Share], shape: Shape) -> Tensor:
    terms: list[Tensor] = []
    along: dict[int, list[SliceGradient]] = {}
    for share in shares:
        if isinstance(share, Tensor):
            terms.append(share)
        elif (axis := _cut_axis(share.place, shape)) is None:
            terms.append(_placed(share, shape))
        else:
            along.setdefault(axis, []).append(share)
    terms += (_joined(pieces, shape, axis) for axis, pieces in along.items())
    return functools.reduce(operator.add, terms)


def spread(x: Tensor, axis: int, step: int) -> Tensor:
    """With zeros between its elements along `axis`, which then lie `step` apart."""
    if step == 1:
        return x
    size, none = x.shape[axis], (0,) * (x.rank + 1)
    padded = pad(unsqueeze(x, axis + 1), none, replaced(none, axis + 1, step - 1))
    return narrow(reshape(padded, replaced(x.shape, axis, size * step)), axis, 0, (size - 1) * step + 1)


def _cut_axis(place: p.Slice, shape: Shape) -> int | None:
    """The one axis of which the slice takes a fixed run, if it takes all of the others."""
    cut = [axis for axis, size in enumerate(shape) if place.shape[axis] != size]
    if len(cut) != 1 or set(place.steps) != {1}:
        return None
    (axis,) = cut
    return axis if all(isinstance(x[axis], int) for x in (shape, place.starts, place.shape)) else None


def _joined(pieces: Sequence[SliceGradient], shape: Shape, axis: int) -> Tensor:
    number, like = pieces[0].gradient.guards.fix, pieces[0].gradient
    runs = [(number(x.place.starts[axis]), number(x.place.shape[axis]), x.gradient) for x in pieces]
    edges = sorted({0, number(shape[axis]), *(e for start, size, _ in runs for e in (start, start + size))})
    parts = []
    for low, high in pairwise(edges):
        terms = [narrow(g, axis, low - at, high - low) for at, size, g in runs if at <= low < at + size]
        nothing = full(like.builder, replaced(shape, axis, high - low), 0, like.dtype)
        parts.append(functools.reduce(operator.add, terms or [nothing]))
    return concat(parts, axis)


def _placed(piece: SliceGradient, shape: Shape) -> Tensor:
    g, before = piece.gradient, list(piece.place.starts)
    for axis, step in enumerate(piece.place.steps):
        if step < 0:
            g, before[axis] = flip(g, axis), before[axis] + (g.shape[axis] - 1) * step
        g = spread(g, axis, abs(step))
    return pad(
        g, before, [whole - lead - size for whole, lead, size in zip(shape, before, g.shape, strict=True)]
    )
