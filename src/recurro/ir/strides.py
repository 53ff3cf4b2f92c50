"""Arithmetic on the strides of tensors at a graph's boundary. They count elements."""

from collections.abc import Sequence

from recurro.ir.dims import Dim, Shape, product, total


def dense_strides(shape: Sequence[Dim], order: Sequence[int]) -> Shape:
    """`order` lists the axes from the coarsest stride to the finest."""
    return tuple(product(shape[n] for n in order[order.index(axis) + 1 :]) for axis in range(len(shape)))


def stride_order(shape: Sequence[object], strides: Sequence[int]) -> tuple[int, ...]:
    """The axes from the coarsest stride to the finest. One that is broadcast keeps its place."""
    moving = (axis for axis, stride in enumerate(strides) if stride)
    # In a dense layout two strides are equal only where the finer axis has one element.
    ranked = iter(sorted(moving, key=lambda axis: (-strides[axis], shape[axis] == 1)))
    return tuple(next(ranked) if stride else axis for axis, stride in enumerate(strides))


def span(shape: Sequence[Dim], strides: Sequence[Dim] | None) -> Dim:
    """The number of elements from a tensor's first to its last."""
    if strides is None or 0 in shape:
        return product(shape)
    return 1 + total((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def keeps_apart(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether each axis steps over all the finer ones, so that no two elements share a place."""
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach:
            return 0 in shape
        reach += stride * (size - 1)
    return True
