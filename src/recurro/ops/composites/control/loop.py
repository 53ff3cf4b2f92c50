"""ONNX's Loop, which becomes a scan if its trip count is known before it starts, and otherwise a while.

A loop whose shapes change from trip to trip, or with the data, raises a NeedsDataError.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from recurro.errors import ModelError, NeedsDataError, ShapeError
from recurro.ir.dims import MAX_SIZE, Dim
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph
from recurro.ir.guards import UndecidedError
from recurro.ops.builder import Builder, Tensor, pointwise
from recurro.ops.composite import composite
from recurro.ops.composites.control.carries import Appended, Carry, Counter, Invariant, LoopState, classify
from recurro.ops.composites.control.regions import as_scalar, tensors
from recurro.ops.control import while_loop
from recurro.ops.counting import counted_scan, first_false
from recurro.ops.items import Item, Subgraph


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
    carries = classify(body, initial)
    try:
        trips = _trip_count(builder, limit, condition, carries, body)
        if trips is None:
            return _repeat(builder, limit, condition, carries, body)
        return _walk(builder, trips, carries, body)
    except (ShapeError, UndecidedError) as error:
        raise NeedsDataError(f"its shapes are not the same in every trip: {error}") from None


def _trip_count(
    builder: Builder, limit: Tensor | None, condition: Tensor, carries: Sequence[Carry], body: Subgraph
) -> Dim | None:
    """Gives the number of trips, or None if the data decides it."""
    if any(x is not None and builder.resolve(x) is None for x in (limit, condition)):
        return None
    most = MAX_SIZE if limit is None else limit.dim("the trip count")
    if not builder.guards.at_least(most, 1) or not condition.known:
        return 0
    most = min(most, MAX_SIZE) if isinstance(most, int) else most
    last = _last_trip(builder, most - 1, carries, body)
    if last == MAX_SIZE - 1:
        raise ModelError(f"it does not end within the limit of {MAX_SIZE:,} trips")
    return None if last is None else last + 1


def _last_trip(builder: Builder, latest: Dim, carries: Sequence[Carry], body: Subgraph) -> Dim | None:
    """Finds the trip whose condition stops the loop, or gives None if the data has a say in it."""
    test = IRGraph(body.graph.inputs, body.graph.nodes, body.graph.outputs[:1]).pruned()
    if any(node.regions for node in test.nodes):
        return None  # The test is expanded twice more, which for nested loops would multiply.
    used = test.used()
    for value, carry in zip(test.inputs[2:], [*carries, *map(Invariant, body.captured)], strict=True):
        if value in used and isinstance(carry, LoopState | Appended):
            return None
        if value in used and isinstance(carry.first, Tensor) and carry.first.type.size == 1:
            builder.resolve(carry.first)
    if latest == 0:
        return 0

    def goes_on(trip: Dim) -> Tensor:
        number = builder.constant(trip, DType.I64)
        values = [carry.at(number) if isinstance(carry, Counter) else carry.first for carry in carries]
        (going,) = replace(body, graph=test)(number, builder.constant(True), *values)
        return as_scalar(going, DType.BOOL, "the body's condition")

    return first_false(builder, goes_on, latest)


def _walk(builder: Builder, trips: Dim, carries: Sequence[Carry], body: Subgraph) -> list[Item]:
    def step(trip: Dim, states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        _, following, yields = _trip(builder.constant(trip, DType.I64), states, carries, body)
        return following, yields

    finals, stacks = counted_scan(builder, step, _first_states(carries), trips)
    return _results(builder.constant(trips, DType.I64), finals, stacks, carries)


def _repeat(
    builder: Builder, limit: Tensor | None, condition: Tensor, carries: Sequence[Carry], body: Subgraph
) -> list[Item]:
    def allowed(number: Tensor, going: Tensor) -> Tensor:
        return going if limit is None else pointwise("and", going, number < limit)

    def step(state: list[Tensor]) -> list[Tensor]:
        _, number, *states = state
        going, following, yields = _trip(number, states, carries, body)
        if yields:
            raise NeedsDataError("the length of its outputs depends on the data")
        return [allowed(number + 1, going), number + 1, *following]

    zero = builder.constant(0, DType.I64)
    start = allowed(zero, condition)
    _, trips, *finals = while_loop(step, [start, zero, *_first_states(carries)])
    return _results(trips, finals, [], carries)


def _first_states(carries: Sequence[Carry]) -> list[Tensor]:
    return [x for carry in carries if isinstance(carry, LoopState) for x in carry.tensors(carry.first)]


def _trip(
    number: Tensor, states: Sequence[Tensor], carries: Sequence[Carry], body: Subgraph
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """Expands the body for one trip.

    It gives the next condition, the next states, and the yields: what is appended to carries, then the body's
    own.
    """
    remaining, graph = iter(states), body.graph
    values = [
        carry.take(remaining) if isinstance(carry, LoopState) else carry.at(number) for carry in carries
    ]
    changed = [(c, y) for c, y in zip(carries, graph.outputs[1:], strict=False) if isinstance(c, LoopState)]
    appended = [carry.part for carry in carries if isinstance(carry, Appended)]
    outputs = (graph.outputs[0], *(y for _, y in changed), *appended, *graph.outputs[1 + len(carries) :])
    wanted = replace(body, graph=replace(graph, outputs=outputs))
    going, *results = wanted(number, number.builder.constant(True), *values)
    following = [x for (carry, _), item in zip(changed, results, strict=False) for x in carry.tensors(item)]
    return as_scalar(going, DType.BOOL, "the body's condition"), following, tensors(results[len(changed) :])


def _results(
    trips: Tensor, finals: Sequence[Tensor], stacks: Sequence[Tensor], carries: Sequence[Carry]
) -> list[Item]:
    states, stacked = iter(finals), iter(stacks)

    def last(carry: Carry) -> Item:
        if isinstance(carry, LoopState):
            return carry.take(states)
        return carry.extended(next(stacked)) if isinstance(carry, Appended) else carry.at(trips)

    return [*map(last, carries), *stacked]
