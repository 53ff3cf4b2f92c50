"""Lays out images with their channels last.

For an engine that gathers, each pixel's channels start at a multiple of 16 bytes, so that it can copy them in
pieces of that size. What lies between one pixel and the next is never written.
"""

from recurro.ir.dims import Dim, Shape, product
from recurro.ir.dtype import DType
from recurro.lower.offsets import Index, is_multiple, ravel
from recurro.lower.scalar import Buffer, Load
from recurro.lower.translate.block import Block
from recurro.lower.views import Region, View

_PIECE_BYTES = 16
#: Channels are not spread over more than this many times their own room.
_MOST_GROWTH = 3


def image_region(block: Block, dtype: DType, shape: Shape, axis: int = 1, groups: int = 1) -> Region:
    """Makes room for images whose channels are `axis`. Each of their `groups` starts afresh."""
    channels, others = shape[axis] // groups, [n for n in range(len(shape)) if n != axis]
    if (pitch := _pitch(block, dtype, channels)) == channels:
        return Region.scratch(dtype, shape, (*others, axis))
    sizes = (*(shape[n] for n in others), groups, pitch)

    def offset(i: Index) -> Dim:
        return ravel((*(i[n] for n in others), i[axis] // channels, i[axis] % channels), sizes)

    return Region(Buffer(dtype, product(sizes)), shape, offset)


def as_image(block: Block, x: View, axis: int = 1, groups: int = 1) -> View:
    """Gives `x` as a load from such a region, or from one that is as good."""
    channels, order = x.shape[axis] // groups, (*(n for n in range(len(x.shape)) if n != axis), axis)
    if _pitch(block, x.dtype, channels) == channels:
        return block.strided(x, order) if block.has_unit_stride(x, axis) else block.stored(x, order)
    index = list(block.index(x.shape))
    index[axis] = block.index([groups])[0] * channels
    first, piece = x.at(tuple(index)), _PIECE_BYTES // x.dtype.itemsize
    is_aligned = (
        isinstance(first, Load) and is_multiple(first.offset, piece) and is_multiple(first.buffer.size, piece)
    )
    if is_aligned and block.has_unit_stride(x, axis):
        return block.strided(x, order)
    block.fill(region := image_region(block, x.dtype, x.shape, axis, groups), x)
    return region.view


def _pitch(block: Block, dtype: DType, channels: Dim) -> Dim:
    if not (block.options.gathers and dtype.computed_as is DType.F32 and isinstance(channels, int)):
        return channels
    pitch = channels + -channels % (_PIECE_BYTES // dtype.itemsize)
    return pitch if pitch <= _MOST_GROWTH * channels else channels
