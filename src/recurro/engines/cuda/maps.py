"""Schedules and writes the kernel of a map."""

import contextlib
from dataclasses import replace

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.gpus import costs_of
from recurro.engines.cuda.jobs import Generated
from recurro.engines.cuda.scalars import Scalars
from recurro.engines.cuda.writer import CudaWriter, index_type, type_name
from recurro.ir.dims import Dim, Symbol, ceil_divide, provably_nonnegative, stride_of, symbols_of
from recurro.lower.kernels import Map
from recurro.lower.offsets import points
from recurro.lower.scalar import Fold, Load, extent, walk
from recurro.runtime.cuda.commands import Geometry, GpuTarget

_WARP, _BLOCK, _LARGE_BLOCK = 32, 256, 1024
#: The most code that is unrolled so that a thread has several loads under way.
_SCALARS_PER_THREAD = 200


def threads_per_point(kernel: Map, target: GpuTarget) -> int:
    """How many threads share each point of a map.

    It is more than one where there are long folds, and either too few points to fill the GPU or loads that
    only the threads of one point can coalesce.
    """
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


def points_per_thread(kernel: Map, target: GpuTarget) -> int:
    """How many points each thread takes. In a large, simple map one is too few to keep memory busy."""
    scalars = walk(kernel.scalars)
    if kernel.ordered or any(s.indices for s in kernel.stores) or any(isinstance(x, Fold) for x in scalars):
        return 1
    loads = [x for x in scalars if isinstance(x, Load) and x.symbols.issuperset(kernel.axes)]
    wanted = costs_of(target).bytes_per_thread // max(sum(x.buffer.dtype.itemsize for x in loads), 4)
    count = typical(points(kernel.axes)) // (target.processors * _BLOCK)
    return max(min(wanted, count, _SCALARS_PER_THREAD // len(scalars)), 1)


def independent_axes(kernel: Map) -> tuple[Symbol, ...]:
    """The axes along which no two points touch the same element.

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


def generate_map(kernel: Map, context: CudaContext) -> Generated:
    team = 1 if kernel.ordered else threads_per_point(kernel, context.target)
    parallel = independent_axes(kernel)
    serial = [axis for axis in kernel.axes if axis not in parallel]
    threads, count, each = max(team, _BLOCK), points(parallel), points_per_thread(kernel, context.target)
    ctype, per_block = index_type(count), threads // team * each

    def write(code: CudaWriter, block: str) -> None:
        first = code.let(ctype, f"{ctype}({block}) * {per_block} + threadIdx.x / {team}", "point")
        code.line(f"if ({first} >= {code.index(count)}) return;")
        scalars = Scalars(code, context.checks, team, context.namespaces)
        if each > 1:
            _store_several(kernel, scalars, first, each)
            return
        code.bind_flat(parallel, first)
        with contextlib.ExitStack() as loops:
            for axis in serial:
                code.bind(axis, loops.enter_context(code.loop("n", extent(axis))))
            scalars.store(kernel.stores, *[f"threadIdx.x % {team} == 0"] * (team > 1))

    write(code := CudaWriter(), "blockIdx.x")
    geometry = Geometry(threads, shared_bytes=8 * team // _WARP if team > _WARP else 0)
    note = f"{team} threads for each element" if team > 1 else ""
    if serial:
        note = f"{points(serial)} points in order on each thread"
    job = code.finish("map", ["scalar"], geometry, ceil_divide(count, per_block), note)
    is_small = typical(count) * team <= costs_of(context.target).small_map
    return replace(job, write=write) if is_small and team <= _WARP and not kernel.ordered else job


def _store_several(kernel: Map, scalars: Scalars, first: str, count: int) -> None:
    """All the points are computed before any is stored, so that their loads are under way together."""
    code, total = scalars.code, points(kernel.axes)
    values = {
        store.value: code.array(type_name(store.value.dtype), "value", count) for store in kernel.stores
    }
    with code.loop("n", count, unroll="all") as n:
        point = f"least<{index_type(total)}>({first} + {n} * {_BLOCK}, {code.index(total)} - 1)"
        code.bind_flat(kernel.axes, code.let("auto", point))
        for value, array in values.items():
            code.line(f"{array}[{n}] = {scalars(value)};")
    with code.loop("n", count, unroll="all") as n:
        point = code.let("auto", f"{first} + {n} * {_BLOCK}")
        with code.when(f"{point} < {code.index(total)}"):
            code.bind_flat(kernel.axes, point)
            for value, array in values.items():
                code.remember(value, f"{array}[{n}]")
            scalars.store(kernel.stores)
