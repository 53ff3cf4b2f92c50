"""Rules that bring a slice of a packed state back to the part that it came from.

They add to those that simplify.
"""

import numpy as np

from recurro.ir.dims import product, provably_nonnegative
from recurro.ir.graph import IRGraph
from recurro.ir.guards import Guards
from recurro.ops import primitives as p
from recurro.ops.array import concat, narrow
from recurro.ops.builder import Tensor, reshape
from recurro.ops.primitives.views import replaced
from recurro.passes.dead_code import remove_dead_code
from recurro.passes.rules.driver import Rules, emit, made_by
from recurro.passes.rules.simplify import SIMPLIFY

UNTANGLE = Rules()
UNTANGLE.by_op = {op: list(rules) for op, rules in SIMPLIFY.by_op.items()}
rule = UNTANGLE.on


def untangled(graph: IRGraph, guards: Guards) -> IRGraph:
    return remove_dead_code(UNTANGLE.apply(graph, guards), guards)


@rule(p.Slice)
def slice_of_transposed_parts(op: p.Slice, x: Tensor) -> Tensor | None:
    if not (found := made_by(x, p.Transpose)) or not _is_packed(found[1][0]):
        return None
    back = np.argsort(found[0].order)
    starts, shape = (tuple(dims[n] for n in back) for dims in (op.starts, op.shape))
    return emit(found[0], emit(p.Slice(starts, shape, tuple(op.steps[n] for n in back)), *found[1]))


@rule(p.Slice)
def slice_within_one_part(op: p.Slice, x: Tensor) -> Tensor | None:
    """Of any step, such as the mirror image that pads a signal."""
    if not (found := made_by(x, p.Concat)):
        return None
    axis, first = found[0].axis, op.starts[found[0].axis]
    for part in found[1]:
        ends = (first, first + (op.shape[axis] - 1) * op.steps[axis])
        if all(provably_nonnegative(n) and provably_nonnegative(part.shape[axis] - 1 - n) for n in ends):
            return emit(p.Slice(replaced(op.starts, axis, first), op.shape, op.steps), part)
        first -= part.shape[axis]
    return None


@rule(p.Slice)
def slice_across_parts(op: p.Slice, x: Tensor) -> Tensor | None:
    """Cuts the first and the last part, for a slice that misses none."""
    if not (found := made_by(x, p.Concat)) or op.steps[found[0].axis] != 1:
        return None
    axis, parts = found[0].axis, found[1]
    start, sizes = op.starts[axis], [part.shape[axis] for part in parts]
    sizes[0] -= start
    sizes[-1] -= x.shape[axis] - start - op.shape[axis]
    if not all(provably_nonnegative(size - 1) for size in sizes):
        return None
    cuts = (
        p.Slice(replaced(op.starts, axis, 0 if n else start), replaced(op.shape, axis, size), op.steps)
        for n, size in enumerate(sizes)
    )
    return emit(found[0], *map(emit, cuts, parts))


@rule(p.Reshape)
def reshape_of_parts(op: p.Reshape, x: Tensor) -> Tensor | None:
    """Reshapes each part of a concat, if each is then a whole range of one axis of the result."""
    if not (found := made_by(x, p.Concat, sole=True)) or op.is_symbolic:
        return None
    axis, parts = found[0].axis, found[1]
    runs = [product(part.shape[axis:]) for part in parts]
    for new in reversed(range(len(op.shape))):
        finer = product(op.shape[new + 1 :])
        if (
            product(op.shape[:new]) == product(x.shape[:axis])
            and finer != 0
            and all(n % finer == 0 for n in runs)
        ):
            shapes = (replaced(op.shape, new, run // finer) for run in runs)
            return concat(list(map(reshape, parts, shapes)), new)
    return None


@rule(p.Scatter)
def scatter_of_a_range(op: p.Scatter, x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor | None:
    """Setting a box that constant indices name, in order, is a concat with what lies around it."""
    known = [index.known for index in indices]
    places = [array for array in known if array is not None and array.dtype != object and array.size]
    if op.combine != "set" or len(places) < len(known):
        return None
    starts = [int(array.flat[0]) for array in places]
    sizes = [int(array.flat[-1]) + 1 - start for array, start in zip(places, starts, strict=True)]
    if min(sizes) < 1 or product(sizes) != places[0].size:
        return None
    grid = zip(places, starts, np.indices(sizes), strict=True)
    if not all(np.array_equal(array.ravel(), start + steps.ravel()) for array, start, steps in grid):
        return None
    box = reshape(updates, (*x.shape[: op.axis], *sizes, *x.shape[op.axis + len(sizes) :]))
    return _with_box(x, box, op.axis, starts)


def _with_box(x: Tensor, box: Tensor, axis: int, starts: list[int]) -> Tensor:
    if not starts:
        return box
    start, size = starts[0], box.shape[axis]
    middle = _with_box(narrow(x, axis, start, size), box, axis + 1, starts[1:])
    end = start + size
    return concat([narrow(x, axis, 0, start), middle, narrow(x, axis, end, x.shape[axis] - end)], axis)


def _is_packed(x: Tensor) -> bool:
    return made_by(x, p.Concat) is not None
