"""Sizes that the data sets, and that a known size bounds. Each is a symbol that a `Sized` reads.

Such a symbol has no value at compile time, so a question about it that its bounds leave open raises an
UndecidedError, and the host then drives the loop around it. It may be 0, which most ops need not ask about.
"""

from collections.abc import Hashable
from typing import Any

from recurro.ir.dims import MAX_DIMS, Dim, Symbol, provably_nonnegative
from recurro.ir.dtype import DType
from recurro.ir.extremes import greatest
from recurro.ir.graph import Value
from recurro.ops import primitives as p
from recurro.ops.builder import Builder, Tensor, pointwise
from recurro.ops.folding import known_value

#: Two values are the same if they were computed alike from the same values, in up to this many ops.
_COMPARED_OPS = 6
_DEEPEST_RETRY = 4


def measured_symbols(builder: Builder) -> set[Symbol]:
    return {scope.measured[0] for scope in builder.scopes if scope.measured}


def is_measured(builder: Builder, size: Dim) -> bool:
    return not isinstance(size, int) and not size.symbols.isdisjoint(measured_symbols(builder))


def can_measure(builder: Builder) -> bool:
    """Whether a region is open. Outside one, the host reads a size between two segments, once in a call."""
    return len(builder.scopes) > 1


def depth_of(builder: Builder) -> int:
    """How many loops and branches are open."""
    return sum(not scope.measured for scope in builder.scopes) - 1


def may_retry(builder: Builder) -> bool:
    """Whether a region may be expanded again in another way. In nested ones that multiplies, so few may."""
    return depth_of(builder) < _DEEPEST_RETRY


def bound(builder: Builder, size: Dim) -> Dim:
    """The most that `size` can be, whatever the data and the steps of the scans around."""
    steps = (counter.symbol for counter in builder.scopes[0].counters)
    return greatest(size, {*measured_symbols(builder), *steps})


def measure(size: Tensor, low: int, high: Dim) -> Dim:
    """An int64 scalar as a dim. The caller vouches that it lies from `low` to `high`."""
    return (
        size.dim("a size")
        if size.known is not None
        else size.builder.measure(size, low, bound(size.builder, high))
    )


def measure_once(size: Tensor, high: Dim, key: Hashable) -> Dim:
    """Measures a size from 0 to `high`, unless an open graph has done so for the same `key`."""
    found: Dim | None = noted(size.builder, key)
    if found is None:
        note(size.builder, key, found := measure(size, 0, high))
    return found


def is_empty(builder: Builder, size: Dim) -> bool:
    """Whether `size` is 0 at compile time. Code for a measured size also runs where that is 0."""
    return not is_measured(builder, size) and builder.guards.equal(size, 0)


def may_vanish(builder: Builder, size: Dim) -> bool:
    """Whether `size` is measured, and may be 0."""
    return is_measured(builder, size) and not provably_nonnegative(size - 1)


def unless_empty(x: Tensor, size: Dim, what: str) -> Tensor:
    """`x`, in a call in which `size` is not 0. Any other call fails, and names `what`."""
    builder = x.builder
    if not may_vanish(builder, size):
        return x
    checked = builder.emit(p.Bounded(1, bound(builder, size), what), builder.constant(size, DType.I64))
    return pointwise("select", checked > 0, x, 0)


def noted(builder: Builder, key: Hashable) -> Any:
    """What an open graph has among its notes for `key`, or None."""
    return next((builder.notes[x, key] for x in builder.scopes if (x, key) in builder.notes), None)


def note(builder: Builder, key: Hashable, fact: Any) -> Any:
    """Notes a fact in the innermost graph, unless an open one has one for `key`. Gives the one that holds."""
    known = noted(builder, key)
    return builder.notes.setdefault((builder.scopes[0], key), fact) if known is None else known


def expression(builder: Builder, value: Value, depth: int = _COMPARED_OPS) -> Hashable:
    """A key that only equal values share."""
    value = builder.origin(value)
    node, known = value.producer, known_value(value)
    if known is not None and known.size <= MAX_DIMS:
        return value.type, repr(known.tolist())
    if node is None or node.regions or known is not None or not depth:
        return value
    return repr(p.primitive_of(node)), *(expression(builder, x, depth - 1) for x in node.operands)
