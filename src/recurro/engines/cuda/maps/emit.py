"""Schedules and writes the kernel of a map."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.gpus import costs_of
from recurro.engines.cuda.jobs import Generated
from recurro.engines.cuda.maps.runs import WIDEST, RunPlace, Runs, accesses, crossing, is_run
from recurro.engines.cuda.scalars import Scalars
from recurro.engines.cuda.writer import CudaWriter, index_type
from recurro.ir.dims import Dim, Symbol, ceil_divide, minimum, provably_nonnegative, stride_of, symbols_of
from recurro.lower.kernels import Map
from recurro.lower.offsets import flat, points
from recurro.lower.scalar import Choose, Fold, Load, extent, moving, new_axis, walk
from recurro.runtime.cuda.commands import Geometry, GpuTarget

_WARP, _BLOCK, _LARGE_BLOCK = 32, 256, 1024
#: The most code that is unrolled so that a thread has several loads under way.
_SCALARS_PER_THREAD = 300
#: Where accesses run along different axes, a warp takes this many runs of each of a few points of the other.
_LANES = 4
_BAND = 64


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
    # A window's taps may be neighbours, but only a few of them in a row.
    is_window = (
        any(isinstance(x, Choose) for x in walk([longest.body])) and typical(extent(longest.axes[-1])) < 8
    )
    contiguous = not is_window and any(stride_of(load.offset, longest.axes[-1]) == 1 for load in loads)
    if length >= 8 * _BLOCK and count <= 4 * target.processors:
        return _LARGE_BLOCK if length >= 16 * _LARGE_BLOCK else _BLOCK
    if length >= _WARP and (contiguous or count <= 64 * target.processors):
        return _WARP
    return 1


def points_per_thread(kernel: Map, target: GpuTarget) -> int:
    """How many points each thread takes. In a large, simple map one is too few to keep memory busy."""
    scalars = walk(kernel.scalars)
    if not _is_pointwise(kernel):
        return 1
    loads = [x for x in scalars if isinstance(x, Load) and x.symbols.issuperset(kernel.axes)]
    wanted = max(costs_of(target).bytes_per_thread // max(sum(x.buffer.dtype.itemsize for x in loads), 4), 4)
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
    if (each := points_per_thread(kernel, context.target)) > 1 or _crosses(kernel):
        return _generate_runs(kernel, each, context)
    team = 1 if kernel.ordered else threads_per_point(kernel, context.target)
    parallel = independent_axes(kernel)
    serial = [axis for axis in kernel.axes if axis not in parallel]
    threads, count = max(team, _BLOCK), points(parallel)
    ctype, per_block = index_type(count), threads // team

    def write(code: CudaWriter, block: str) -> None:
        first = code.let(ctype, f"{ctype}({block}) * {per_block} + threadIdx.x / {team}", "point")
        code.line(f"if ({first} >= {code.index(count)}) return;")
        scalars = Scalars(code, context.checks, team, context.namespaces)
        code.bind_flat(parallel, first)
        with contextlib.ExitStack() as loops:
            for axis in serial:
                code.bind(axis, loops.enter_context(code.loop("n", extent(axis))))
            scalars.store(kernel.stores, *[f"threadIdx.x % {team} == 0"] * (team > 1))

    geometry = Geometry(threads, shared_bytes=8 * team // _WARP if team > _WARP else 0)
    note = f"{team} threads for each element" if team > 1 else ""
    if serial:
        note = f"{points(serial)} points in order on each thread"
    is_small = typical(count) * team <= costs_of(context.target).small_map
    return _job(
        write,
        geometry,
        ceil_divide(count, per_block),
        note,
        is_small and team <= _WARP and not kernel.ordered,
    )


def _job(
    write: Callable[[CudaWriter, str], None], geometry: Geometry, blocks: Dim, note: str, may_bundle: bool
) -> Generated:
    write(code := CudaWriter(), "blockIdx.x")
    return replace(code.finish("map", ["runs"], geometry, blocks, note), write=write if may_bundle else None)


def _is_pointwise(kernel: Map) -> bool:
    is_in_order = kernel.ordered or any(store.indices for store in kernel.stores)
    return (
        bool(kernel.axes) and not is_in_order and not any(isinstance(x, Fold) for x in walk(kernel.scalars))
    )


def _crosses(kernel: Map) -> bool:
    is_large = typical(points(kernel.axes)) >= _BLOCK * _BAND
    return is_large and _is_pointwise(kernel) and crossing(kernel.stores, kernel.axes) is not None


def _generate_runs(kernel: Map, each: int, context: CudaContext) -> Generated:
    """The kernel of a map whose threads take up to `each` points, in runs along the last axis."""
    *others, last = kernel.axes
    whole = [x for x in accesses(kernel.stores) if stride_of(x.offset, last) == 1]
    widest = min(each, WIDEST // min((x.buffer.dtype.itemsize for x in whole), default=WIDEST))
    width = next(n for n in (8, 4, 2, 1) if n <= widest and all(is_run(x.offset, last, n) for x in whole))
    count, runs, other = each // width, extent(last) // width, crossing(kernel.stores, kernel.axes)
    # Where accesses cross, neighbouring blocks finish a band of the other axis before they take the next.
    lanes, across = (_LANES, extent(other)) if other else (1, 1)
    side = typical(across) if typical(across) <= 2 * _BAND else _BAND
    band, within = new_axis("band", ceil_divide(across, side)), new_axis("within", side)
    coarse, fine = new_axis("coarse", ceil_divide(runs, lanes)), new_axis("fine", lanes)
    order = moving(*(axis for axis in others if axis != other), band, coarse, within, fine)
    run, point = flat((coarse, fine)), flat((band, within))
    total = points(order)
    ctype = index_type(total)

    def write(code: CudaWriter, block: str) -> None:
        def locate(n: str) -> RunPlace:
            number = code.let(ctype, f"({ctype}({block}) * {count} + {n}) * {_BLOCK} + threadIdx.x")
            code.bind_flat(order, code.let(ctype, f"least<{ctype}>({number}, {code.index(total - 1)})"))
            if other:
                code.bind(other, code.index(minimum(point, across - 1)))
            limits = (x for x in (runs - 1 - run, across - 1 - point) if not provably_nonnegative(x))
            inside = [f"{number} < {code.index(total)}", *(f"{code.index(x)} >= 0" for x in limits)]
            return RunPlace(code.index(minimum(run, runs - 1) * width), inside)

        scalars = Scalars(code, context.checks, namespaces=context.namespaces)
        Runs(scalars, kernel.stores, last, width, count).write(locate)

    is_small = typical(points(kernel.axes)) <= costs_of(context.target).small_map
    return _job(write, Geometry(_BLOCK), ceil_divide(total, _BLOCK * count), "", is_small)
