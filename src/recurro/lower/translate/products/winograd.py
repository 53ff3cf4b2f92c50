"""Translates large 3 x 3 convolutions by Winograd's minimal filtering, in up to a quarter of the products.

Each tile of the input is evaluated at a few points, as the filter was beforehand. A batch of matrix products
multiplies the two and sums over the channels, and the tile of results is interpolated from those sums.
Tiles of floats whose values differ too much in size are then done again, directly. Integers stay exact.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from recurro.ir.dims import Dim, Shape, Symbol, bounds, ceil_divide, product
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, TensorType
from recurro.lower import views
from recurro.lower.kernels import LARGE_WEIGHT_BYTES, Chunk, Loop, Map, Store
from recurro.lower.offsets import Index, nominal, ravel, unravel
from recurro.lower.rewrite.finish import finished
from recurro.lower.scalar import Scalar
from recurro.lower.translate.block import Block, axes_of
from recurro.lower.translate.products.convolutions import with_padding
from recurro.lower.translate.products.integers import is_difference_of_bytes, largest_sum
from recurro.lower.translate.products.matmul import converted_view, matmul
from recurro.lower.translate.products.winograd_check import TileCheck, can_check
from recurro.lower.translate.products.winograd_transforms import (
    LENGTHS,
    RESULT_LIMIT,
    Transform,
    evaluated,
    interpolated,
    spectra_of,
)
from recurro.lower.views import Region, View
from recurro.ops import primitives as p

#: Smaller convolutions gain too little to be worth any accuracy.
_LEAST_PRODUCTS = 12_500_000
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
    plain = op.groups == 1 and op.strides == (1, 1) and w.shape[2:] == (3, 3) and x.size != 0
    is_exact = plain and _has_words(block, x, w)
    fits = is_exact or (plain and result.dtype is DType.F32)
    fits = fits and nominal(w.size) * w.dtype.itemsize <= block.options.largest_filter
    speedup = block.options.bfloat16_speedup if block.options.keeps_narrow(x.dtype, w.dtype) else 1
    lengths = _tile_lengths(op, x, result, speedup) if fits else None
    if lengths is None or (filters := block.contents(w)) is None:
        return None
    if not (largest_sum(filters) < RESULT_LIMIT if is_exact else can_check(filters)):
        return None
    down, across = (Transform(m, is_exact) for m in lengths)
    x = converted_view(x, DType.I16) if is_exact else x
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

    spectra = spectra_of(filters, down, across)
    weights = views.constant(spectra)
    whole = Region.scratch(result.dtype, (batch, outputs, *covered), _CHANNELS_LAST)
    check = None if is_exact else TileCheck(block, x, filters, op.dilations, result)

    def convolve(block: Block, shape: Shape, tile_at: Callable[[Index], Index]) -> None:
        """The tiles that `tile_at` gives for the indices of `shape`."""
        inputs = Region.scratch(weights.dtype, (len(spots), product(shape), x.shape[1]), (1, 0, 2))
        index, (channel,) = block.index(shape), block.index(x.shape[1:2])
        tile, row = tile_at(index), ravel(index, shape)
        rows, columns = (range(m + 2) for m in lengths)
        pixels = [[x.at(place(tile, channel, (i, j))) for j in columns] for i in rows]
        values = evaluated(pixels, down, across)
        spread: dict[Index, Scalar] = {(n, row, channel): values[i][j] for n, (i, j) in enumerate(spots)}
        _add(block, (*index, channel), inputs, spread)

        products = TensorType(result.dtype, (len(spots), product(shape), outputs))
        order = (1, 0, 2) if nominal(products.size) <= _CACHED else None
        sums = matmul(block, [inputs.view], weights, products, order)

        index, (channel,) = block.index(shape), block.index([outputs])
        tile, row = tile_at(index), ravel(index, shape)
        loads = {spot: sums.at((n, row, channel)) for n, spot in enumerate(spots)}
        values = interpolated([[loads[i, j] for j in columns] for i in rows], down, across)
        inside = itertools.product(*map(range, lengths))
        _add(block, (*index, channel), whole, {place(tile, channel, (i, j)): values[i][j] for i, j in inside})
        if check:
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


def _has_words(block: Block, x: View, w: View) -> bool:
    """Whether the factors are bytes that the machine would multiply no faster than their transforms."""
    integers = block.options.integers
    is_slow = integers.words and not integers.byte_convolutions
    return is_slow and w.dtype is DType.I8 and is_difference_of_bytes(block, x)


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
    direct = 9 * batch * math.prod(space) * channels * outputs
    # Transforms must gain a clear fifth to be worth any of float32's accuracy.
    costs: dict[tuple[int, ...] | None, float] = {None: direct * (0.8 if speedup == 1 else 1.1 / speedup)}
    for lengths in itertools.product(LENGTHS, repeat=2) if direct >= _LEAST_PRODUCTS else ():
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
