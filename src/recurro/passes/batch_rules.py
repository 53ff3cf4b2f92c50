"""How each primitive without regions works on a whole batch at once.

A rule leaves the batch along the axis where it finds it, if it can. A scan with groups needs that: its body
has the group first, and the batch among the rows.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

from recurro.ir.dims import Dim, product
from recurro.ops import primitives as p
from recurro.ops.array import iota, move_axis, transpose
from recurro.ops.builder import Tensor, reshape

T = TypeVar("T")


class Members(NamedTuple):
    """A value for each member of a batch. They lie along `axis` of the tensor, or with None all share it."""

    tensor: Tensor
    axis: int | None = None

    @property
    def shape(self) -> tuple[Dim, ...]:
        """Of one member."""
        return tuple(dim for n, dim in enumerate(self.tensor.shape) if n != self.axis)

    def along(self, axis: int, size: Dim) -> Tensor:
        """The tensor with its `size` members along `axis`."""
        x = self.tensor
        if self.axis is not None:
            return move_axis(x, self.axis, axis)
        return _repeated(reshape(x, inserted(x.shape, axis, 1)), inserted(x.shape, axis, size))


#: Takes the op, the size of the batch and the operands, of which some are batched. Gives None if the members
#: must go one at a time.
Rule: TypeAlias = Callable[..., Members | None]
R = TypeVar("R", bound=Rule)
RULES: dict[type[p.Primitive], Rule] = {}


def rule(*ops: type[p.Primitive]) -> Callable[[R], R]:
    def add(function: R) -> R:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return add


def inserted(items: Sequence[T], position: int, item: T) -> tuple[T, ...]:
    return (*items[:position], item, *items[position:])


@rule(p.Pointwise, p.Cast, p.Bounded, p.Philox)
def _elementwise(op: p.Primitive, size: Dim, *operands: Members) -> Members:
    return _on(op, _axis(operands), size, operands)


@rule(p.Broadcast)
def _broadcast(op: p.Broadcast, size: Dim, x: Members) -> Members:
    axis = _axis([x])
    return _on(p.Broadcast(inserted(op.shape, axis, size)), axis, size, [x])


@rule(p.Reshape)
def _reshape(op: p.Reshape, size: Dim, x: Members) -> Members:
    before = product(x.shape[: x.axis])
    axis = next((n for n in range(len(op.shape) + 1) if product(op.shape[:n]) == before), None)
    tensor = x.along(0, size) if axis is None else x.tensor
    return Members(reshape(tensor, inserted(op.shape, axis or 0, size)), axis or 0)


@rule(p.Transpose)
def _transpose(op: p.Transpose, size: Dim, x: Members) -> Members:
    axis = _axis([x])
    return Members(transpose(x.tensor, inserted(_skipping(op.order, axis), axis, axis)), axis)


@rule(p.Slice)
def _slice(op: p.Slice, size: Dim, x: Members) -> Members:
    axis = _axis([x])
    whole = p.Slice(inserted(op.starts, axis, 0), inserted(op.shape, axis, size), inserted(op.steps, axis, 1))
    return _on(whole, axis, size, [x])


@rule(p.Concat)
def _concat(op: p.Concat, size: Dim, *parts: Members) -> Members:
    axis = _axis(parts)
    return _on(p.Concat(*_skipping([op.axis], axis)), axis, size, parts)


@rule(p.Pad)
def _pad(op: p.Pad, size: Dim, x: Members) -> Members:
    axis = _axis([x])
    return _on(p.Pad(inserted(op.before, axis, 0), inserted(op.after, axis, 0), op.value), axis, size, [x])


@rule(p.Window)
def _window(op: p.Window, size: Dim, x: Members) -> Members:
    return _on(op, _axis([x], ahead_of=len(op.sizes)), size, [x])


@rule(p.Sort)
def _sort(op: p.Sort, size: Dim, x: Members) -> Members:
    return _on(op, _axis([x], ahead_of=1), size, [x])


@rule(p.Reduce)
def _reduce(op: p.Reduce, size: Dim, x: Members) -> Members:
    axis = _axis([x])
    return _on(replace(op, axes=_skipping(op.axes, axis)), axis, size, [x])


@rule(p.ArgReduce)
def _arg_reduce(op: p.ArgReduce, size: Dim, x: Members) -> Members:
    axis = _axis([x])
    return _on(replace(op, axis=_skipping([op.axis], axis)[0]), axis, size, [x])


@rule(p.Matmul)
def _matmul(op: p.Matmul, size: Dim, *operands: Members) -> Members:
    """Shared weights only repeat along the batch, so the lowering makes its members rows of one product."""
    return _on(op, _axis(operands, ahead_of=2), size, operands)


@rule(p.Conv)
def _conv(op: p.Conv, size: Dim, x: Members, weights: Members) -> Members | None:
    if weights.axis is not None:
        return None
    images, *image = x.shape
    y = weights.tensor.builder.emit(op, reshape(x.along(0, size), (size * images, *image)), weights.tensor)
    return Members(reshape(y, (size, images, *y.shape[1:])), 0)


@rule(p.Gather)
def _gather(op: p.Gather, size: Dim, x: Members, *indices: Members) -> Members:
    emit = x.tensor.builder.emit
    if all(index.axis is None for index in indices):
        axis = _axis([x], ahead_of=len(x.shape) - op.axis)
        return Members(emit(p.Gather(op.axis + 1), x.along(axis, size), *(i.tensor for i in indices)), axis)
    if x.axis is None:
        return Members(emit(op, x.tensor, *(index.along(0, size) for index in indices)), op.axis)
    return Members(emit(op, x.along(op.axis, size), *_with_member(indices, size)), op.axis)


@rule(p.Scatter)
def _scatter(op: p.Scatter, size: Dim, x: Members, updates: Members, *indices: Members) -> Members:
    if all(index.axis is None for index in indices):
        axis, op, places = 0, replace(op, axis=op.axis + 1), [index.tensor for index in indices]
    else:
        axis, places = op.axis, _with_member(indices, size)
    return Members(x.tensor.builder.emit(op, x.along(axis, size), updates.along(axis, size), *places), axis)


def _on(op: p.Primitive, axis: int, size: Dim, operands: Sequence[Members]) -> Members:
    return Members(operands[0].tensor.builder.emit(op, *(x.along(axis, size) for x in operands)), axis)


def _axis(operands: Iterable[Members], ahead_of: int = 0) -> int:
    """That of the first batched operand, unless it is among the last axes, which the op works on."""
    x = next(x for x in operands if x.axis is not None)
    return x.axis if x.axis and x.axis <= len(x.shape) - ahead_of else 0


def _skipping(axes: Iterable[int], batch: int) -> tuple[int, ...]:
    return tuple(axis + (axis >= batch) for axis in axes)


def _with_member(indices: Sequence[Members], size: Dim) -> list[Tensor]:
    """The indices, after one that numbers the members."""
    builder, shape = indices[0].tensor.builder, indices[0].shape
    member = _repeated(reshape(iota(builder, size), (size, *(1 for _ in shape))), (size, *shape))
    return [member, *(index.along(0, size) for index in indices)]


def _repeated(x: Tensor, shape: tuple[Any, ...]) -> Tensor:
    """`broadcast_to` would ask whether the batch is 1, and tie the code to the answer."""
    return x if x.shape == shape else x.builder.emit(p.Broadcast(shape), x)
