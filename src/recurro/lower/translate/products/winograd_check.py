"""Finds the tiles that Winograd's transforms would spoil, and convolves those again directly.

A transform mixes all of a tile's inputs, so its rounding error, and any NaN, reaches each of its results.
That is harmless only where every window of the tile holds values about as large as the tile's largest.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product as combinations

import numpy as np

from recurro.ir.dims import Dim, Shape, minimum, product
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import TensorType
from recurro.lower import views
from recurro.lower.kernels import Branch, Loop, Step
from recurro.lower.offsets import Index, unravel
from recurro.lower.rewrite.finish import finished
from recurro.lower.scalar import Apply, Fold, Scalar, position
from recurro.lower.translate.block import Block, axes_of, bound_index
from recurro.lower.translate.products.convolutions import conv
from recurro.lower.views import Region, View, derived, number
from recurro.ops import primitives as p

#: The strongest window of a tile may have this many times the energy of its weakest.
_MOST_CONTRAST = 64
#: A channel counts for at least this much, so that one without weights cannot overflow unseen.
_LEAST_WEIGHT = 2.0**-40
#: Below this energy, nothing overflows in the transforms or in their products with weights up to 1.
_MOST_ENERGY = 2.0**120
#: Lesser energies count as this, so that no denormal in the input decides anything.
_LEAST_ENERGY = 2.0**-100
#: An output may heed a channel this many times less than the others do.
_MOST_NEGLECT = 64

#: Gives the index in the padded input, or in the result, of a channel at some place within a tile.
Place = Callable[[Index, Dim, Sequence[Dim]], Index]


def can_check(filters: Array) -> bool:
    """Tells whether one measure of energy for each pixel is enough to check these filters' outputs.

    It is not if some outputs ignore a channel, whose values could then hide a contrast in the channels that
    they do read.
    """
    if not np.isfinite(filters).all():
        return False
    heed = _heed(filters)
    return bool((heed * _MOST_NEGLECT >= heed.mean(axis=0)).all()) if len(heed) else False


def _heed(filters: Array) -> Array:
    """Gives, for each output that has weights, the size of each channel's weights as a share of its
    largest.
    """
    sizes = np.abs(filters).max(axis=(2, 3)).astype(np.float64)
    sizes = sizes[sizes.any(axis=1)]
    shares: Array = sizes / sizes.max(axis=1, keepdims=True)
    return shares


class TileCheck:
    """The check of one convolution's tiles. Making one adds the steps that measure each window of the padded
    input `x`.
    """

    def __init__(
        self, block: Block, x: View, filters: Array, dilations: Sequence[int], result: TensorType
    ) -> None:
        self._x, self._filters = x, filters
        self._limit = _MOST_ENERGY / max(float(np.abs(filters).max()), 1) ** 2
        weights = _heed(filters).max(axis=0, initial=_LEAST_WEIGHT)
        pixels = _energies(block, x, weights)

        def window(i: Index) -> Scalar:
            taps = combinations(*(range(0, 3 * step, step) for step in dilations))
            energies = (pixels.at((i[0], i[1] + a, i[2] + b)) for a, b in taps)
            return Apply(
                "max", (reduce(lambda a, b: Apply("max", (a, b)), energies), number(_LEAST_ENERGY, DType.F32))
            )

        shape = (result.shape[0], *result.shape[2:])
        self._windows = block.stored(derived(DType.F32, shape, window, [pixels]))

    def repair(self, block: Block, tiles: Shape, lengths: Sequence[int], place: Place, whole: Region) -> None:
        """Adds the steps that convolve the unsafe ones among `tiles` directly. `place` takes an index into
        `tiles` first.
        """
        unsafe = block.stored(View(DType.BOOL, tiles, lambda tile: self._is_unsafe(tile, lengths, place)))
        counter, each = block.axis(product(tiles), "c"), block.inner()
        tile, direct = unravel(position(counter), tiles), each.inner()
        self._convolve(direct, tile, lengths, place, whole)
        _when(each, unsafe.at(tile), finished(direct.steps, [whole.buffer]))
        reason = "it redoes the tiles of high contrast"
        loop = Loop(counter, None, tuple(each.steps), "each", reason, block.sources)
        every = bound_index("f", tiles)
        _when(block, Fold("max", axes_of(every), unsafe.at(every)), [loop])

    def _is_unsafe(self, tile: Index, lengths: Sequence[int], place: Place) -> Scalar:
        """Gives the test of one tile. A tile with NaN is unsafe, since `max` keeps NaN.

        Results beyond the image count as its last ones.
        """
        within = bound_index("f", tuple(lengths))
        n, _, *spot = place(tile, 0, within)
        window = self._windows.at(
            (n, *(minimum(i, size - 1) for i, size in zip(spot, self._windows.shape[1:], strict=True)))
        )
        strongest, weakest = (Fold(function, axes_of(within), window) for function in ("max", "min"))
        most = Apply(
            "min",
            (Apply("mul", (weakest, number(_MOST_CONTRAST, DType.F32))), number(self._limit, DType.F32)),
        )
        return Apply("not", (Apply("le", (strongest, most)),))

    def _convolve(
        self, block: Block, tile: Index, lengths: Sequence[int], place: Place, whole: Region
    ) -> None:
        outputs, channels, *_ = self._filters.shape
        patch = self._x.moved((1, channels, *(m + 2 for m in lengths)), lambda i: place(tile, i[1], i[2:]))
        op, result = p.Conv((1, 1), (1, 1), (0, 0), (0, 0), 1), TensorType(DType.F32, (1, outputs, *lengths))
        region = Region(whole.buffer, result.shape, lambda i: whole.offset(place(tile, i[1], i[2:])))
        block.fill(region, conv(block, op, patch, views.constant(self._filters), result))


def _energies(block: Block, x: View, weights: Array) -> View:
    """Stores, for each pixel, the sum of the squares of its channels, each times its weight."""
    (channel,), factors = bound_index("f", x.shape[1:2]), views.constant(weights.astype(np.float32))

    def at(i: Index) -> Scalar:
        term = Apply("mul", (x.at((i[0], channel, *i[1:])), factors.at((channel,))))
        return Fold("add", axes_of([channel]), Apply("mul", (term, term)))

    return block.stored(derived(DType.F32, (x.shape[0], *x.shape[2:]), at, [x]))


def _when(block: Block, condition: Scalar, steps: Sequence[Step]) -> None:
    flag = Region.scratch(DType.BOOL, ())
    block.fill(flag, View(DType.BOOL, (), lambda _: condition))
    block.steps.append(Branch(flag.buffer, tuple(steps), (), block.sources))
