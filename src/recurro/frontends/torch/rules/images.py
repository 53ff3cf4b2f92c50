"""Rules for the ops that pool and sample images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recurro.errors import UnsupportedError
from recurro.frontends.torch.rules.products import each
from recurro.frontends.torch.rules.table import OpCall, rule
from recurro.frontends.torch.rules.values import positions
from recurro.frontends.torch.sketch import Size, Term, where
from recurro.ir.dtype import DType

#: torch's numbers for the ways in which `grid_sample` interpolates and pads.
_BILINEAR, _ZEROS, _BORDER = 0, 0, 1


def _pooled(
    op: str, rank: int, x: Term, kernel: Any, stride: Any, padding: Any, *more: DType, **attributes: Any
) -> list[Term]:
    """Pools the last `rank` axes. `more` has the dtypes of the op's further results."""
    added, wide = [0] * (rank + 2 - x.rank), x.wide()
    attributes |= {"kernel_shape": each(kernel, rank), "strides": each(stride or kernel, rank)}
    results = x.sketch.emit_many(
        op, [wide.unsqueezed(*added)], [wide.dtype, *more], pads=each(padding, rank) * 2, **attributes
    )
    return [y.squeezed(*added) for y in results]


def _pools(rank: int) -> None:
    @rule(f"max_pool{rank}d_with_indices")
    def max_pool(
        call: OpCall,
        x: Term,
        kernel: Any,
        stride: Any = (),
        padding: Any = (0,),
        dilation: Any = (1,),
        ceil: bool = False,
    ) -> list[Term]:
        """With indices, the first of equal elements gets the whole gradient. A file takes the plain op."""
        settings = {"dilations": each(dilation, rank), "ceil_mode": ceil}
        indices = [] if call.exports else [DType.I64]
        return _pooled("max_pool", rank, x, kernel, stride, padding, *indices, **settings)[:1]

    @rule(f"avg_pool{rank}d")
    def average_pool(
        call: OpCall,
        x: Term,
        kernel: Any,
        stride: Any = (),
        padding: Any = (0,),
        ceil: bool = False,
        counts_padding: bool = True,
        divisor: int | None = None,
    ) -> Term:
        if divisor is not None:
            raise UnsupportedError("divisor_override is not supported")
        settings = {"ceil_mode": ceil, "count_include_pad": counts_padding}
        return _pooled("average_pool", rank, x, kernel, stride, padding, **settings)[0]


_pools(2)
_pools(3)


def _adaptive_windows(x: Term, axis: int, size: Size, count: Size) -> tuple[Term, Any]:
    """Puts `count` windows in place of an axis, and their taps after it. It also tells which taps count.

    A short window repeats its last element.
    """
    size, edges = int(size), np.arange(int(count) + 1)
    starts, ends = edges[:-1, None] * size // edges[-1], -(-edges[1:, None] * size // edges[-1])
    places = starts + np.arange((ends - starts).max())
    return x.apply("gather", x.sketch.constant(np.minimum(places, ends - 1)), axis=axis), places < ends


@rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(call: OpCall, x: Term, counts: Sequence[Size]) -> Term:
    y = x.wide()
    for axis, count in enumerate(counts, x.rank - len(counts)):
        taps, is_own = _adaptive_windows(y, axis, x.shape[axis], count)
        is_own = is_own.reshape(*is_own.shape, *[1] * (x.rank - 1 - axis))
        sums = where(call.sketch.constant(is_own), taps, 0).reduced("sum", [axis + 1], keep=False)
        y = sums / call.sketch.constant(is_own.sum(1))
    return y


@rule("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(call: OpCall, x: Term, counts: Sequence[Size]) -> list[Term]:
    """The last axis goes first, so the first of equal elements in row-major order gets the gradient."""
    y = x.wide()
    for axis, count in reversed(list(enumerate(counts, x.rank - len(counts)))):
        taps, is_own = _adaptive_windows(y, axis, x.shape[axis], count)
        first = call.sketch.emit("arg_max", [taps], DType.I64, axis=axis + 1, keepdims=True)
        numbers = positions(call, is_own.shape[1]).unsqueezed(*range(1, x.rank - axis))
        y = where(first.equals(numbers), taps, 0).reduced("sum", [axis + 1], keep=False)
    return [y]


@rule("grid_sampler_2d")
def grid_sample(call: OpCall, x: Term, grid: Term, mode: int, padding: int, at_corners: bool) -> Any:
    """It gathers whole pixels, so that both passes can take a vector of channels at a time."""
    if mode != _BILINEAR or padding not in (_ZEROS, _BORDER):
        return NotImplemented
    batch, channels, height, width = x.shape
    pixels, weights, is_inside = positions(call, batch).unsqueezed(1, 2, 3), call.promoted(1), None
    for axis, size, corners in ((1, height, [0, 0, 1, 1]), (0, width, [0, 1, 0, 1])):
        last = call.promoted(size - 1)
        at = grid.wide().sliced(3, axis, axis + 1) + 1
        at = at / 2 * last if at_corners else (at * size - 1) / 2
        if padding == _BORDER:
            at = where(at > 0, where(at < last, at, last), 0)
        low, is_high = at.detached().apply("floor"), call.sketch.constant(np.array(corners, bool))
        weights = weights * where(is_high, at - low, low + 1 - at)
        places = low + is_high
        fits = (places > -1) & (places < size)
        pixels = pixels * size + where(fits, places, 0).to(DType.I64)
        is_inside = fits if is_inside is None else is_inside & fits
    assert is_inside is not None
    table = x.wide().transposed([0, 2, 3, 1]).reshaped([batch * height * width, channels])
    found = where(is_inside.unsqueezed(4), table.apply("gather", pixels, axis=0), 0)
    return (found * weights.unsqueezed(4)).reduced("sum", [3], keep=False).transposed([0, 3, 1, 2])
