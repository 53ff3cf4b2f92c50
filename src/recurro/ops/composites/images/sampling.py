"""GridSample, and the interpolation filters that it shares with Resize."""

from typing import Literal, TypeAlias

from recurro.errors import ShapeError
from recurro.ir.dims import Dim
from recurro.ir.dtype import DType
from recurro.ops.array import cast, iota, move_axis, narrow, reduce, unsqueeze, where
from recurro.ops.builder import Tensor, pointwise, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.elementary import absolute, floor, logical_and, round_to_even
from recurro.ops.composites.elementwise.arithmetic import clamp
from recurro.ops.composites.tensors.indexing import take
from recurro.ops.composites.tensors.patterns import along

Interpolation: TypeAlias = Literal["nearest", "linear", "cubic"]

#: How far from a point each filter reaches.
RADIUS = {"linear": 1, "cubic": 2}


def neighbours(points: Tensor, radius: Dim) -> Tensor:
    """The `radius` whole numbers on either side of each point, along a new last axis."""
    return unsqueeze(floor(points), -1) + cast(iota(points.builder, 2 * radius) + (1 - radius), points.dtype)


def filter_weights(distance: Tensor, mode: Interpolation, a: float = -0.75) -> Tensor:
    """Gives the weight of a tap at each distance: a tent, or Keys's cubic with the coefficient `a`."""
    d = absolute(distance)
    if mode == "linear":
        return pointwise("max", 1 - d, 0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return where(d >= 2, 0, where(d <= 1, near, far))


def is_inside(index: Tensor, size: Dim) -> Tensor:
    return logical_and(index >= 0, index <= size - 1)


@composite("grid_sample", onnx="GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: bool = False,
    mode: Interpolation = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    guards, rank = x.guards, x.rank - 2
    if rank < 1 or grid.rank != x.rank or not guards.same_shape(grid.shape[:: rank + 1], (x.shape[0], rank)):
        raise ShapeError(
            f"a grid of shape {guards.show(grid.shape)} does not suit shape {guards.show(x.shape)}"
        )
    dtype = x.dtype.computed_as if x.dtype.is_float else DType.F64
    places = [along(iota(x.builder, x.shape[0]), 0, 1 + 2 * rank)]
    weights, kept = x.builder.constant(1, dtype), x.builder.constant(True)
    for axis, size in enumerate(x.shape[2:]):
        unit = cast(narrow(grid, -1, rank - 1 - axis, 1), grid.dtype.computed_as) + 1
        points = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        points = reshape(points, (*grid.shape[:-1], *[1] * (rank - 1)))
        taps = unsqueeze(round_to_even(points), -1) if mode == "nearest" else neighbours(points, RADIUS[mode])
        if mode != "nearest":
            tap_weights = filter_weights(taps - unsqueeze(points, -1), mode)
            weights = weights * cast(move_axis(tap_weights, -1, axis - rank), dtype)
        taps = move_axis(taps, -1, axis - rank)
        if padding_mode == "zeros":
            kept = logical_and(kept, is_inside(taps, size))
        elif padding_mode == "reflection":
            taps = _reflected(taps, size, align_corners)
        places.append(cast(clamp(taps, 0, size - 1), DType.I64))
    values = where(unsqueeze(kept, -1), cast(take(move_axis(x, 1, -1), places, 0), dtype), 0)
    y = reduce("add", values * unsqueeze(weights, -1), range(-1 - rank, -1), keep=False)
    return cast(move_axis(y, -1, 1), x.dtype)


def _reflected(index: Tensor, size: Dim, align_corners: bool) -> Tensor:
    """Mirrors an index into range, at the centres of the outermost elements or else at their outer edges."""
    if index.guards.equal(size, 1):
        return index
    margin, span = (0.0, size - 1) if align_corners else (0.5, size)
    return span - absolute(pointwise("rem", absolute(index + margin), 2 * span) - span) - margin
