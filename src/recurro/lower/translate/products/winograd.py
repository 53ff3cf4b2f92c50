"""Translates large 3 x 3 convolutions by Winograd's minimal filtering, in up to a quarter of the products.

Each tile of the input is evaluated at a few points, as the filter was beforehand. A batch of matrix products
multiplies the two and sums over the channels, and the tile of results is interpolated from those sums.
Tiles whose values differ too much in size are then done again, directly.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from recurro.ir.dims import Dim, Shape, Symbol, bounds, ceil_divide, product
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import IRGraph, TensorType
from recurro.lower import views
from recurro.lower.kernels import LARGE_WEIGHT_BYTES, Chunk, Loop, Map, Store
from recurro.lower.offsets import Index, nominal, ravel, unravel
from recurro.lower.rewrite.finish import finished
from recurro.lower.scalar import Apply, Scalar, added
from recurro.lower.translate.block import Block, axes_of
from recurro.lower.translate.products.convolutions import with_padding
from recurro.lower.translate.products.matmul import matmul
from recurro.lower.translate.products.winograd_check import TileCheck, can_check
from recurro.lower.views import Region, View, number
from recurro.ops import primitives as p
from recurro.ops.primitives.pointwise import widened

#: For each length of a tile, the points besides 0, infinity and their own negatives. These lose about a third
#: as much to rounding as 1 and 2 would.
_POINTS: Mapping[int, tuple[float, ...]] = {2: (1.0,), 4: (0.625, 1.5)}
#: Smaller convolutions gain too little to be worth any accuracy.
_LEAST_PRODUCTS = 10_000_000
#: The transformed filter is up to four times as large, and needs this many tiles to pay for being read.
_LEAST_TILES = 24
#: What moving a value through a transform costs, in multiply-adds.
_TRANSFORM_COST = 16
#: Up to this many sums stay cached, and lie tile by tile, as they are read. More lie as they are written.
_CACHED = 1 << 20
_CHANNELS_LAST = (0, 2, 3, 1)
#: A model's variants may hold a filter transformed for long and for short tiles: six more copies of it.
_COPIES = 6


def largest_filter(graph: IRGraph) -> float:
    """The bytes of the largest filter to transform, so that copies at most double a large model's weights.

    The small filters go first: they meet the large images, and so gain the most.
    """
    weights = sum(node.attributes["value"].nbytes for node in graph.walk() if node.op == p.Constant.name)
    filters = (node.operands[1] for node in graph.walk() if node.op == p.Conv.name)
    sizes = Counter(nominal(product(w.shape)) * w.dtype.itemsize for w in filters if w.shape[2:] == (3, 3))
    copies = 0
    for size in sorted(sizes) if weights > LARGE_WEIGHT_BYTES else ():
        if (copies := copies + _COPIES * size * sizes[size]) > weights:
            return size - 1
    return math.inf


def winograd(block: Block, op: p.Conv, x: View, w: View, result: TensorType) -> View | None:
    """Translates a convolution by Winograd's transforms, or gives None if it is better done directly."""
    plain = op.groups == 1 and op.strides == (1, 1) and w.shape[2:] == (3, 3) and result.dtype is DType.F32
    fits = plain and x.size != 0 and nominal(w.size) * w.dtype.itemsize <= block.options.largest_filter
    speedup = block.options.bfloat16_speedup if block.options.keeps_narrow(x.dtype, w.dtype) else 1
    lengths = _tile_lengths(op, x, result, speedup) if fits else None
    if lengths is None or (filters := block.contents(w)) is None or not can_check(filters):
        return None
    batch, outputs, *space = result.shape
    counts = [ceil_divide(size, m * d) for size, m, d in zip(space, lengths, op.dilations, strict=True)]
    covered = [count * m * d for count, m, d in zip(counts, lengths, op.dilations, strict=True)]
    after = [a + whole - size for a, whole, size in zip(op.after, covered, space, strict=True)]
    x = with_padding(block, x, op.before, after, _CHANNELS_LAST)
    # A dilated filter sees every d-th element, so each of the d phases has tiles of its own.
    tiles = (batch, counts[0], op.dilations[0], counts[1], op.dilations[1])
    spots = list(itertools.product(*(range(m + 2) for m in lengths)))

    def place(tile: Index, channel: Dim, at: Sequence[Dim]) -> Index:
        n, *rest = tile
        along = zip(rest[::2], lengths, at, op.dilations, rest[1::2], strict=True)
        return (n, channel, *((count * m + i) * d + phase for count, m, i, d, phase in along))

    spectra = _spectra(filters, lengths)
    weights = views.constant(spectra)
    whole = Region.scratch(DType.F32, (batch, outputs, *covered), _CHANNELS_LAST)
    check = TileCheck(block, x, filters, op.dilations, result)

    def convolve(block: Block, shape: Shape, tile_at: Callable[[Index], Index]) -> None:
        """The tiles that `tile_at` gives for the indices of `shape`."""
        evaluated = Region.scratch(DType.F32, (len(spots), product(shape), x.shape[1]), (1, 0, 2))
        index, (channel,) = block.index(shape), block.index(x.shape[1:2])
        tile, row = tile_at(index), ravel(index, shape)
        rows, columns = (range(m + 2) for m in lengths)
        values = _both_ways(_evaluate, [[x.at(place(tile, channel, (i, j))) for j in columns] for i in rows])
        spread: dict[Index, Scalar] = {(n, row, channel): values[i][j] for n, (i, j) in enumerate(spots)}
        _add(block, (*index, channel), evaluated, spread)

        products = TensorType(DType.F32, (len(spots), product(shape), outputs))
        order = (1, 0, 2) if nominal(products.size) <= _CACHED else None
        sums = matmul(block, [evaluated.view], weights, products, order)

        index, (channel,) = block.index(shape), block.index([outputs])
        tile, row = tile_at(index), ravel(index, shape)
        loads = {spot: sums.at((n, row, channel)) for n, spot in enumerate(spots)}
        values = _both_ways(_interpolate, [[loads[i, j] for j in columns] for i in rows])
        inside = itertools.product(*map(range, lengths))
        _add(block, (*index, channel), whole, {place(tile, channel, (i, j)): values[i][j] for i, j in inside})
        check.repair(block, shape, lengths, lambda index, *rest: place(tile_at(index), *rest), whole)

    total, most = product(tiles), _chunk_tiles(block, spectra.shape)
    if bounds(total)[1] <= 2 * most:
        convolve(block, tiles, lambda index: index)
    else:
        first_tile, count = Symbol("first_tile", 0), Symbol("chunk_tiles", 1, most, likely=most)
        inner = block.inner()
        convolve(inner, (count.dim,), lambda index: unravel(first_tile.dim + index[0], tiles))
        steps, counter = finished(inner.steps, [whole.buffer]), block.axis(ceil_divide(total, most), "c")
        chunk, reason = Chunk(total, most, first_tile, count, True), f"it takes {most} tiles at a time"
        block.steps.append(Loop(counter, None, tuple(steps), "chunks", reason, block.sources, chunk))
    return whole.part((0, 0, 0, 0), result.shape).view


