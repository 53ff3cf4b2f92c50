"""Passes a tensor whose size is measured out of a region: padded to the most that it can be, with that size.

Results whose sizes were one symbol inside get one symbol again outside, so they still fit together.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from recurro.errors import NeedsDataError
from recurro.ir.dims import Dim, Shape, maximum
from recurro.ir.dtype import DType
from recurro.ops import primitives as p
from recurro.ops.array import pad
from recurro.ops.builder import Builder, Tensor
from recurro.ops.measuring import bound, is_measured, measure_once, note


class Extent(NamedTuple):
    """One size of a tensor, and its bound if it is measured. It outlives the region that it comes from."""

    size: Dim
    most: Dim | None


class VaryingAxis(NamedTuple):
    """An axis that is at most `room` long. Axes with equal `keys` always have equal sizes."""

    axis: int
    room: Dim
    key: Hashable


def extents_of(x: Tensor) -> list[Extent]:
    return [
        Extent(size, bound(x.builder, size) if is_measured(x.builder, size) else None) for size in x.shape
    ]


def varying_axes(builder: Builder, first: list[Extent], second: list[Extent]) -> tuple[VaryingAxis, ...]:
    """The axes along which a measured size makes two tensors differ that have to share a place."""
    found = []
    for axis, (a, b) in enumerate(zip(first, second, strict=True) if len(first) == len(second) else ()):
        if a.size != b.size and (a.most is not None or b.most is not None):
            sizes = [_alike(builder, x.size) for x in (a, b)]
            room = maximum(
                *(size if x.most is None else x.most for x, size in zip((a, b), sizes, strict=True))
            )
            found.append(VaryingAxis(axis, bound(builder, room), tuple(sizes)))
    return tuple(found)


def padded(x: Tensor, axes: tuple[VaryingAxis, ...], place: Hashable) -> list[Tensor]:
    """`x` with all the room along these axes, and then its size along each. All that go to one `place` are
    checked against each other."""
    builder, after = x.builder, list[Dim]([0] * x.rank)
    for axis, room, key in axes:
        size = x.shape[axis]
        if not (
            x.guards.equal(note(builder, (place, key), size), size)
            and x.guards.at_least(room, bound(builder, size))
        ):
            raise NeedsDataError("nothing bounds a size that changes")
        after[axis] = room - size
    return [pad(x, [0] * x.rank, after), *(builder.constant(x.shape[axis], DType.I64) for axis, _, _ in axes)]


def unpadded(parts: Iterator[Tensor], axes: tuple[VaryingAxis, ...], place: Hashable) -> Tensor:
    """The inverse of `padded`, which takes its own from `parts`."""
    x = next(parts)
    shape = list(x.shape)
    for axis, room, key in axes:
        shape[axis] = measure_once(next(parts), room, (place, key))
    return beginning(x, tuple(shape))


def beginning(x: Tensor, shape: Shape) -> Tensor:
    """The first elements of `x` along each axis. The caller vouches that there are so many."""
    return x if shape == x.shape else x.builder.emit(p.Slice((0,) * x.rank, shape, (1,) * x.rank), x)


def _alike(builder: Builder, size: Dim) -> Dim:
    """One dim for all the sizes that are equal in this call. A guard ties them together."""
    if isinstance(size, int) or not builder.guards.has_hint(size):
        return size
    known: Dim = note(builder, (_alike, builder.guards.hint(size)), size)
    builder.guards.equal(known, size)
    return known
