"""Halves the products of a bank of mirrored filters, such as an STFT that was exported as a convolution.

A cosine under a symmetric window is even, so the two samples that meet one weight are added first. A sine is
odd, and takes their difference.
"""

import numpy as np

from recurro.ir.dtype import Array, DType
from recurro.ops import primitives as p
from recurro.ops.array import concat, narrow, pad, transpose
from recurro.ops.builder import Tensor, reshape
from recurro.ops.composites.tensors.linear import dot

#: With fewer filters or taps, folding the windows costs more than it saves.
_LEAST_FILTERS, _LEAST_TAPS = 96, 64
#: The folded windows are stored, and take up to this many times the signal's memory.
_MOST_OVERLAP = 8


def folded_filters(op: p.Conv, x: Tensor, weights: Tensor) -> Tensor | None:
    """The bank is of one signal, with its even filters before its odd ones. The mirroring must be exact."""
    stored = weights.known
    if (
        stored is None
        or stored.ndim != 3
        or x.dtype is not DType.F32
        or weights.dtype not in (DType.F32, DType.I8)
    ):
        return None
    (count, channels, taps), (stride,) = stored.shape, op.strides
    is_large = count >= _LEAST_FILTERS and _LEAST_TAPS <= taps <= _MOST_OVERLAP * stride
    if not is_large or (channels, op.groups, op.dilations) != (1, 1, (1,)):
        return None
    stored = stored.astype(np.float32, copy=False)
    # A periodic window's first tap has no mirror image.
    for lone in (0, 1):
        if (evens := _even_count(stored[:, 0, lone:])) is not None:
            break
    else:
        return None

    depth = (taps - lone + 1) // 2
    halves = stored[:, 0, lone : lone + depth].T.copy()
    halves[-1] /= 1 + (taps - lone) % 2  # A middle tap is its own mirror image, and so counts twice.
    signal = pad(reshape(x, (x.shape[0], x.shape[2])), (0, *op.before), (0, *op.after))
    windows = x.builder.emit(p.Window((taps,), (stride,), (1,)), signal)
    front, back = narrow(windows, 2, lone, depth), narrow(windows, 2, taps - 1, depth, -1)

    def filtered(folded: Tensor, chosen: slice) -> Tensor:
        y = dot(folded, x.builder.constant(halves[:, chosen].copy()))
        if lone:
            y += narrow(windows, 2, 0, 1) * x.builder.constant(stored[chosen, 0, 0].copy())
        return transpose(y, (0, 2, 1))

    return concat([filtered(front + back, slice(evens)), filtered(front - back, slice(evens, None))], 1)


def _even_count(filters: Array) -> int | None:
    """A filter of zeros is both even and odd. It goes where it makes the two parts most alike."""
    most = int(np.logical_and.accumulate((filters == filters[:, ::-1]).all(1)).sum())
    least = len(filters) - int(np.logical_and.accumulate((filters == -filters[:, ::-1]).all(1)[::-1]).sum())
    return min(max(len(filters) // 2, least), most) if least <= most and np.isfinite(filters).all() else None
