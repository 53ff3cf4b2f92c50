"""Finds what a stage can have ready before its step, and the loads and stores that it can make together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from recurro.engines.cuda.scalars import unconditional
from recurro.ir.dims import Dim, symbols_of, terms_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Recurrence, Stage, Store
from recurro.lower.offsets import strides
from recurro.lower.scalar import Buffer, Convert, Load, Number, Position, Read, Scalar, Sum, walk

_WIDEST_LOAD = 16

Access = TypeVar("Access", Load, Store)


class Track(NamedTuple):
    """A path through a buffer, from step to step. Accesses that are a fixed distance apart share one."""

    buffer: Buffer
    offset: Dim


@dataclass(frozen=True)
class Fetch:
    """Loads of neighbouring elements that are made a step ahead. Their alignment allows `run` at a time."""

    loads: tuple[Load, ...]
    run: int

    @property
    def registers(self) -> int:
        return len(self.loads) // self.run * -(-self.run * self.loads[0].buffer.dtype.itemsize // 4)


@dataclass(frozen=True)
class StageAccesses:
    """The parts of a stage that need no state, and its loads and stores that follow a stride.

    `invariants` are the largest expressions that are the same at every step, and `early` the largest of the
    others that need no state. `fetches` and `stores` have a stride along the steps and the rows, and one
    instruction can make each run of stores.
    """

    invariants: list[Scalar]
    early: list[Scalar]
    fetches: list[Fetch]
    stores: list[tuple[Store, ...]]

    @staticmethod
    def of(stage: Stage, kernel: Recurrence) -> StageAccesses:
        # A store's value is left out where it needs an index from the data.
        values = [write.value for write in stage.writes]
        values += (x.scalars[0] if x.indices else unrounded(x.value, x.buffer.dtype) for x in stage.stores)

        def is_regular(access: Load | Store) -> bool:
            along = strides(access.offset, (kernel.time, kernel.row))
            return along is not None and not any(stage.unit in symbols_of(stride) for stride in along)

        early = [x for x in stateless_parts(values, lambda _: False) if kernel.time in x.symbols]
        loads = (x for x in unconditional(early, lambda x: isinstance(x, Load)) if isinstance(x, Load))
        near = _neighbours(x for x in loads if kernel.time in x.symbols and is_regular(x))
        stores = _neighbours(x for x in stage.stores if not x.indices and is_regular(x))
        spans = [kernel.packing.start, kernel.lengths] if kernel.packing and kernel.lengths else []
        return StageAccesses(
            stateless_parts([*values, *spans], lambda x: kernel.time in x.symbols),
            early,
            [Fetch(x, _run(x)) for x in near],
            [x[n : n + _run(x)] for x in stores for n in range(0, len(x), _run(x))],
        )

    @property
    def tracks(self) -> list[Track]:
        firsts: list[Load | Store] = [*(x.loads[0] for x in self.fetches), *(run[0] for run in self.stores)]
        return list(dict.fromkeys(map(track_of, firsts)))


def track_of(access: Load | Store) -> Track:
    return Track(access.buffer, access.offset - dict(terms_of(access.offset)).get((), 0))


def unrounded(value: Scalar, dtype: DType) -> Scalar:
    """`value` without its conversions to `dtype`, which storing it as that type makes needless."""
    while isinstance(value, Convert) and value.type is dtype and value.operand.dtype is value.dtype:
        value = value.operand
    return value


def stateless_parts(values: list[Scalar], is_barred: Callable[[Scalar], bool]) -> list[Scalar]:
    """The largest expressions in `values` that hold no state, and nothing that is barred."""
    others: set[Scalar] = set()
    for x in walk(values):
        if isinstance(x, Read | Sum) or is_barred(x) or not others.isdisjoint(x.children):
            others.add(x)
    return [
        x for x in unconditional(values, lambda x: x not in others) if not isinstance(x, Number | Position)
    ]


def _neighbours(accesses: Iterable[Access]) -> Iterator[tuple[Access, ...]]:
    near: dict[Track, dict[int, Access]] = {}
    for access in accesses:
        near.setdefault(track_of(access), {})[dict(terms_of(access.offset)).get((), 0)] = access
    for found in near.values():
        for first in sorted(n for n in found if n - 1 not in found):
            end = next(n for n in range(first, first + len(found) + 1) if n not in found)
            yield tuple(found[n] for n in range(first, end))


def _run(near: tuple[Access, ...]) -> int:
    first: Load | Store = near[0]
    numbers = [len(near), *(coefficient for _, coefficient in terms_of(first.offset))]
    runs = (run for run in (8, 4, 2) if run * first.buffer.dtype.itemsize <= _WIDEST_LOAD)
    return next((run for run in runs if all(number % run == 0 for number in numbers)), 1)
