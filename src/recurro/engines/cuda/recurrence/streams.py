"""Finds what a stage can have ready before its step, and the loads and stores that it can make together."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from recurro.engines.cuda.scalars import unconditional
from recurro.ir.dims import Dim, Symbol, terms_of
from recurro.lower.kernels import Stage, Store
from recurro.lower.scalar import Buffer, Load, Number, Position, Read, Scalar, Sum, walk

_WIDEST_LOAD = 16

Access = TypeVar("Access", Load, Store)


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
    loads = (x for x in unconditional(_values(stage), lambda x: isinstance(x, Load)) if isinstance(x, Load))
    return [Stream(near, _run(near)) for near in _neighbours(x for x in loads if time in x.symbols)]


def store_runs(stores: Iterable[Store]) -> list[tuple[Store, ...]]:
    """Those that have no index from the data, in runs of which one instruction can store each."""
    found = []
    for near in _neighbours(store for store in stores if not store.indices):
        found += [near[n : n + _run(near)] for n in range(0, len(near), _run(near))]
    return found


def _neighbours(accesses: Iterable[Access]) -> Iterator[tuple[Access, ...]]:
    near: dict[tuple[Buffer, Dim], dict[int, Access]] = {}
    for access in accesses:
        constant = dict(terms_of(access.offset)).get((), 0)
        near.setdefault((access.buffer, access.offset - constant), {})[constant] = access
    for found in near.values():
        for first in sorted(n for n in found if n - 1 not in found):
            end = next(n for n in range(first, first + len(found) + 1) if n not in found)
            yield tuple(found[n] for n in range(first, end))


def _values(stage: Stage) -> list[Scalar]:
    """A store's value is left out where it needs an index from the data."""
    stored = (x for store in stage.stores for x in (store.scalars[:1] if store.indices else store.scalars))
    return [*(write.value for write in stage.writes), *stored]


def _run(near: tuple[Access, ...]) -> int:
    first: Load | Store = near[0]
    numbers = [len(near), *(coefficient for _, coefficient in terms_of(first.offset))]
    runs = (run for run in (8, 4, 2) if run * first.buffer.dtype.itemsize <= _WIDEST_LOAD)
    return next((run for run in runs if all(number % run == 0 for number in numbers)), 1)
