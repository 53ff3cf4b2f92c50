"""ONNX's Loop, which becomes a scan if its trip count is known before it starts, and otherwise a while.

One whose sequences or sizes grow with the trips becomes a while too, with its sequences in stores. A loop
whose shapes change in any other way raises a NeedsDataError.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from recurro.errors import ModelError, NeedsDataError, ShapeError
from recurro.ir.dims import MAX_SIZE, Dim, maximum
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph
from recurro.ir.guards import UndecidedError
from recurro.ops.builder import Builder, Tensor, pointwise
from recurro.ops.composite import composite
from recurro.ops.composites.control.carries import (
    Appended,
    Counter,
    LoopCarry,
    LoopState,
    Tail,
    classify,
    reads_earlier,
)
from recurro.ops.composites.control.growing import FirstEntryError, Growing, Untyped, growing
from recurro.ops.composites.control.regions import as_scalar
from recurro.ops.control import while_loop
from recurro.ops.items import Item, Subgraph, TensorList
from recurro.ops.loops.counting import counted_scan, first_false
from recurro.ops.loops.lists import UnequalEntryError
from recurro.ops.loops.room import room_in, within_room
from recurro.ops.measuring import is_measured, may_retry, measure


class _RevisedError(Exception):
    """Abandons a trip, for one with carries that suit the body better."""

    def __init__(self, carries: list[LoopCarry]) -> None:
        self.carries = carries


@composite("loop", onnx="Loop", method=None)
def loop(
    limit: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Item,
    body: Subgraph,
    builder: Builder,
) -> list[Item]:
    """Repeats body(trip, condition, *carries) -> (condition, *carries, *yields).

    A missing first `condition` is true, and the body's still ends the loop: that is how onnxscript writes
    `break`, and how ONNX Runtime runs it.
    """
    if body.arity != 2 + len(initial) or len(body.graph.outputs) < 1 + len(initial):
        raise ModelError(
            f"its body does not take the trip, the condition and {len(initial)} carries, and give them"
        )
    limit = None if limit is None else as_scalar(limit, DType.I64, "the trip count")
    condition = as_scalar(
        builder.constant(True) if condition is None else condition, DType.BOOL, "the condition"
    )
    # A yield is a sequence that starts empty, and whose entries are stacked.
    yields = [Appended(TensorList(), y) for y in body.graph.outputs[1 + len(initial) :]]
    try:
        results = _expand(builder, limit, condition, [*classify(body, initial), *yields], body)
    except (ShapeError, UndecidedError) as error:
        raise NeedsDataError(f"its shapes are not the same in every trip: {error}") from None
    return [
        *results[: len(initial)],
        *(y.runs[0] for y in results[len(initial) :] if isinstance(y, TensorList)),
    ]


def _expand(
    builder: Builder, limit: Tensor | None, condition: Tensor, carries: list[LoopCarry], body: Subgraph
) -> list[Item]:
    trips = _trip_count(builder, limit, condition, carries, body)

    def plainly(carries: list[LoopCarry]) -> list[Item]:
        if trips is None:
            return _repeat(builder, limit, condition, carries, body)
        return _walk(builder, trips, carries, body)

    def in_stores(carries: list[LoopCarry]) -> list[Item]:
        return _grow(builder, limit, condition, carries, body, trips)

    try:
        return _revising(builder, plainly, carries, carries)
    except (NeedsDataError, ShapeError, UndecidedError):
        stored = [growing(carry, trips) for carry in carries]
        # A sequence that starts with unequal entries is more often a list of states than one that grows.
        kept = [x if _is_list_of_states(x) else y for x, y in zip(carries, stored, strict=True)]
        choices = [stored] if all(map(operator.is_, kept, stored)) else [kept, stored]
        for choice in choices if may_retry(builder) else ():
            try:
                return _revising(builder, in_stores, choice, carries)
            except (NeedsDataError, ShapeError, UndecidedError) as error:
                if isinstance(error, UnequalEntryError) and choice is choices[-1]:
                    raise  # The store may be an outer loop's.
        raise


def _is_list_of_states(carry: LoopCarry) -> bool:
    first = carry.first
    if not (isinstance(carry, LoopState) and isinstance(first, TensorList) and first.uneven_axis is None):
        return False
    return len({x.shape[1:] for x in first.runs}) > 1


def _revising(
    builder: Builder,
    attempt: Callable[[list[LoopCarry]], list[Item]],
    carries: list[LoopCarry],
    given: Sequence[LoopCarry],
) -> list[Item]:
    """Expands the loop until its carries suit its body. Any `Untyped` in `given` is an outer loop's."""
    for _ in range(1 + may_retry(builder) * 3 * len(carries)):
        try:
            return attempt(carries)
        except _RevisedError as revision:
            carries = revision.carries
        except FirstEntryError as found:
            owners = [any(x.first is found.sequence for x in group) for group in (carries, given)]
            if owners != [True, False]:
                raise
            typed = found.typed(builder)
            carries = [
                x.starting_from(typed) if isinstance(x, Growing) and x.first is found.sequence else x
                for x in carries
            ]
        except UnequalEntryError as found:
            uneven = [x.admitting(found) if isinstance(x, Growing) else x for x in carries]
            if all(map(operator.is_, uneven, carries)):
                raise
            carries = uneven
    raise NeedsDataError("a sequence changes from trip to trip")


