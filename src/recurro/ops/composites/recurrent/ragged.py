"""The ops that unpack and pack ragged tensors, whose rows lie end to end.

Such a tensor is the steps [N, *features] of all rows, with the offsets [B + 1] of each. Offsets count
elements, of which a step takes `pitch`. `what` names the tensor in a fault.
"""

from recurro.errors import ShapeError
from recurro.ir.dims import bounds
from recurro.ir.dtype import DType
from recurro.ops import primitives as p
from recurro.ops.array import bounded, cast, full, iota, narrow, reduce, unsqueeze, where
from recurro.ops.builder import Tensor, broadcast_to, pointwise, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.elementwise.arithmetic import clamp

#: The search for the row of a step tries this many at a time.
_RADIX = 16
MAX_ROWS = _RADIX**6


@composite("ragged_unpack", method=None)
def ragged_unpack(
    packed: Tensor, offsets: Tensor, steps: Tensor, lengths: Tensor | None = None, *, pitch: int, what: str
) -> list[Tensor]:
    """Unpacks the rows as [B, steps, *features], and gives their lengths too. Past its length a row holds
    anything.

    Given `lengths`, rows may end before the next begins.
    """
    longest, count = steps.dim("steps"), packed.shape[0]
    starts, room = _rows(offsets, packed, pitch, what)
    room = bounded(room, 0, longest, f"{what}: the lengths between its offsets")
    lengths = room if lengths is None else _within(lengths, room, what)
    if count == 0:
        return [full(packed.builder, (*room.shape, longest, *packed.shape[1:]), 0, packed.dtype), lengths]
    time = iota(packed.builder, longest)
    places = where(time < unsqueeze(lengths, 1), unsqueeze(starts, 1) + time, 0)
    return [_taken(packed, places), lengths]


@composite("ragged_pack", method=None)
def ragged_pack(
    rows: Tensor, offsets: Tensor, lengths: Tensor, before: Tensor, *, pitch: int, what: str, keep: bool
) -> Tensor:
    """Packs rows [B, T, *features] into as many steps as `before` has.

    The steps outside every row are those of `before` if `keep`, and else zero.
    """
    (batch, longest, *features), count = rows.shape, before.shape[0]
    starts, room = _rows(offsets, before, pitch, what)
    lengths = _within(lengths, room, what)
    if 0 in (batch, longest):
        return before if keep else full(rows.builder, (count, *features), 0, rows.dtype)
    steps = iota(rows.builder, count)
    row = _last_at_most(starts, steps)
    time = steps - _taken(starts, row)
    inside = pointwise("and", time >= 0, time < _taken(lengths, row))
    return where(
        reshape(inside, (count, *[1] * len(features))), _taken(rows, row, time), before if keep else 0
    )


def _rows(offsets: Tensor, packed: Tensor, pitch: int, what: str) -> tuple[Tensor, Tensor]:
    """The first step of each row, and the number of steps up to the next."""
    if pitch < 1:
        raise ShapeError(f"{what}: expected a step of at least one element, got {pitch}")
    size = offsets.type.size
    offsets = bounded(reshape(offsets, (size,)), 0, packed.shape[0] * pitch, f"{what}: its offsets")
    steps = offsets / pitch
    steps = steps + bounded(offsets - steps * pitch, 0, 0, f"{what}: its offsets modulo a step of {pitch}")
    starts = narrow(steps, 0, 0, size - 1)
    return starts, narrow(steps, 0, 1, size - 1) - starts


def _within(lengths: Tensor, room: Tensor, what: str) -> Tensor:
    if not lengths.dtype.is_integer or not lengths.guards.same_shape(lengths.shape, room.shape):
        got = f"{lengths.dtype}{lengths.guards.show(lengths.shape)}"
        raise ShapeError(
            f"{what}: expected integer lengths of shape {room.guards.show(room.shape)}, got {got}"
        )
    spare = room - cast(lengths, DType.I64)
    return room - bounded(spare, 0, 1 << 40, f"{what}: the steps between its offsets, less each row's length")


def _last_at_most(rising: Tensor, values: Tensor) -> Tensor:
    """For each value, the last place in `rising` that holds no more than it, or else 0."""
    builder, size = rising.builder, rising.shape[0]
    if not rising.guards.at_least(MAX_ROWS, size):
        raise ShapeError(f"expected at most {MAX_ROWS:,} rows, got {rising.guards.show([size])}")
    levels = next(n for n in range(1, 7) if _RADIX**n >= min(bounds(size)[1], MAX_ROWS))
    found = full(builder, values.shape, 0, DType.I64)
    for level in reversed(range(levels)):
        tried = found + unsqueeze((iota(builder, _RADIX - 1) + 1) * _RADIX**level, 1)
        holds = pointwise("and", tried < size, _taken(rising, tried) <= values)
        found = found + reduce("add", cast(holds, DType.I64), [0], keep=False) * _RADIX**level
    return found


def _taken(x: Tensor, *indices: Tensor) -> Tensor:
    """Gathers with clamped indices, since a GPU goes on after a check has failed."""
    clamped = (
        broadcast_to(clamp(index, 0, size - 1), indices[0].shape)
        for index, size in zip(indices, x.shape, strict=False)
    )
    return x.builder.emit(p.Gather(0), x, *clamped)
