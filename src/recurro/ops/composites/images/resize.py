"""ONNX's Resize, which is done one axis at a time."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, TypeAlias

import numpy as np

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import Dim, ceil_divide, maximum, minimum
from recurro.ir.dtype import DType
from recurro.ops.array import axis_of, cast, iota, reduce, repeat_each, split, unsqueeze, where
from recurro.ops.builder import Tensor, pointwise, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.elementary import ceil, equal, floor, round_to_even
from recurro.ops.composites.images.sampling import (
    RADIUS,
    Interpolation,
    filter_weights,
    is_inside,
    neighbours,
)
from recurro.ops.composites.network.sliding import Ints
from recurro.ops.composites.quantized.quantization import saturated
from recurro.ops.composites.tensors.indexing import take
from recurro.ops.composites.tensors.patterns import along

Policy: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]
#: "simple" is what opsets before 11 do: floor where the axis grows, and ceil where it shrinks.
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple"]
Coordinates: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]


@dataclass(frozen=True)
class Stretch:
    """The resizing of one axis, from `old` elements to `new`, at the scale `up / down`."""

    axis: int
    old: Dim
    new: Dim
    up: Tensor
    down: Dim


@composite("resized_shape", method=None)
def resized_shape(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: Policy = "stretch",
) -> Tensor:
    chosen = _axes(x, axes)
    old, ratios = (
        [x.shape[axis] for axis in chosen],
        _ratios(x, chosen, scales, sizes, keep_aspect_ratio_policy),
    )
    if isinstance(ratios, Tensor):
        return cast(x.builder.constant(old, DType.F32) * ratios, DType.I64)
    if sizes is not None and _is_given(sizes) and keep_aspect_ratio_policy == "stretch":
        return sizes
    half = int(_is_given(sizes))
    new = [(2 * n * up + half * down) // (2 * down) for n, (up, down) in zip(old, ratios, strict=True)]
    return x.builder.constant(new, DType.I64)


@composite("resize", onnx="Resize", sized_by="resized_shape")
def resize(
    shape: Tensor,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: bool = False,
    axes: Ints | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Interpolation = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor:
    chosen, coordinates = _axes(x, axes), coordinate_transformation_mode
    ratios = _ratios(x, chosen, scales, sizes, keep_aspect_ratio_policy)
    pairs = [(up, 1) for up in split(ratios, len(chosen))] if isinstance(ratios, Tensor) else ratios
    crops = _crops(roi, len(chosen)) if coordinates == "tf_crop_and_resize" else [None] * len(chosen)
    y = x if mode == "nearest" else cast(x, x.dtype.computed_as if x.dtype.is_float else DType.F64)
    outside = []
    for axis, new, (up, down), crop in zip(chosen, shape.sizes("sizes"), pairs, crops, strict=True):
        factor = None if isinstance(up, Tensor) else _whole_factor(x.shape[axis], new, up, down)
        if factor == 1 and crop is None:
            continue
        if factor and mode == "nearest" and (coordinates, nearest_mode) in _REPEATING:
            y = repeat_each(y, axis, factor)
            continue
        up = cast(up, DType.F64) if isinstance(up, Tensor) else x.builder.constant(up, DType.F64)
        stretch = Stretch(axis, x.shape[axis], new, up, down)
        points = _source_points(stretch, coordinates, crop)
        if mode == "nearest":
            y = take(y, [_nearest(points, nearest_mode, stretch)], axis)
        else:
            y = _filtered(y, stretch, points, mode, cubic_coeff_a, antialias, exclude_outside)
        if crop is not None:
            outside.append(along(is_inside(points, stretch.old), axis, x.rank))
    for inside in outside:
        y = where(inside, y, extrapolation_value)
    return (
        saturated(round_to_even(y), x.dtype) if y.dtype.is_float and x.dtype.is_integer else cast(y, x.dtype)
    )


#: In these modes a whole scale repeats each element.
_REPEATING = {
    ("asymmetric", "floor"),
    ("asymmetric", "simple"),
    ("tf_half_pixel_for_nn", "floor"),
    *itertools.product(
        ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
        ("round_prefer_floor", "round_prefer_ceil"),
    ),
}


def _whole_factor(old: Dim, new: Dim, up: Dim, down: Dim) -> int | None:
    factor = 1 if old == 0 else new // old
    return factor if isinstance(factor, int) and (new, up) == (factor * old, factor * down) else None


def _source_points(s: Stretch, coordinates: Coordinates, crop: tuple[Tensor, Tensor] | None) -> Tensor:
    """Gives the position of each new element among the old. Dividing last, in float64, keeps ties exact."""
    index = cast(iota(s.up.builder, s.new), DType.F64)
    if crop is not None:
        start, end = crop
        if index.guards.equal(s.new, 1):
            return index + (start + end) / 2 * (s.old - 1)
        return start * (s.old - 1) + index * (end - start) * (s.old - 1) / (s.new - 1)
    match coordinates:
        case "align_corners":
            return index * (s.old - 1) / maximum(s.new - 1, 1)
        case "pytorch_half_pixel" if (is_long := minimum(s.new - 1, 1)) != 1:
            return ((index + 0.5) * s.down / s.up - 0.5) * is_long
        case "asymmetric":
            return index * s.down / s.up
        case "tf_half_pixel_for_nn":
            return (index + 0.5) * s.down / s.up
        case "half_pixel_symmetric":
            return ((2 * index + 1 - s.new) * s.down / s.up + (s.old - 1)) / 2
    return (index + 0.5) * s.down / s.up - 0.5


def _nearest(points: Tensor, rounding: Rounding, s: Stretch) -> Tensor:
    if rounding == "simple":
        return cast(where(s.up < s.down, ceil(points), floor(points)), DType.I64)
    shifted = points + {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    return cast(floor(shifted) if rounding in ("floor", "round_prefer_ceil") else ceil(shifted), DType.I64)


def _filtered(
    x: Tensor,
    s: Stretch,
    points: Tensor,
    mode: Interpolation,
    a: float,
    antialias: bool,
    exclude_outside: bool,
) -> Tensor:
    """Interpolates along one axis. With `antialias`, the filter is widened by as much as the axis shrinks."""
    radius: Dim = RADIUS[mode]
    if antialias:
        radius = maximum(radius, ceil_divide(2 * radius * s.old, maximum(2 * s.new - 1, 1)))
    taps = neighbours(points, radius)
    distance = taps - unsqueeze(points, 1)
    if antialias:
        distance = distance * pointwise("min", s.up / s.down, 1)
    weights = filter_weights(distance, mode, a)
    if exclude_outside:
        weights = where(is_inside(taps, s.old), weights, 0)
    if antialias or exclude_outside:
        weights = weights / reduce("add", weights, [1])
    weights = reshape(cast(weights, x.dtype), (*weights.shape, *[1] * (x.rank - 1 - s.axis)))
    values = take(x, [cast(taps, DType.I64)], s.axis)
    if antialias:
        # The taps reach beyond the filter, where a product with zero would still spread NaN.
        values = where(equal(weights, 0), 0, values)
    return reduce("add", values * weights, [s.axis + 1], keep=False)


def _axes(x: Tensor, axes: Ints | None) -> list[int]:
    chosen = [axis_of(axis, x.rank) for axis in axes or range(x.rank)]
    if len(set(chosen)) < len(chosen):
        raise ModelError(f"axes: {chosen} names an axis twice")
    return chosen


def _is_given(x: Tensor | None) -> bool:
    """Tells whether an optional operand is present. Opset 11 writes an absent one as an empty tensor."""
    return x is not None and not x.guards.equal(x.type.size, 0)


def _ratios(
    x: Tensor, axes: Sequence[int], scales: Tensor | None, sizes: Tensor | None, policy: Policy
) -> Tensor | list[tuple[Dim, Dim]]:
    """Gives each axis's scale as a fraction, or `scales` itself if it is not known until run time."""
    guards = x.guards
    given = [operand for operand in (scales, sizes) if operand is not None and _is_given(operand)]
    if len(given) != 1:
        raise ModelError("expected either scales or sizes")
    if not guards.same_shape(given[0].shape, (len(axes),)):
        raise ShapeError(f"expected {len(axes)} scales or sizes, got shape {guards.show(given[0].shape)}")
    if given[0] is scales:
        return given[0] if given[0].known is None else [_fraction(scale) for scale in given[0].known.flat]
    ratios = list(zip(given[0].sizes("sizes"), (x.shape[axis] for axis in axes), strict=True))
    if policy == "stretch":
        return ratios
    best = ratios[0]
    for up, down in ratios[1:]:
        if guards.at_least(up * best[1], best[0] * down) == (policy == "not_smaller"):
            best = up, down
    if guards.equal(best[1], 0):
        raise ShapeError(f"shape {guards.show(x.shape)} has no aspect ratio to keep")
    return [best] * len(axes)


def _fraction(scale: np.floating) -> tuple[int, int]:
    """Finds the simple fraction that a stored scale was rounded from.

    That keeps sizes symbolic, and makes 10 * 0.7 come to 7, as the float32 product does.
    """
    if not 2**-20 <= scale <= 2**20:
        raise ModelError(f"scales: expected values from 2^-20 to 2^20, got {scale}")
    nearest = (Fraction(float(scale)).limit_denominator(1 << bits) for bits in itertools.count())
    return next(f for f in nearest if type(scale)(f) == scale).as_integer_ratio()


def _crops(roi: Tensor | None, count: int) -> Sequence[tuple[Tensor, Tensor] | None]:
    if roi is None or not roi.guards.same_shape(roi.shape, (2 * count,)):
        raise ShapeError(f"roi: tf_crop_and_resize needs {count} starts and {count} ends")
    ends = split(cast(roi, DType.F64), 2 * count)
    return list(zip(ends[:count], ends[count:], strict=True))
