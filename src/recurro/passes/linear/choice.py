"""Chooses the carry of a scan that is chunked next."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from recurro.ir.dims import product, provably_nonnegative
from recurro.ir.graph import IRGraph, TensorType, Value
from recurro.ir.guards import Guards
from recurro.ops import primitives as p
from recurro.ops.folding import known_value
from recurro.passes.chunking import rough_size
from recurro.passes.linear.analysis.expressions import Obstacle
from recurro.passes.linear.analysis.finding import linear_carry
from recurro.passes.linear.analysis.form import LinearCarry
from recurro.passes.linear.analysis.labels import Label
from recurro.passes.linear.analysis.reading import Surroundings
from recurro.passes.linear.rows import RowPlaces
from recurro.passes.linear.sizes import chunk_size


class ChosenCarry(NamedTuple):
    """A carry, the steps in each of its chunks, and the places of the rows if those have lengths."""

    position: int
    carry: LinearCarry
    size: int
    rows: RowPlaces | None


def first_linear_state(op: p.Scan, body: IRGraph, device: str, guards: Guards) -> Value | None:
    """The first carry that can be chunked, in a scan without lengths."""
    stacked = range(op.carries, op.carries + op.sequences)
    types = (TensorType(x.dtype, (*[op.steps] * (n in stacked), *x.shape)) for n, x in enumerate(body.inputs))
    try:
        return body.inputs[chosen_carry(op, body, list(map(Value, types)), device, guards).position]
    except Obstacle:
        return None


def chosen_carry(
    op: p.Scan, body: IRGraph, operands: Sequence[Value], device: str, guards: Guards
) -> ChosenCarry:
    """The first carry that can be chunked. Otherwise it raises the obstacle of the largest."""
    if op.steps == 0 or any(0 in x.shape for x in body.values()):
        raise Obstacle("it has no steps, or an empty value")
    _, sequences, invariants, lengths = op.split(operands)
    _, own_sequences, own_invariants, _ = replace(op, masked=False).split(body.inputs)
    rows = () if lengths is None or op.is_packed else lengths.shape
    obstacles: dict[int, str] = {}
    for position, value in enumerate(body.inputs[: op.carries]):
        around = Surroundings(
            Label(op.steps),
            dict(zip(own_sequences, sequences, strict=True)),
            dict(zip(own_invariants, invariants, strict=True)),
        )
        try:
            carry = linear_carry(op, body, position, around, len(rows))
            if len(op.reverse) > 1:
                raise Obstacle("it runs in several directions at once")
            places = RowPlaces(op, body, rows) if op.masked and not op.is_packed else None
            if places and not all(places.has(x) for x in inner_leaves(carry, body)):
                raise Obstacle("its rows have lengths, and its step computes a vector that they all share")
            size = chunk_size(carry, op.longest if op.is_packed else op.steps, device, guards)
            if not all(
                guards.at_least(n, 1) if guards.has_hint(n) else provably_nonnegative(n - 1)
                for n in (op.steps, *value.shape)
            ):
                raise Obstacle("it may have no steps, or no rows")
            return ChosenCarry(position, carry, size, places)
        except Obstacle as obstacle:
            obstacles.setdefault(rough_size(product(value.shape)), str(obstacle))
    raise Obstacle(obstacles[max(obstacles)] if obstacles else "it has no state")


def inner_leaves(carry: LinearCarry, body: IRGraph) -> list[Value]:
    own = set(body.values())
    return list(
        dict.fromkeys(x.value for x in carry.leaves if x.value in own and known_value(x.value) is None)
    )
