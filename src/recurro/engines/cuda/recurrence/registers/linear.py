"""Sums up a run of steps of a scan whose next state is A * state + B at each point, so that runs can be
taken at the same time.

A run's summary is the state that it ends with from a start of zero, and the product of its matrices A. Each
variable of the state is a row of A, so most often A is a single gate. Nothing is divided by a gate.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from recurro.engines.cuda.recurrence.registers.form import RegisterScan, Variable, following_from
from recurro.engines.cuda.scalars import guarded
from recurro.ir.dims import Dim, Symbol, ceil_divide, minimum
from recurro.lower.kernels import Store
from recurro.lower.offsets import flat, points
from recurro.lower.scalar import (
    Apply,
    Buffer,
    Choose,
    Convert,
    Load,
    Read,
    Rewriter,
    Scalar,
    Slot,
    added,
    choose,
    extent,
    new_axis,
    position,
    walk,
)
from recurro.lower.views import number

#: The most entries of A that are not always 0 or 1, for each variable of the state.
_MOST_ENTRIES = 2


class ChunkSummary(NamedTuple):
    """The variables that sum up a run, and for each of the scan's own, its value after such a run."""

    variables: tuple[Variable, ...]
    after: tuple[Scalar, ...]


class _NotLinear(Exception):
    """Says that a step does more to the state than to scale it and add to it."""


def summary_of(scan: RegisterScan) -> ChunkSummary | None:
    """The summary of the scan's runs, if it is linear."""
    try:
        return _summary(scan)
    except _NotLinear:
        return None


def _summary(scan: RegisterScan) -> ChunkSummary:
    state = [x.value for x in scan.variables]
    if not all(x.dtype.is_float for x in state):
        raise _NotLinear
    sources = {x.value: {y for y in walk([x.following]) if isinstance(y, Read)} for x in scan.variables}
    ends = {x: _like(x) for x in state}
    from_zero = Rewriter(given=dict[Scalar, Scalar](ends.items()))
    variables = [
        Variable(ends[x.value], number(0, x.value.dtype), from_zero(x.following)) for x in scan.variables
    ]
    terms: dict[Read, list[Scalar]] = {x: [ends[x]] for x in state}
    for start in state:
        column = {start: _like(start)}
        while reached := [x for x in state if x not in column and not sources[x].isdisjoint(column)]:
            column |= {x: _like(x) for x in reached}
        linear_part = _LinearParts(scan, column)
        for own in scan.variables:
            following = linear_part(own.following)
            if (entry := column.get(own.value)) is None:
                continue
            if following is entry and own.value is start and len(column) == 1:  # A plain sum keeps its start.
                terms[start].append(start)
                continue
            first = number(own.value is start, entry.dtype)
            variables.append(Variable(entry, first, following or number(0, entry.dtype)))
            terms[own.value].append(_scaled(entry, start))
    if len(variables) > (1 + _MOST_ENTRIES) * len(state):
        raise _NotLinear
    return ChunkSummary(tuple(variables), tuple(added(terms[x]) for x in state))


def _like(value: Read) -> Read:
    return Read(Slot(value.slot.dtype, 1), value.unit)


