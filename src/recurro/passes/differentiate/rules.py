"""How each primitive without regions passes a gradient back to its operands."""

from collections.abc import Callable
from itertools import accumulate
from typing import TypeAlias, TypeVar

from recurro.errors import UnsupportedError
from recurro.ir.dims import product
from recurro.ops import primitives as p
from recurro.ops.array import cast, flip, full, iota, move_axis, narrow, pad, reduce, transpose, where
from recurro.ops.builder import Tensor, broadcast_to, pointwise, reshape
from recurro.passes.differentiate.gradient import Share, SliceGradient, spread, wide, zeros_for
from recurro.passes.differentiate.pointwise import PARTIALS

#: Takes the op, the position of an operand, the result's gradient, the result and the operands. Gives that
#: operand's share, or None for zero. No tensor is empty.
Rule: TypeAlias = Callable[..., Share | None]
R = TypeVar("R", bound=Rule)
RULES: dict[type[p.Primitive], Rule] = {}


def rule(op: type[p.Primitive]) -> Callable[[R], R]:
    def add(function: R) -> R:
        RULES[op] = function
        return function

    return add


@rule(p.Pointwise)
def _pointwise(op: p.Pointwise, n: int, g: Tensor, y: Tensor, *operands: Tensor) -> Tensor | None:
    partial = PARTIALS[op.function][n]
    return partial and partial(g, wide(y), *map(wide, operands))


@rule(p.Cast)
def _cast(op: p.Cast, n: int, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return cast(g, x.dtype.computed_as)


@rule(p.Broadcast)
def _broadcast(op: p.Broadcast, n: int, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return reduce("add", g, [axis for axis, size in enumerate(x.shape) if size == 1])


@rule(p.Reshape)
def _reshape(op: p.Reshape, n: int, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return reshape(g, x.shape)


@rule(p.Transpose)
def _transpose(op: p.Transpose, n: int, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return transpose(g, map(op.order.index, range(x.rank)))


@rule(p.Slice)
def _slice(op: p.Slice, n: int, g: Tensor, y: Tensor, x: Tensor) -> SliceGradient:
    return SliceGradient(op, g)


@rule(p.Concat)
def _concat(op: p.Concat, n: int, g: Tensor, y: Tensor, *parts: Tensor) -> Tensor:
    starts = list(accumulate((part.shape[op.axis] for part in parts), initial=0))
    return narrow(g, op.axis, starts[n], parts[n].shape[op.axis])


@rule(p.Pad)
def _pad(op: p.Pad, n: int, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return g.builder.emit(p.Slice(op.before, x.shape, (1,) * x.rank), g)


@rule(p.Window)
def _window(op: p.Window, n: int, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    builder, axis = g.builder, x.rank - len(op.sizes)
    area = product(x.shape[axis:])
    places = builder.emit(op, reshape(iota(builder, area), x.shape[axis:]))
    flat = full(builder, (*x.shape[:axis], area), 0, g.dtype)
    return reshape(builder.emit(p.Scatter(axis, "add"), flat, g, places), x.shape)


@rule(p.Reduce)
def _reduce(op: p.Reduce, n: int, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    if op.function == "add":
        return broadcast_to(g, x.shape)
    if op.function == "mul":
        is_zero = pointwise("eq", x, 0)
        zeros, others = cast(is_zero, g.dtype), where(is_zero, 1, wide(x))
        rest = g * reduce("mul", others, op.axes) / others
        return where(reduce("add", zeros, op.axes) > zeros, 0, rest)
    # The extreme is found again, since an `x` that is saved in fewer bits might equal `y` nowhere.
    own = pointwise("detach", x)
    wins = cast(pointwise("eq", own, reduce(op.function, own, op.axes)), g.dtype)
    return wins * (g / reduce("add", wins, op.axes))


@rule(p.Matmul)
def _matmul(op: p.Matmul, n: int, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """With a factor of 16 bits, so are both of each backward product."""
    dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    g, other = cast(g, dtype), move_axis(cast(a if n else b, dtype), -1, -2)
    return other @ g if n else g @ other


@rule(p.Conv)
def _conv(op: p.Conv, n: int, g: Tensor, y: Tensor, x: Tensor, w: Tensor) -> Tensor:
    return (_conv_weights if n else _conv_input)(op, g, wide(x), wide(w))


@rule(p.Gather)
def _gather(op: p.Gather, n: int, g: Tensor, y: Tensor, x: Tensor, *indices: Tensor) -> Tensor:
    return g.builder.emit(p.Scatter(op.axis, "add"), zeros_for(x), g, *indices)


@rule(p.Scatter)
def _scatter(
    op: p.Scatter, n: int, g: Tensor, y: Tensor, x: Tensor, updates: Tensor, *indices: Tensor
) -> Tensor:
    if op.combine not in ("set", "add"):
        raise UnsupportedError(f"a scatter that combines by {op.combine} has no gradient")
    if n:
        return g.builder.emit(p.Gather(op.axis), g, *indices)
    return g if op.combine == "add" else g.builder.emit(op, g, zeros_for(updates), *indices)


def _conv_input(op: p.Conv, g: Tensor, x: Tensor, w: Tensor) -> Tensor:
    """A convolution with the weights turned round gives the padded input's gradient, as far as it was
    read."""
    (outputs, channels, *taps), rank = w.shape, len(op.strides)
    turned = move_axis(reshape(w, (op.groups, outputs // op.groups, channels, *taps)), 1, 2)
    turned = reshape(turned, (op.groups * channels, outputs // op.groups, *taps))
    for axis, stride in enumerate(op.strides, 2):
        g, turned = spread(g, axis, stride), flip(turned, axis)
    reach = tuple((count - 1) * dilation for count, dilation in zip(taps, op.dilations, strict=True))
    padded = zip(op.before, x.shape[2:], op.after, g.shape[2:], strict=True)
    after = tuple(before + size + after - read for before, size, after, read in padded)
    whole = g.builder.emit(p.Conv((1,) * rank, op.dilations, reach, after, op.groups), g, turned)
    return g.builder.emit(p.Slice((0, 0, *op.before), x.shape, (1,) * x.rank), whole)


def _conv_weights(op: p.Conv, g: Tensor, x: Tensor, w: Tensor) -> Tensor:
    (batch, outputs, *space), (_, channels, *taps) = g.shape, w.shape
    window = p.Window(tuple(map(g.guards.fix, taps)), op.strides, op.dilations)
    windows = g.builder.emit(window, pad(x, (0, 0, *op.before), (0, 0, *op.after)))
    area, size = product(space), product(taps)
    windows = transpose(reshape(windows, (batch, op.groups, channels, area, size)), (1, 0, 3, 2, 4))
    rows = transpose(reshape(g, (batch, op.groups, outputs // op.groups, area)), (1, 2, 0, 3))
    rows = reshape(rows, (op.groups, outputs // op.groups, batch * area))
    return reshape(rows @ reshape(windows, (op.groups, batch * area, channels * size)), w.shape)
