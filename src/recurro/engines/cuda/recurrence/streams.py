"""Finds what a stage can have ready before its step: values that never change, and the next inputs."""

from dataclasses import dataclass

from recurro.engines.cuda.scalars import unconditional
from recurro.ir.dims import Dim, Symbol, terms_of
from recurro.lower.kernels import Stage
from recurro.lower.scalar import Buffer, Load, Number, Position, Read, Scalar, Sum, walk

_WIDEST_LOAD = 16


@dataclass(frozen=True)
class Stream:
    """Loads of neighbouring elements, which are aligned to be fetched `run` at a time."""

    loads: tuple[Load, ...]
    run: int


def invariants(stage: Stage, time: Symbol) -> list[Scalar]:
    """The largest expressions that are the same at every step."""
    changing: set[Scalar] = set()
    for x in walk(_values(stage)):
        if isinstance(x, Read | Sum) or time in x.symbols or not changing.isdisjoint(x.children):
            changing.add(x)
    fixed = unconditional(_values(stage), lambda x: x not in changing)
    return [x for x in fixed if not isinstance(x, Number | Position)]


def streams(stage: Stage, time: Symbol) -> list[Stream]:
    near: dict[tuple[Buffer, Dim], dict[int, Load]] = {}
    for load in unconditional(_values(stage), lambda x: isinstance(x, Load)):
        if isinstance(load, Load) and time in load.symbols:
            constant = dict(terms_of(load.offset)).get((), 0)
            near.setdefault((load.buffer, load.offset - constant), {})[constant] = load
    found = []
    for loads in near.values():
        for first in sorted(n for n in loads if n - 1 not in loads):
            end = next(n for n in range(first, first + len(loads) + 1) if n not in loads)
            found.append(Stream(tuple(loads[n] for n in range(first, end)), _run(loads[first], end - first)))
    return found


def _values(stage: Stage) -> list[Scalar]:
    """A store's value is left out where it needs an index from the data."""
    stored = (x for store in stage.stores for x in (store.scalars[:1] if store.indices else store.scalars))
    return [*(write.value for write in stage.writes), *stored]


def _run(first: Load, count: int) -> int:
    """The caller's arrays may start anywhere. The engine's own are aligned."""
    if first.buffer.role in ("input", "output"):
        return 1
    numbers = [count, *(coefficient for _, coefficient in terms_of(first.offset))]
    runs = (run for run in (8, 4, 2) if run * first.buffer.dtype.itemsize <= _WIDEST_LOAD)
    return next((run for run in runs if all(number % run == 0 for number in numbers)), 1)
