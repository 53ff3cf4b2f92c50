"""Cuts a recurrence down to one chunk of its steps."""

from dataclasses import replace

from recurro.ir.dims import Dim, Symbol
from recurro.ir.dtype import DType
from recurro.lower.kernels import Carry, Recurrence, Store, is_reversed
from recurro.lower.offsets import flat, points
from recurro.lower.scalar import Apply, Buffer, Load, Position, Read, Rewriter, choose, new_axis, position
from recurro.lower.views import converted
from recurro.runtime.cuda.commands import StepChunk


def new_chunk(total: Dim, room: Dim) -> StepChunk:
    """The symbols of a chunk of at most `room` steps, out of `total`."""
    number, first = new_axis("number", total), new_axis("first", total)
    return StepChunk(number, first, Symbol("steps", 1, room), new_axis("place", room))


def window(kernel: Recurrence, chunk: StepChunk) -> Recurrence:
    """The recurrence over one chunk of its steps. A group that runs backwards takes chunks from the end."""
    time, first = new_axis("moment", chunk.steps.dim), chunk.first.dim
    start = first + is_reversed(kernel.reverse, position(kernel.group)) * (
        chunk.total - chunk.steps.dim - 2 * first
    )
    rewrite = Rewriter({kernel.time: start + time.dim})
    return replace(
        kernel,
        time=time,
        carries=tuple(_resumed(kernel, carry, chunk) for carry in kernel.carries),
        stages=tuple(stage.rewritten(rewrite) for stage in kernel.stages),
        lengths=kernel.lengths and Apply("sub", (converted(kernel.lengths, DType.I64), Position(start))),
    )


def _resumed(kernel: Recurrence, carry: Carry, chunk: StepChunk) -> Carry:
    """The carry, made to start from the chunk before and to leave its value for the next.

    Chunks hand it on through two copies in turn, since no kernel may load what it stores.
    """
    axes, number = (kernel.group, kernel.row, carry.unit), chunk.number.dim
    handed = Buffer(carry.current.dtype, 2 * points(axes))
    earlier = Load(handed, (number + 1) % 2 * points(axes) + flat(axes))
    later = Store(handed, number % 2 * points(axes) + flat(axes), Read(carry.current, position(carry.unit)))
    return replace(carry, initial=choose([number - 1], earlier, carry.initial), finals=(*carry.finals, later))