def _trip_count(
    builder: Builder, limit: Tensor | None, condition: Tensor, carries: Sequence[LoopCarry], body: Subgraph
) -> Dim | None:
    """Gives the number of trips, or None if the data decides it."""
    if any(x is not None and builder.resolve(x) is None for x in (limit, condition)):
        return None
    most = MAX_SIZE if limit is None else limit.dim("the trip count")
    if not builder.guards.has_hint(most) and (is_measured(builder, most) or builder.scopes[0].counters):
        return None
    if not builder.guards.at_least(most, 1) or not condition.known:
        return 0
    most = min(most, MAX_SIZE) if isinstance(most, int) else most
    last = _last_trip(builder, most - 1, carries, body)
    if last == MAX_SIZE - 1:
        raise ModelError(f"it does not end within the limit of {MAX_SIZE:,} trips")
    return None if last is None else last + 1


def _last_trip(builder: Builder, latest: Dim, carries: Sequence[LoopCarry], body: Subgraph) -> Dim | None:
    """Finds the trip whose condition stops the loop, or gives None if the data has a say in it."""
    test = IRGraph(body.graph.inputs, body.graph.nodes, body.graph.outputs[:1]).pruned()
    if any(node.regions for node in test.nodes):
        return None  # The test is expanded twice more, which for nested loops would multiply.
    used = test.used()
    carries = carries[: body.arity - 2]
    for value, carry in zip(test.inputs[2:], [*carries, *map(LoopCarry, body.captured)], strict=True):
        if value in used and carry.result is not None:
            return None
        if value in used and isinstance(carry.first, Tensor) and carry.first.type.size == 1:
            builder.resolve(carry.first)
    if latest == 0:
        return 0

    def goes_on(trip: Dim) -> Tensor:
        number = builder.constant(trip, DType.I64)
        values = [
            carry.enter(number, iter(())) if isinstance(carry, Counter) else carry.first for carry in carries
        ]
        (going,) = replace(body, graph=test)(number, builder.constant(True), *values)
        return as_scalar(going, DType.BOOL, "the body's condition")

    return first_false(builder, goes_on, latest)


