"""Schedules and writes the kernel of a map."""

import contextlib

from recurro.engines.cuda.context import Context, typical
from recurro.engines.cuda.jobs import Generated
from recurro.engines.cuda.scalars import Scalars
from recurro.engines.cuda.writer import Code, index_type
from recurro.ir.dims import ceil_divide, product, stride_of
from recurro.lower.kernels import Map
from recurro.lower.scalar import Fold, Load, extent, walk
from recurro.runtime.cuda.plan import Geometry, Target

_WARP, _BLOCK, _LARGE_BLOCK = 32, 256, 1024


def threads_per_point(kernel: Map, target: Target) -> int:
    """More than one where there are long folds, and either too few points to fill the GPU or loads that only
    the threads of one point can coalesce."""
    folds = [x for x in walk(kernel.scalars) if isinstance(x, Fold) and x.axes]
    if not folds:
        return 1
    longest = max(folds, key=lambda fold: typical(product(map(extent, fold.axes))))
    length = typical(product(map(extent, longest.axes)))
    points = typical(product(map(extent, kernel.axes)))
    loads = (x for x in walk([longest.body]) if isinstance(x, Load))
    contiguous = any(stride_of(load.offset, longest.axes[-1]) == 1 for load in loads)
    if length >= 8 * _BLOCK and points <= 4 * target.processors:
        return _LARGE_BLOCK if length >= 16 * _LARGE_BLOCK else _BLOCK
    if length >= _WARP and (contiguous or points <= 64 * target.processors):
        return _WARP
    return 1


def generate_map(kernel: Map, context: Context) -> Generated:
    if kernel.ordered:
        return _generate_ordered(kernel, context)
    team = threads_per_point(kernel, context.target)
    threads = max(team, _BLOCK)
    points = product(map(extent, kernel.axes))
    code, ctype = Code(), index_type(points)
    point = code.let(ctype, f"{ctype}(blockIdx.x) * {threads // team} + threadIdx.x / {team}", "point")
    code.line(f"if ({point} >= {code.index(points)}) return;")
    code.bind_flat(kernel.axes, point)
    Scalars(code, context.checks, team).store(kernel.stores, *[f"threadIdx.x % {team} == 0"] * (team > 1))
    geometry = Geometry(threads, shared_bytes=8 * team // _WARP if team > _WARP else 0)
    note = f"{team} threads for each element" if team > 1 else ""
    return code.finish("map", ["scalar"], geometry, ceil_divide(points, threads // team), note)


def _generate_ordered(kernel: Map, context: Context) -> Generated:
    code = Code()
    with contextlib.ExitStack() as loops:
        for axis in kernel.axes:
            code.bind(axis, loops.enter_context(code.loop("n", extent(axis))))
        Scalars(code, context.checks).store(kernel.stores)
    return code.finish("map", ["scalar"], Geometry(1), 1, "in order, on one thread")
