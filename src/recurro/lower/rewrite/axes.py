"""Splits and joins the axes of a map, to make its index expressions simple and its loops long."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from recurro.ir.dims import Dim, DimFunction, Expr, Symbol, bounds, stride_of, substitute, symbols_of
from recurro.lower.kernels import Map
from recurro.lower.offsets import calls_on, points, step_along
from recurro.lower.scalar import Choose, Dot, Load, Position, Read, Rewriter, Scalar, extent, new_axis, walk


def indices_in(scalars: Iterable[Scalar]) -> list[Expr]:
    """Gives the index expressions that occur in `scalars`."""
    found: list[Dim] = []
    for scalar in walk(scalars):
        match scalar:
            case Load(_, index) | Read(_, index) | Position(index):
                found.append(index)
            case Choose(conditions) | Dot(_, conditions):
                found += conditions
    return [index for index in dict.fromkeys(found) if isinstance(index, Expr)]


def indices_of(kernel: Map) -> list[Dim]:
    return [*(store.offset for store in kernel.stores), *indices_in(kernel.scalars)]


def moved(kernel: Map, axes: Sequence[Symbol], places: Mapping[Symbol, Dim]) -> Map:
    """Gives the same kernel over other axes. `places` expresses the old axes in the new ones."""
    rewrite = Rewriter(places)
    return replace(
        kernel, axes=tuple(axes), stores=tuple(store.rewritten(rewrite) for store in kernel.stores)
    )


def without_divisions(kernel: Map) -> Map:
    """Splits an axis in two wherever that removes a division, as a reshape of permuted axes leaves."""
    while True:
        indices = indices_of(kernel)
        calls = calls_on(indices, kernel.axes)
        for axis, factor in (
            (axis, factor) for call in calls for axis, factor in factors_of(call, kernel.axes)
        ):
            parts = new_axis(f"{axis.name}a", extent(axis) // factor), new_axis(f"{axis.name}b", factor)
            place = {axis: parts[0].dim * factor + parts[1].dim}
            axes = [part for old in kernel.axes for part in (parts if old == axis else [old])]
            if len(calls_on((substitute(index, place) for index in indices), axes)) < len(calls):
                kernel = moved(kernel, axes, place)
                break
        else:
            return kernel


def factors_of(call: DimFunction, axes: Sequence[Symbol]) -> Iterable[tuple[Symbol, Dim]]:
    """Yields the axes that a division cuts in two, each with the extent of its finer part."""
    if call.function != "div" or not symbols_of(call.right).isdisjoint(axes):
        return
    for axis in axes:
        stride = stride_of(call.left, axis)
        if stride is not None and bounds(stride)[0] > 0 and call.right % stride == 0:
            factor = call.right // stride
            if bounds(factor)[0] > 0 and factor not in (1, extent(axis)) and extent(axis) % factor == 0:
                yield axis, factor


def joined(axes: Sequence[Symbol], indices: Sequence[Dim]) -> tuple[list[Symbol], list[list[Symbol]]]:
    """Joins each run of neighbouring axes that all of `indices` walk as one. Gives the new axes and runs."""
    runs: list[list[Symbol]] = []
    for axis in axes:
        if runs and all(_continues(index, runs[-1][-1], axis) for index in indices):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return [new_axis(run[-1].name, points(run)) for run in runs], runs


def _continues(index: Dim, outer: Symbol, inner: Symbol) -> bool:
    coarse, fine = stride_of(index, outer), stride_of(index, inner)
    return coarse is not None and fine is not None and coarse == fine * extent(inner)


def coalesced(kernel: Map) -> Map:
    """Orders the axes by the first store's strides, and joins those that are contiguous everywhere.

    An axis along which the data chooses the place comes first.
    """
    if kernel.ordered:
        return kernel
    first = kernel.stores[0]
    jumping = frozenset().union(*(index.symbols for _, index in first.indices))
    order = sorted(kernel.axes, key=lambda a: (a not in jumping, -abs(step_along(first.offset, a))))
    axes, runs = joined(order, indices_of(kernel))
    places: dict[Symbol, Dim] = {}
    for whole, run in zip(axes, runs, strict=True):
        if len(run) > 1:
            places |= dict.fromkeys(run[:-1], 0) | {run[-1]: whole.dim}
    return moved(kernel, axes, places) if places else replace(kernel, axes=tuple(axes))
