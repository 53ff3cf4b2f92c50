"""The ops that unpack and pack ragged tensors, whose rows lie end to end, and the scan of their real steps.

Such a tensor is the steps [N, *features] of all rows, with the offsets [B + 1] of each. Offsets count
elements, of which a step takes `pitch`. `what` names the tensor in a fault.
"""

from collections.abc import Sequence

from recurro.errors import ShapeError
from recurro.ir.dims import Dim, bounds
from recurro.ir.dtype import DType
from recurro.ops import primitives as p
from recurro.ops.array import (
    bounded,
    cast,
    concat,
    full,
    iota,
    move_axis,
    narrow,
    reduce,
    squeeze,
    unsqueeze,
    where,
)
from recurro.ops.builder import Tensor, broadcast_to, pointwise, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.elementwise.arithmetic import clamp
from recurro.ops.composites.operands import check_shape
from recurro.ops.control import Step, scan
from recurro.ops.scaled import CompositeBuilder

#: The search for the row of a step tries this many at a time.
_RADIX = 16
MAX_ROWS = _RADIX**6
#: A layer packs its rows if padding would make them this many times as large, and that many steps more. It
#: then needs no more workspace than with padding, for which the caller has made room.
_SPARSE, _FEW_STEPS = 6, 2048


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
    if isinstance(packed.builder, CompositeBuilder):
        packed.builder.ragged[lengths] = starts, count
    if count == 0:
        return [full(packed.builder, (*room.shape, longest, *packed.shape[1:]), 0, packed.dtype), lengths]
    time = iota(packed.builder, longest)
    places = where(time < unsqueeze(lengths, 1), unsqueeze(starts, 1) + time, 0)
    return [taken(packed, places), lengths]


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
    row = last_at_most(starts, steps)
    time = steps - taken(starts, row)
    inside = pointwise("and", time >= 0, time < taken(lengths, row))
    return where(
        reshape(inside, (count, *[1] * len(features))), taken(rows, row, time), before if keep else 0
    )


def sparse_rows(lengths: Tensor | None, steps: Dim) -> tuple[Tensor, Dim] | None:
    """The rows' starts and the steps of the ragged tensor with these lengths, if it is nearly all padding."""
    if lengths is None or not isinstance(lengths.builder, CompositeBuilder):
        return None
    if (found := lengths.builder.ragged.get(lengths)) is None or bounds(steps)[1] < 2:
        return None
    is_sparse = lengths.guards.at_least(lengths.shape[0] * steps, _SPARSE * (found[1] + steps) + _FEW_STEPS)
    return found if is_sparse else None


def scan_real_steps(
    step: Step,
    states: Sequence[Tensor],
    x: Tensor,
    lengths: Tensor,
    rows: tuple[Tensor, Dim],
    reverse: Sequence[bool],
) -> tuple[list[Tensor], Tensor]:
    """Gives the last states [G, B, H] and the yields [T, G, B, H] of a packed scan over x [T, B, I].

    The padded x and yields are only views. Rows of length 0 take one spare step, and end with states of zero.
    """
    (starts, count), (longest, batch, width), groups = rows, x.shape, len(reverse)
    entries, is_real = iota(x.builder, count + longest), lengths > 0
    row = last_at_most(starts, entries)
    packed = reshape(taken(x, entries - taken(starts, row), row), (count + longest, 1, 1, width))
    spans = [where(is_real, clamp(starts, 0, count), count), clamp(lengths, 1, longest)]
    finals, (y,) = scan(
        x.builder,
        step,
        [unsqueeze(move_axis(state, 1, 0), 2) for state in states],
        [broadcast_to(packed, (count + longest, groups, 1, width))],
        count + longest,
        reverse=reverse,
        lengths=concat([unsqueeze(part, 0) for part in spans], 0),
        longest=longest,
    )
    time = unsqueeze(iota(x.builder, longest), 1)
    y = where(reshape(time < lengths, (longest, batch, 1, 1)), taken(squeeze(y, 2), starts + time), 0)
    finals = [where(unsqueeze(is_real, 1), move_axis(squeeze(state, 2), 0, 1), 0) for state in finals]
    return finals, move_axis(y, 2, 1)


def rows_between(offsets: Tensor, count: Dim, what: str) -> tuple[Tensor, Tensor]:
    """The starts and lengths of rows that fill `count` steps. A call fails if their `offsets` leave a gap."""
    check_shape(what, offsets, ("rows + 1",))
    rows = offsets.shape[0] - 1
    if not offsets.dtype.is_integer or not offsets.guards.at_least(rows, 1):
        got = f"{offsets.dtype}{offsets.guards.show(offsets.shape)}"
        raise ShapeError(f"{what}: expected at least two integers, got {got}")
    first = bounded(narrow(offsets, 0, 0, 1), 0, 0, f"{what}: its first entry")
    last = bounded(narrow(offsets, 0, rows, 1), count, count, f"{what}: its last entry")
    offsets = concat([first, bounded(narrow(offsets, 0, 1, rows - 1), 0, count, what), last], 0)
    starts = narrow(offsets, 0, 0, rows)
    return starts, bounded(narrow(offsets, 0, 1, rows) - starts, 0, count, f"{what}: the length of a row")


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


def last_at_most(rising: Tensor, values: Tensor) -> Tensor:
    """For each value, the last place in `rising` that holds no more than it, or else 0."""
    builder, size = rising.builder, rising.shape[0]
    if not rising.guards.at_least(MAX_ROWS, size):
        raise ShapeError(f"expected at most {MAX_ROWS:,} rows, got {rising.guards.show([size])}")
    levels = next(n for n in range(1, 7) if _RADIX**n >= min(bounds(size)[1], MAX_ROWS))
    found = full(builder, values.shape, 0, DType.I64)
    for level in reversed(range(levels)):
        tried = found + unsqueeze((iota(builder, _RADIX - 1) + 1) * _RADIX**level, 1)
        holds = pointwise("and", tried < size, taken(rising, tried) <= values)
        found = found + reduce("add", cast(holds, DType.I64), [0], keep=False) * _RADIX**level
    return found


def taken(x: Tensor, *indices: Tensor) -> Tensor:
    """Gathers with clamped indices, since a GPU goes on after a check has failed."""
    clamped = (
        broadcast_to(clamp(index, 0, size - 1), indices[0].shape)
        for index, size in zip(indices, x.shape, strict=False)
    )
    return x.builder.emit(p.Gather(0), x, *clamped)
