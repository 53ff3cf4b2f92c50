"""The gradients of ops that read an element several times, at places that are known when compiling.

Each is a sum that every element takes for itself. A scatter would do too, but its writes may collide, so it
runs in order: without vectors on a CPU, and on few threads of a GPU.
"""

import math
from collections.abc import Sequence

import numpy as np

from recurro.ir.dims import Dim, Shape, minimum
from recurro.ops import primitives as p
from recurro.ops.array import move_axis, narrow, pad, reduce, where
from recurro.ops.builder import Tensor, reshape
from recurro.ops.primitives.views import replaced
from recurro.passes.differentiate.gradient import spread

#: At most so many windows may overlap along one axis, since each is a term in the code.
_MOST_OVERLAPS = 8
#: The sums may have this many times the terms of a scatter. All are as long as the longest.
_MOST_WASTE = 4


def overlap_added(op: p.Window, g: Tensor, shape: Shape) -> Tensor | None:
    """The gradient of the windows of a tensor of this `shape`, or None if too many overlap."""
    axes = list(zip(op.sizes, op.strides, op.dilations, strict=True))
    if any((size - 1) * dilation >= _MOST_OVERLAPS * stride for size, stride, dilation in axes):
        return None
    for axis, (_, stride, dilation) in enumerate(axes, len(shape) - len(axes)):
        taps = spread(move_axis(g, len(shape), axis + 1), axis + 1, dilation)
        span, count = g.guards.fix(taps.shape[axis + 1]), taps.shape[axis]
        terms = []
        # Runs of `stride` taps lie side by side with those of the next window.
        for start in range(0, span, stride):
            runs = _placed(narrow(taps, axis + 1, start, min(stride, span - start)), axis + 1, 0, stride)
            line = reshape(runs, (*taps.shape[:axis], count * stride, *taps.shape[axis + 2 :]))
            terms.append(_placed(line, axis, start, shape[axis]))
        g = sum(terms[1:], terms[0])
    return g


def _placed(x: Tensor, axis: int, start: int, size: Dim) -> Tensor:
    """Moves `x` to `start` on an axis of this `size`, and cuts off what does not fit."""
    x, none = narrow(x, axis, 0, minimum(x.shape[axis], size - start)), (0,) * x.rank
    return pad(x, replaced(none, axis, start), replaced(none, axis, size - start - x.shape[axis]))


def gathered_back(op: p.Gather, g: Tensor, shape: Shape, indices: Sequence[Tensor]) -> Tensor | None:
    """The gradient of a gather from a tensor of this `shape`, or None unless its indices are known, and read
    the elements about equally often."""
    end = op.axis + len(indices)
    sizes = [size for size in shape[op.axis : end] if isinstance(size, int)]
    known = [x for index in indices if (x := index.known) is not None and x.dtype != object]
    if not len(sizes) == len(known) == len(indices):
        return None
    places, area = np.ravel_multi_index(tuple(x.ravel() for x in known), sizes), math.prod(sizes)
    if area > _MOST_WASTE * len(places):
        return None
    counts = np.bincount(places, minlength=area)
    if area * counts.max() > _MOST_WASTE * len(places):
        return None
    is_read = np.arange(counts.max()) < counts[:, None]
    readers = np.zeros(is_read.shape, np.int64)
    readers[is_read] = np.argsort(places, kind="stable")
    builder, rest = g.builder, shape[end:]
    terms = builder.emit(
        p.Gather(op.axis), reshape(g, (*shape[: op.axis], len(places), *rest)), builder.constant(readers.T)
    )
    if not is_read.all():
        terms = where(builder.constant(is_read.T.reshape(*readers.T.shape, *[1] * len(rest))), terms, 0)
    return reshape(reduce("add", terms, [op.axis]), shape)