class _LinearParts:
    """Gives the terms of an expression that hold variables, with `state` in their place. None is zero."""

    def __init__(self, scan: RegisterScan, state: Mapping[Read, Scalar]) -> None:
        self._varying = following_from(scan.scalars, lambda x: isinstance(x, Read))
        self._parts: dict[Scalar, Scalar | None] = {x.value: state.get(x.value) for x in scan.variables}

    def __call__(self, x: Scalar) -> Scalar | None:
        if x in self._varying and x not in self._parts:
            self._parts[x] = self._part(x)
        return self._parts.get(x)

    def _part(self, x: Scalar) -> Scalar | None:
        match x:
            case Apply("add", (a, b)):
                terms = [part for part in (self(a), self(b)) if part]
                return added(terms) if terms else None
            case Apply("sub" | "neg", operands):
                return self._of(lambda *parts: Apply(x.function, parts), *operands)
            case Apply("mul" | "div", (a, b)) if b not in self._varying:
                return self._of(lambda part: Apply(x.function, (part, b)), a)
            case Apply("mul", (a, b)) if a not in self._varying:
                return self._of(lambda part: Apply("mul", (a, part)), b)
            case Apply("select", (condition, a, b)) if condition not in self._varying:
                return self._of(lambda *parts: Apply("select", (condition, *parts)), a, b)
            case Apply("select", (_, Apply("mul", (a, b)), _)) if (
                x is _scaled(a, b) and a not in self._varying
            ):
                return self._of(lambda part: _scaled(a, part), b)
            case Choose(conditions, a, b):
                return self._of(lambda *parts: choose(conditions, *parts), a, b)
            case Convert(operand, dtype) if dtype is operand.dtype:
                return self(operand)
        raise _NotLinear

    def _of(self, build: Callable[..., Scalar], *operands: Scalar) -> Scalar | None:
        parts = [self(x) or number(0, x.dtype) for x in operands]
        return build(*parts) if any(map(self, operands)) else None


def _scaled(gates: Scalar, state: Scalar) -> Scalar:
    """Their product, but zero where the gates' own product has overflowed and the steps would not: on a state
    of zero, or before a gate of zero, which leaves NaN. A gate that is NaN itself spoils the run's B too."""
    zero = number(0, state.dtype)
    has_gates = Apply("lt", (zero, Apply("abs", (gates,))))
    has_state = Apply("not", (Apply("eq", (state, zero)),))
    return Apply("select", (Apply("and", (has_gates, has_state)), Apply("mul", (gates, state)), zero))


def in_chunks(
    scan: RegisterScan, summary: ChunkSummary, most: int, multiple: int, widest: int
) -> list[RegisterScan]:
    """Three scans that do the work of one, in up to `most` chunks whose length is a `multiple`.

    The first sums up each chunk but the last. The second goes through the summaries, and stores the state
    that each later chunk starts with. The third takes the steps of all chunks. They serve a scan of more
    than `multiple` steps, and of up to `widest` points.
    """
    steps = extent(scan.step)
    length = ceil_divide(steps, most * multiple) * multiple
    count = ceil_divide(steps, length)
    chunk, earlier = new_axis("chunk", count), new_axis("earlier", count - 1)

    def table(value: Read) -> Load:
        axes = [earlier, *(axis for axis in scan.axes if axis in value.symbols)]
        return Load(Buffer(value.dtype, (most - 1) * minimum(points(axes[1:]), widest)), flat(axes))

    def chunked(whole: RegisterScan, axis: Symbol) -> RegisterScan:
        first: Dim = position(axis) * length
        end = minimum(scan.end, first + length)
        return replace(whole, axes=(axis, *scan.axes), outer=scan.outer | {axis}, begin=first, end=end)

    sums = {x.value: table(x.value) for x in summary.variables}
    starts = [table(x.value) for x in scan.variables]
    saved = tuple(Store(load.buffer, load.offset, value) for value, load in sums.items())
    summing = replace(scan, variables=summary.variables, stores=(), finals=saved)

    after = list(map(Rewriter(given=dict[Scalar, Scalar](sums.items())), summary.after))
    passed = tuple(x._replace(following=y) for x, y in zip(scan.variables, after, strict=True))
    stores = tuple(Store(load.buffer, load.offset, y) for load, y in zip(starts, after, strict=True))
    passing = replace(scan, step=earlier, end=count - 1, variables=passed, stores=stores, finals=())

    before = Rewriter({earlier: position(chunk) - 1})
    resumed = tuple(
        x._replace(initial=choose([position(chunk) - 1], before(load), x.initial))
        for x, load in zip(scan.variables, starts, strict=True)
    )
    finals = tuple(guarded(store, position(chunk) + 1 - count) for store in scan.finals)
    taking = replace(scan, variables=resumed, finals=finals)
    return [chunked(summing, earlier), passing, chunked(taking, chunk)]