def _chunk_tiles(block: Block, spectra: Sequence[int]) -> int:
    """Chooses how many tiles to take at a time: so few that their transforms stay cached, but enough to pay
    for reading the filters again.
    """
    *spots, channels, outputs = spectra
    fitting = block.options.cached_bytes // 2 // (4 * math.prod(spots) * (channels + outputs))
    return -(-max(fitting, channels * outputs // (channels + outputs), 1) // _LEAST_TILES) * _LEAST_TILES


def _tile_lengths(op: p.Conv, x: View, result: TensorType, speedup: float) -> tuple[int, ...] | None:
    """Chooses the height and width of the cheapest tile, or gives None if a direct convolution is cheaper.

    The products of that are `speedup` times as fast as those of the transforms, which are in float32.
    """
    batch, outputs, *space = map(nominal, result.shape)
    channels = nominal(x.shape[1])
    costs: dict[tuple[int, ...] | None, float] = {
        None: 0.8 * 9 * batch * math.prod(space) * channels * outputs / speedup
    }
    for lengths in itertools.product(_POINTS, repeat=2) if costs[None] >= _LEAST_PRODUCTS else ():
        tiles = batch * math.prod(
            -(-n // (m * d)) * d for n, m, d in zip(space, lengths, op.dilations, strict=True)
        )
        if tiles >= _LEAST_TILES:
            per_point = channels * outputs + _TRANSFORM_COST * (channels + outputs)
            costs[lengths] = tiles * math.prod(m + 2 for m in lengths) * per_point
    return min(costs, key=costs.__getitem__)


def _add(block: Block, index: Index, region: Region, values: Mapping[Index, Scalar]) -> None:
    stores = tuple(Store(region.buffer, region.offset(at), value) for at, value in values.items())
    block.steps.append(Map(axes_of(index), stores, block.sources))


def _roots(length: int) -> list[float]:
    return [0.0, *(sign * point for point in _POINTS[length] for sign in (1, -1))]


def _filter_matrix(length: int) -> Array:
    """Gives the matrix that transforms a filter. It takes on the divisors of Lagrange's basis, so that the
    other two transforms need none.
    """
    roots = _roots(length)
    scaled = [np.power(r, range(3)) / math.prod(r - other for other in roots if other != r) for r in roots]
    return np.array([*scaled, [0, 0, 1]])


def _spectra(filters: Array, lengths: Sequence[int]) -> Array:
    """The transformed filters as [spot][channel][output], worked out in float64 a channel at a time."""
    transform, (outputs, channels) = np.kron(*map(_filter_matrix, lengths)), filters.shape[:2]
    taps = widened(filters).reshape(outputs, channels, -1)
    spectra = np.empty((len(transform), channels, outputs), np.float32)
    for channel in range(channels):
        spectra[:, channel] = transform @ taps[:, channel].T
    return spectra


@functools.cache
def _basis(length: int, left_out: float | None) -> Array:
    """The coefficients of the polynomial that has all the roots but one."""
    return polyfromroots([r for r in _roots(length) if r != left_out])


def _evaluate(inputs: Sequence[Scalar]) -> list[Scalar]:
    """Transforms one line of an input tile. A point and its negative share their even and odd terms, but for
    the sign of one.
    """
    length = len(inputs) - 2
    results: list[Scalar] = []
    for left_out in (*_roots(length), None):
        if left_out:
            mirrored = _basis(length, abs(left_out))
            even, odd = (_combined(mirrored[n::2], inputs[n::2]) for n in (0, 1))
            results.append(Apply("add" if left_out > 0 else "sub", (even, odd)))
        else:
            results.append(_combined(_basis(length, left_out), inputs))
    return results


def _interpolate(sums: Sequence[Scalar]) -> list[Scalar]:
    """Transforms one line of sums back into results."""
    at_zero, *pairs, at_infinity = sums
    length = len(sums) - 2
    results = []
    for n in range(length):
        folded = [
            Apply("sub" if n % 2 else "add", pair) for pair in zip(pairs[::2], pairs[1::2], strict=True)
        ]
        weights = [n == 0, n == length - 1, *(point**n for point in _POINTS[length])]
        results.append(_combined(weights, [at_zero, at_infinity, *folded]))
    return results


def _combined(weights: Sequence[float] | Array, values: Sequence[Scalar]) -> Scalar:
    terms = (
        value if weight == 1 else Apply("mul", (value, number(weight, DType.F32)))
        for weight, value in zip(weights, values, strict=False)
        if weight
    )
    return added(terms)


def _both_ways(
    transform: Callable[[Sequence[Scalar]], list[Scalar]], tile: Sequence[Sequence[Scalar]]
) -> list[list[Scalar]]:
    columns = [transform(column) for column in zip(*tile, strict=True)]
    return [transform(row) for row in zip(*columns, strict=True)]
