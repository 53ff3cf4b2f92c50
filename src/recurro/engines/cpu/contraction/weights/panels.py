"""Packs a product's weights in the order in which its tiles read them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from recurro.engines.cpu.contraction.multipliers import DepthRuns, Multiplier
from recurro.engines.cpu.contraction.schedule import Tiling
from recurro.engines.cpu.contraction.weights.matrices import FedMatrix, matrix_of
from recurro.ir.dims import Dim, Symbol, ceil_divide, minimum, stride_of, substitute, symbols_of
from recurro.lower.kernels import Contraction, Map, Product, Store
from recurro.lower.offsets import nominal, points, ravel, strides
from recurro.lower.scalar import Buffer, Choose, Load, Rewriter, Scalar, choose, extent, new_axis, walk
from recurro.lower.views import converted, number

#: Addresses this far apart share a set of L1. Five lines more spread a dozen streams over all its sets.
_WAY_BYTES, _STAGGER_BYTES = 4096, 320


@dataclass(frozen=True)
class Panels:
    """Weights as [batch][panel][the product's axes][vector][sum][lane][depth], which `packing` stores.

    The last of the product's axes counts the multiplier's steps. For a tiling that goes `by_columns`, the
    vector and the sum come before the product's axes.
    `start` is the offset of a panel, in terms of the kernel's batch axes and `panel`, `size` its length, and
    `pitch` the distance to the next. Panels that already lie in that order need no packing.
    """

    buffer: Buffer
    packing: Map | None
    panel: Symbol
    start: Dim
    size: Dim
    pitch: Dim


@dataclass(frozen=True, eq=False)
class Repacking(Map):
    """The packing of a matrix. Its axes end with the product's, the vector and the lane, and it has `span`
    stores for each sum."""

    matrix: FedMatrix = field(kw_only=True)
    span: int = field(kw_only=True)
    #: The distances between the vectors of successive steps, and between those of a step.
    pitches: tuple[Dim, Dim] = field(kw_only=True)

    @property
    def outer(self) -> tuple[Symbol, ...]:
        """The axes that choose a panel."""
        return self.axes[: -2 - len(self.matrix.summed)]


def repacked_matrix(
    kernel: Contraction, term: Product, tiling: Tiling, multiplier: Multiplier
) -> FedMatrix | None:
    """The weights' matrix, if they are packed by a `Repacking`."""
    matrix = matrix_of(kernel, term, tiling.lanes)
    if matrix is None or isinstance(multiplier, DepthRuns):
        return None
    is_short = matrix.along_depth and nominal(extent(term.axes[-1])) < tiling.lanes * multiplier.depth
    return None if is_short else matrix


def _first_unit(vector: Dim, units: Dim, lanes: int) -> Dim:
    """Where a vector begins. One that would pass a known end moves back; else the last one is masked."""
    return minimum(
        vector * lanes, max(units - lanes, 0) if isinstance(units, int) else (units - 1) // lanes * lanes
    )


def _in_steps(
    term: Product, depth: int, places: Sequence[Dim]
) -> tuple[tuple[Symbol, ...], list[list[Scalar]]]:
    """Its axes with the last one in steps, and for each sum the weights at some `places` of one step.

    A last step that would pass the end moves back, and has zeros for the elements that it meets again."""
    *taps, axis = term.axes
    if depth == 1:
        return term.axes, [[weight] for weight in term.weights.values()]
    step = new_axis("depth", ceil_divide(extent(axis), depth))
    first = minimum(step.dim * depth, extent(axis) - depth)
    return (*taps, step), [
        [
            choose([k - step.dim * depth], Rewriter({axis: k})(weight), number(0, weight.dtype))
            for k in (first + n for n in places)
        ]
        for weight in term.weights.values()
    ]


def panels_of(kernel: Contraction, term: Product, tiling: Tiling, multiplier: Multiplier) -> Panels:
    return _in_place(kernel, term, tiling, multiplier) or packed_panels(kernel, term, tiling, multiplier)


def _in_place(kernel: Contraction, term: Product, tiling: Tiling, multiplier: Multiplier) -> Panels | None:
    """Each member of the batch must be one panel."""
    (weight, *others), width = term.weights.values(), tiling.width * tiling.lanes
    if others or not isinstance(weight, Load) or weight.buffer.role != "scratch" or multiplier.depth > 1:
        return None
    if tiling.by_columns and tiling.width > 1:
        return None
    axes = (*term.axes, kernel.unit)
    if (
        weight.buffer.dtype is not multiplier.weights
        or extent(kernel.unit) != width
        or strides(weight.offset, axes) != [points(axes[n + 1 :]) for n in range(len(axes))]
    ):
        return None
    size, pitch = points(axes), stride_of(weight.offset, kernel.batch[-1]) if kernel.batch else None
    start = substitute(weight.offset, dict.fromkeys(axes, 0))
    return Panels(weight.buffer, None, new_axis("panel", 1), start, size, size if pitch is None else pitch)


def weight_batch(kernel: Contraction, term: Product) -> list[Symbol]:
    """The batch axes along which a product's weights change."""
    return [axis for axis in kernel.batch if any(axis in x.symbols for x in term.weights.values())]


def packed_panels(
    kernel: Contraction, term: Product, tiling: Tiling, multiplier: Multiplier, *, staggered: bool = False
) -> Panels:
    """Panels that are read side by side are `staggered`, so that they do not fall in the same cache sets."""
    units, dtype, depth = extent(kernel.unit), multiplier.weights.computed_as, multiplier.depth
    # A long run is copied as a vector, and the weights of a short step are interleaved.
    run = [new_axis("run", depth)] if isinstance(multiplier, DepthRuns) else []
    places: Sequence[Dim] = [run[0].dim] if run else range(depth)
    axes, weights = _in_steps(term, depth, places)
    batch = weight_batch(kernel, term)
    panel, vector = new_axis("panel", tiling.panels(units)), new_axis("vector", tiling.width)
    lane = new_axis("lane", min(units, tiling.lanes) if isinstance(units, int) else tiling.lanes)
    outer = (*batch, panel, *axes, vector)
    assert len({*outer, lane}) == len(outer) + 1, "axes with the same name and extent are one axis"
    columns = len(weights) * tiling.lanes * depth
    pitch = size = points((*axes, vector)) * columns
    if staggered and size * multiplier.weights.itemsize % _WAY_BYTES == 0:
        pitch += _STAGGER_BYTES // multiplier.weights.itemsize
    start = _number((*batch, panel)) * pitch
    cell = tiling.lanes * depth
    step_pitch, column_pitch = (
        (cell, points(axes) * cell) if tiling.by_columns else (tiling.width * columns, cell)
    )
    offset = start + _number(axes) * step_pitch + vector.dim * len(weights) * column_pitch + lane.dim * depth
    buffer = Buffer(multiplier.weights, points((*batch, panel)) * pitch)

    unit = _first_unit(panel.dim * tiling.width + vector.dim, units, tiling.lanes) + lane.dim
    inside = [] if isinstance(units, int) else [units - 1 - unit]
    stores = []
    matrix, trivial = repacked_matrix(kernel, term, tiling, multiplier), [x for x in outer if extent(x) == 1]
    cases = [{}] if matrix else cases_of(batch, term, trivial + [lane] * (extent(lane) == 1))
    for case in cases:
        rewrite = Rewriter({**case, kernel.unit: Rewriter(case).index(unit)})
        for column, (n, place) in itertools.product(range(len(weights)), enumerate(places)):
            weight = converted(rewrite(weights[column][n]), dtype)
            value = choose(map(rewrite.index, inside), weight, number(0, dtype))
            stores.append(Store(buffer, rewrite.index(offset) + column * column_pitch + place, value))
    parts = (
        tuple(axis for axis in (*outer, lane, *run) if axis not in cases[0]),
        tuple(stores),
        kernel.sources,
    )
    packing = (
        Repacking(*parts, matrix=matrix, span=depth, pitches=(step_pitch, column_pitch))
        if matrix
        else Map(*parts)
    )
    return Panels(buffer, packing, panel, start, size, pitch)


def _number(axes: Sequence[Symbol]) -> Dim:
    return ravel([axis.dim for axis in axes], [extent(axis) for axis in axes])


def cases_of(
    batch: Sequence[Symbol], term: Product, trivial: Sequence[Symbol] = ()
) -> list[Mapping[Symbol, Dim]]:
    """Values for the axes that are not looped over: those of extent 1, and any that only selects a weight."""
    conditions = (c for x in walk(term.weights.values()) if isinstance(x, Choose) for c in x.conditions)
    selecting = {symbols_of(condition) for condition in conditions}
    sizes = {
        a: n for a in batch if frozenset([a]) in selecting and isinstance(n := extent(a), int) and n <= 16
    }
    sizes |= dict.fromkeys(trivial, 1)
    return [
        dict(zip(sizes, values, strict=True)) for values in itertools.product(*map(range, sizes.values()))
    ]
