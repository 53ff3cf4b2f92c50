"""Computes and stores several runs of neighbouring points on each thread, with wide loads and stores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from recurro.engines.cuda.scalars import Scalars, unconditional
from recurro.engines.cuda.writer import type_name
from recurro.ir.dims import Dim, Symbol, stride_of
from recurro.lower.kernels import Store
from recurro.lower.offsets import is_multiple
from recurro.lower.scalar import Buffer, Load, extent

#: The bytes of the widest access.
WIDEST = 16


def is_run(offset: Dim, axis: Symbol, count: int) -> bool:
    """Whether each `count` points of `axis` are neighbours in memory, from a multiple of `count` on."""
    return (
        stride_of(offset, axis) == 1
        and is_multiple(extent(axis), count)
        and is_multiple(offset - axis.dim, count)
    )


def accesses(stores: Sequence[Store]) -> list[Load | Store]:
    """The loads that every point makes, and then the stores."""
    loads = unconditional((store.value for store in stores), lambda x: isinstance(x, Load))
    return [*(x for x in loads if isinstance(x, Load)), *stores]


def crossing(stores: Sequence[Store], axes: Sequence[Symbol]) -> Symbol | None:
    """An axis but the last along which some access has neighbours, so that a warp should cover both."""
    *others, last = axes
    apart = [x.offset for x in accesses(stores) if stride_of(x.offset, last) not in (0, 1, None)]
    return next((axis for axis in others if any(stride_of(x, axis) == 1 for x in apart)), None)


@dataclass(frozen=True)
class RunPlace:
    """Where a run lies: its first point on the axis, and the conditions under which it is stored."""

    first: str
    conditions: Sequence[str]
    #: For each `Sum`, the array that has the products' part of it.
    sums: Mapping[int, str] = field(default_factory=dict)


def store_runs(
    scalars: Scalars,
    stores: Sequence[Store],
    axis: Symbol,
    width: int,
    count: int,
    locate: Callable[[str], RunPlace],
) -> None:
    """Writes the code for `count` runs of `width` points of `axis`, whose extent is a multiple of that.

    `locate` binds the other axes for the run of a number, within their bounds even if it is not stored. All
    the loads come first, so that they are under way together.
    """
    code = scalars.code
    loads = [x for x in accesses(stores) if isinstance(x, Load)]
    loaded = {x: code.array(_run_of(x.buffer, width), "loaded", count) for x in loads if axis in x.symbols}

    def move(run: str, access: Load | Store, first: str) -> None:
        is_store, buffer = isinstance(access, Store), access.buffer
        pointer, verb = code.pointer(buffer, stored=is_store), "store" if is_store else "load"
        piece = min(width, WIDEST // buffer.dtype.itemsize)
        is_wide = width > 1 and is_run(access.offset, axis, piece)
        with code.block() if is_wide else code.loop("e", width, unroll="all") as e:
            code.bind(axis, first if is_wide else f"{first} + {e}")
            offset = code.index(access.offset)
            if is_wide:
                code.line(f"{run}.{verb}({pointer} + {offset}, {code.is_aligned(buffer, width)});")
            else:
                code.line(
                    f"{pointer}[{offset}] = {run}[{e}];" if is_store else f"{run}[{e}] = {pointer}[{offset}];"
                )

    with code.loop("n", count, unroll="all") as n:
        first = locate(n).first
        for load, array in loaded.items():
            move(f"{array}[{n}]", load, first)
    with code.loop("n", count, unroll="all") as n:
        place = locate(n)
        results = [code.array(_run_of(store.buffer, width), "result") for store in stores]
        with code.loop("e", width, unroll="all") as e:
            code.bind(axis, f"{place.first} + {e}")
            for load, array in loaded.items():
                code.remember(load, f"widen({array}[{n}][{e}])")
            own = replace(scalars, sums={number: f"{run}[{e}]" for number, run in place.sums.items()})
            for result, store in zip(results, stores, strict=True):
                code.line(f"{result}[{e}] = convert<{type_name(store.buffer.dtype)}>({own(store.value)});")
        with code.when(*place.conditions):
            for result, store in zip(results, stores, strict=True):
                move(result, store, place.first)


def _run_of(buffer: Buffer, width: int) -> str:
    return f"Run<{type_name(buffer.dtype)}, {width}>"
