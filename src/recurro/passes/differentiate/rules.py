"""How each primitive without regions passes a gradient back to its operands."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TypeAlias, TypeVar

from recurro.errors import UnsupportedError
from recurro.ir.dims import product
from recurro.ir.dtype import DType
from recurro.ops import primitives as p
from recurro.ops.array import cast, full, iota, move_axis, narrow, reduce, transpose, where
from recurro.ops.builder import Tensor, broadcast_to, pointwise, reshape
from recurro.ops.composites.network.convolution import by_phases
from recurro.ops.composites.network.sliding import Sliding
from recurro.passes.differentiate.gradient import Share, SliceGradient, wide, zeros_for
from recurro.passes.differentiate.overlaps import gathered_back, overlap_added
from recurro.passes.differentiate.pointwise import PARTIALS
from recurro.passes.rules.driver import made_by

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
    if (added := overlap_added(op, g, x.shape)) is not None:
        return added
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
        # A lone zero among the other factors stays a factor, which the next derivative needs.
        count, own = reduce("add", zeros, op.axes) - zeros, where(is_zero, wide(x), 0)
        return where(count > 1, 0, where(count > 0, rest * (reduce("add", own, op.axes) - own), rest))
    # The extreme is found again, since an `x` that is saved in fewer bits might equal `y` nowhere.
    own = pointwise("detach", x)
    wins = cast(pointwise("eq", own, reduce(op.function, own, op.axes)), g.dtype)
    return wins * (g / reduce("add", wins, op.axes))


@rule(p.Matmul)
def _matmul(op: p.Matmul, n: int, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """With a factor of 16 bits, so are both of each backward product."""
    dtype = _narrower(a, b)
    g, other = cast(g, dtype), _turned(cast(a if n else b, dtype))
    return other @ g if n else g @ other


@rule(p.Inverse)
def _inverse(op: p.Inverse, n: int, g: Tensor, y: Tensor, a: Tensor) -> Tensor:
    """Y^T G Y^T. After a product U = Y R, G is dU R^T, and this is dR U^T, whose factors are at hand."""
    reshaped = made_by(g, p.Reshape)
    matrices = reshaped[1][0] if reshaped else g
    if not (found := made_by(matrices, p.Matmul)) or matrices.shape[-2:] != y.shape[-2:]:
        return _turned(y) @ g @ _turned(y)
    left, right = found[1]
    inverse = cast(reshape(y, matrices.shape), left.dtype)
    first, second = (cast(x, left.dtype) for x in (_turned(inverse) @ left, inverse @ _turned(right)))
    return reshape(first @ _turned(second), y.shape)


@rule(p.Conv)
def _conv(op: p.Conv, n: int, g: Tensor, y: Tensor, x: Tensor, w: Tensor) -> Tensor:
    """The input's gradient is the transposed convolution. Factors have 16 bits as those of a `Matmul` do."""
    dtype, taps = _narrower(x, w), tuple(map(g.guards.fix, w.shape[2:]))
    if n:
        return g.builder.emit(p.ConvGradient(taps, **op.attributes), cast(x, dtype), cast(g, dtype))
    window = Sliding(taps, op.strides, op.dilations, op.before, op.after)
    return by_phases(cast(g, dtype), cast(w, dtype), window, op.groups, x.shape[2:])


@rule(p.ConvGradient)
def _conv_gradient(op: p.ConvGradient, n: int, w: Tensor, _: Tensor, x: Tensor, g: Tensor) -> Tensor:
    """The gradient `w` of its result stands where the convolution had its weights."""
    w = cast(w, _narrower(x, g))
    return x.builder.emit(op.conv, x, w) if n else _conv(op.conv, 0, g, g, x, w)


@rule(p.Gather)
def _gather(op: p.Gather, n: int, g: Tensor, y: Tensor, x: Tensor, *indices: Tensor) -> Tensor:
    if (added := gathered_back(op, g, x.shape, indices)) is not None:
        return added
    return g.builder.emit(p.Scatter(op.axis, "add"), zeros_for(x), g, *indices)


@rule(p.Scatter)
def _scatter(
    op: p.Scatter, n: int, g: Tensor, y: Tensor, x: Tensor, updates: Tensor, *indices: Tensor
) -> Tensor:
    if op.combine in ("min", "max"):
        return _extremes_share(op, n, g, x, updates, indices)
    if op.combine == "mul":
        raise UnsupportedError(f"a scatter that combines by {op.combine} has no gradient")
    if n:
        return g.builder.emit(p.Gather(op.axis), g, *indices)
    return g if op.combine == "add" else g.builder.emit(op, g, zeros_for(updates), *indices)


def _extremes_share(
    op: p.Scatter, n: int, g: Tensor, x: Tensor, updates: Tensor, indices: Sequence[Tensor]
) -> Tensor:
    """Equal elements share the gradient. The extremes are found again, as for a `Reduce`."""
    emit, gather = g.builder.emit, p.Gather(op.axis)
    x, updates = pointwise("detach", x), pointwise("detach", updates)
    best = emit(op, x, updates, *indices)
    stays = cast(pointwise("eq", x, best), g.dtype)
    wins = cast(pointwise("eq", updates, emit(gather, best, *indices)), g.dtype)
    share = g / emit(p.Scatter(op.axis, "add"), stays, wins, *indices)
    return wins * emit(gather, share, *indices) if n else stays * share


def _turned(x: Tensor) -> Tensor:
    return move_axis(x, -1, -2)


def _narrower(a: Tensor, b: Tensor) -> DType:
    """That of the float factors of a product which has the fewest bits."""
    return min((x.dtype for x in (a, b) if x.dtype.is_float), key=lambda dtype: dtype.itemsize)
