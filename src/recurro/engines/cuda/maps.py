"""Schedules and writes the kernel of a map."""

import contextlib

from recurro.engines.cuda.context import Context, typical
from recurro.engines.cuda.jobs import Generated
from recurro.engines.cuda.scalars import Scalars
from recurro.engines.cuda.writer import Code, index_type
from recurro.ir.dims import Dim, Symbol, ceil_divide, provably_nonnegative, stride_of, symbols_of
from recurro.lower.kernels import Map
from recurro.lower.offsets import points
from recurro.lower.scalar import Fold, Load, extent, walk
from recurro.runtime.cuda.plan import Geometry, Target

_WARP, _BLOCK, _LARGE_BLOCK = 32, 256, 1024


def threads_per_point(kernel: Map, target: Target) -> int:
    """More than one where there are long folds, and either too few points to fill the GPU or loads that only
    the threads of one point can coalesce."""
    folds = [x for x in walk(kernel.scalars) if isinstance(x, Fold) and x.axes]
    if not folds:
        return 1
    longest = max(folds, key=lambda fold: typical(points(fold.axes)))
    length = typical(points(longest.axes))
    count = typical(points(kernel.axes))
    loads = (x for x in walk([longest.body]) if isinstance(x, Load))
    contiguous = any(stride_of(load.offset, longest.axes[-1]) == 1 for load in loads)
    if length >= 8 * _BLOCK and count <= 4 * target.processors:
        return _LARGE_BLOCK if length >= 16 * _LARGE_BLOCK else _BLOCK
    if length >= _WARP and (contiguous or count <= 64 * target.processors):
        return _WARP
    return 1


def independent_axes(kernel: Map) -> tuple[Symbol, ...]:
    """Those along which no two points touch the same element.

    In an ordered map they are the axes that are digits of the one offset at which it stores and loads.
    """
    if not kernel.ordered:
        return kernel.axes
    store, *others = kernel.stores
    reloads = {x.offset for x in walk(kernel.scalars) if isinstance(x, Load) and x.buffer is store.buffer}
    digits = symbols_of(store.offset) & {*kernel.axes, *(symbol for symbol, _ in store.indices)}
    strides = {
        d: s for d in digits if (s := stride_of(store.offset, d)) is not None and not symbols_of(s) & digits
    }
    if others or not reloads <= {store.offset} or len(strides) < len(digits):
        return ()
    reach: Dim = 0
    for digit in sorted(digits, key=lambda d: (typical(strides[d]), d.name)):
        if not provably_nonnegative(strides[digit] - reach - 1):
            return ()
        reach += strides[digit] * (digit.high - digit.low)
    return tuple(axis for axis in kernel.axes if axis in digits)


def generate_map(kernel: Map, context: Context) -> Generated:
    team = 1 if kernel.ordered else threads_per_point(kernel, context.target)
    parallel = independent_axes(kernel)
    serial = [axis for axis in kernel.axes if axis not in parallel]
    threads, count = max(team, _BLOCK), points(parallel)
    code, ctype = Code(), index_type(count)
    point = code.let(ctype, f"{ctype}(blockIdx.x) * {threads // team} + threadIdx.x / {team}", "point")
    code.line(f"if ({point} >= {code.index(count)}) return;")
    code.bind_flat(parallel, point)
    with contextlib.ExitStack() as loops:
        for axis in serial:
            code.bind(axis, loops.enter_context(code.loop("n", extent(axis))))
        Scalars(code, context.checks, team).store(kernel.stores, *[f"threadIdx.x % {team} == 0"] * (team > 1))
    geometry = Geometry(threads, shared_bytes=8 * team // _WARP if team > _WARP else 0)
    note = f"{team} threads for each element" if team > 1 else ""
    if serial:
        note = f"{points(serial)} points in order on each thread"
    return code.finish("map", ["scalar"], geometry, ceil_divide(count, threads // team), note)