def _walk(builder: Builder, trips: Dim, carries: Sequence[LoopCarry], body: Subgraph) -> list[Item]:
    def step(trip: Dim, states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        _, following, yields = _trip(builder.constant(trip, DType.I64), states, carries, body)
        return following, yields

    finals, stacks = counted_scan(builder, step, _first_states(carries), trips)
    return _results(builder.constant(trips, DType.I64), finals, stacks, carries)


def _repeat(
    builder: Builder,
    limit: Tensor | None,
    condition: Tensor,
    carries: Sequence[LoopCarry],
    body: Subgraph,
    as_trip: Callable[[Tensor], Tensor] = lambda number: number,
    as_trips: Callable[[Tensor], Tensor] = lambda number: number,
) -> list[Item]:
    """`as_trip` converts a trip's number for the body, and `as_trips` their count for the results."""

    def allowed(number: Tensor, going: Tensor) -> Tensor:
        return going if limit is None else pointwise("and", going, number < limit)

    def step(state: list[Tensor]) -> list[Tensor]:
        _, number, *states = state
        going, following, yields = _trip(as_trip(number), states, carries, body)
        if yields:
            raise NeedsDataError("the length of its outputs depends on the data")
        return [allowed(number + 1, going), number + 1, *following]

    zero = builder.constant(0, DType.I64)
    start = allowed(zero, condition)
    _, trips, *finals = while_loop(step, [start, zero, *_first_states(carries)])
    return _results(as_trips(trips), finals, [], carries)


def _grow(
    builder: Builder,
    limit: Tensor | None,
    condition: Tensor,
    carries: Sequence[LoopCarry],
    body: Subgraph,
    trips: Dim | None,
) -> list[Item]:
    """Repeats a body whose sizes may depend on the trip, which is a measured size."""
    stores = [carry for carry in carries if isinstance(carry, Growing)]
    if any(isinstance(x.first, Untyped) and not x.is_part for x in stores):
        # Only a first trip may be able to run without reading the sequence. It is built to find the type.
        with (
            builder.region(hoists=False),
            suppress(_RevisedError, NeedsDataError, ShapeError, UndecidedError),
        ):
            _trip(builder.constant(0, DType.I64), _first_states(carries), carries, body)
    if trips is None and stores and not any(x.is_regular for x in stores):
        return _repeat(builder, limit, condition, carries, body)
    most = room_in(builder) if trips is None else trips

    def as_trip(number: Tensor) -> Tensor:
        checked = within_room(number, most) if trips is None else number
        return builder.constant(measure(checked, 0, maximum(most - 1, 0)), DType.I64)

    def as_trips(number: Tensor) -> Tensor:
        return builder.constant(measure(number, 0, most) if trips is None else trips, DType.I64)

    return _repeat(builder, limit, condition, carries, body, as_trip, as_trips)


def _first_states(carries: Sequence[LoopCarry]) -> list[Tensor]:
    return [x for carry in carries for x in carry.start()]


def _trip(
    number: Tensor, states: Sequence[Tensor], carries: Sequence[LoopCarry], body: Subgraph
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """Expands the body for one trip. It gives the next condition, the next states, and the yields."""
    remaining, graph = iter(states), body.graph
    given = [carry.enter(number, remaining) for carry in carries]
    shown = [carry.shown(x) for carry, x in zip(carries[: body.arity - 2], given, strict=False)]
    outputs = (graph.outputs[0], *(carry.result for carry in carries if carry.result))
    wanted = replace(body, graph=replace(graph, outputs=outputs))
    going, *made = wanted(number, number.builder.constant(True), *shown)
    each = iter(made)
    trip = [(carry, x, next(each) if carry.result else x) for carry, x in zip(carries, given, strict=True)]
    revised = [carry.revised(x, y) for carry, x, y in trip]
    if any(new is not old for new, old in zip(revised, carries, strict=True)):
        raise _RevisedError(revised)
    left = [carry.leave(x, y) for carry, x, y in trip]
    following, yields = [x for own, _ in left for x in own], [y for _, own in left for y in own]
    going = as_scalar(going, DType.BOOL, "the body's condition")
    if any(
        isinstance(carry, Tail) and reads_earlier(x, [going, *following, *yields]) for carry, x, _ in trip
    ):
        raise NeedsDataError("it reads a sequence that grows")
    return going, following, yields


def _results(
    trips: Tensor, finals: Sequence[Tensor], stacks: Sequence[Tensor], carries: Sequence[LoopCarry]
) -> list[Item]:
    states, stacked = iter(finals), iter(stacks)
    return [carry.last(trips, states, stacked) for carry in carries]
