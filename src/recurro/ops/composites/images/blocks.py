"""Ops that move blocks of elements between the channels and the axes after them."""

import math
from typing import Literal, TypeAlias

from recurro.errors import ShapeError
from recurro.ir.dims import product
from recurro.ops.array import full, iota, move_axis, narrow, scatter, transpose
from recurro.ops.builder import Tensor, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.network.sliding import Ints, sliding
from recurro.ops.composites.precision import rounded_once

#: Whether the channel comes after the position in the block (DCR) or before it (CRD).
Mode: TypeAlias = Literal["DCR", "CRD"]


@composite("depth_to_space", onnx="DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Mode = "DCR") -> Tensor:
    b = _checked(x, blocksize)
    n, c, h, w = x.shape[0], x.shape[1] // (b * b), *x.shape[2:]
    y = move_axis(reshape(x, (n, b, b, c, h, w)), 3, 1) if mode == "DCR" else reshape(x, (n, c, b, b, h, w))
    return reshape(transpose(y, (0, 1, 4, 2, 5, 3)), (n, c, h * b, w * b))


@composite("space_to_depth", onnx="SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Mode = "DCR") -> Tensor:
    b = _checked(x, blocksize)
    n, c, h, w = *x.shape[:2], x.shape[2] // b, x.shape[3] // b
    y = transpose(reshape(x, (n, c, h, b, w, b)), (0, 1, 3, 5, 2, 4))
    return reshape(move_axis(y, 1, 3) if mode == "DCR" else y, (n, c * b * b, h, w))


@composite("col2im", onnx="Col2Im")
@rounded_once
def col2im(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    """Adds each element to the pixel that a sliding window would have read it from."""
    image, block = image_shape.sizes("image_shape"), tuple(block_shape.ints("block_shape"))
    size, taps = product(image), math.prod(block)
    pixels = reshape(iota(x.builder, size), (1, 1, *image))
    places = sliding(pixels, block, strides, dilations, pads, "NOTSET").windows(pixels + 1, 0)
    count = product(places.shape[: pixels.rank])
    if x.rank != 3 or not (x.guards.equal(x.shape[1] % taps, 0) and x.guards.equal(x.shape[2], count)):
        raise ShapeError(
            f"shape {x.guards.show(x.shape)} does not hold {x.guards.show([count])} blocks of {taps}"
        )
    batch, channels = x.shape[0], x.shape[1] // taps
    sums = scatter(
        full(x.builder, (batch, channels, 1 + size), 0, x.dtype),
        move_axis(reshape(x, (batch, channels, taps, count)), 2, 3),
        [reshape(places, (count, taps))],
        2,
        "pixels",
        "add",
    )
    return reshape(narrow(sums, 2, 1, size), (batch, channels, *image))  # Place 0 took the padding.


def _checked(x: Tensor, blocksize: int) -> int:
    if x.rank != 4 or blocksize < 1:
        raise ShapeError(f"cannot move blocks of size {blocksize} in shape {x.guards.show(x.shape)}")
    return blocksize
