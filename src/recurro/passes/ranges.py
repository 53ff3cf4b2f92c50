"""Narrows the range of each symbol to what the guards allow, so that later passes can prove more.

A model whose windows need 991 samples then knows that it has at least one frame. One whose pools must bring
a height down to 1 has that number in its shapes.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from recurro.ir.dims import Dim, Symbol, bounds, evaluate, substitute, symbols_of
from recurro.ir.graph import IRGraph, Node
from recurro.ir.guards import Guard, Guards, UndecidedError
from recurro.ir.signature import Signature
from recurro.ops import primitives as p
from recurro.passes.single_steps import large_states
from recurro.passes.substitution import with_dims

#: A size that numbers a scan's steps is tuned for at least this many, however short the first call is.
_LIKELY_STEPS = 64


def narrow_ranges(graph: IRGraph, signature: Signature, guards: Guards) -> tuple[IRGraph, Signature, Guards]:
    """Gives all three in terms of new symbols, without the guards that their ranges make true."""
    lengths = list(free_steps(graph))
    for steps in lengths:
        with suppress(UndecidedError):
            guards.at_least(steps, 1)  # Only such a scan is fused.
    for node in graph.walk():
        with suppress(UndecidedError):
            _fix_matrix_states(node, guards)
    # A `!=` narrows a range only at an end, so it comes after the guards that move the ends.
    ordered = sorted(guards.recorded, key=lambda guard: guard.relation == "!=")
    new: dict[Symbol, Symbol] = {}
    for old in signature.symbols:
        symbol = old
        for guard in (x for x in ordered if symbols_of(x.dim) == {old}):
            symbol = _narrowed(symbol, _with(guard, old, symbol), guards.hints[old])
        new[old] = _tuned(
            symbol, [substitute(x, {old: symbol.dim}) for x in lengths if symbols_of(x) == {old}]
        )
    dims: dict[Symbol, Dim] = {old: x.low if x.low == x.high else x.dim for old, x in new.items() if x != old}
    if not dims:
        return graph, signature, guards
    changed = (replace(guard, dim=substitute(guard.dim, dims)) for guard in guards.recorded)
    left = [guard for guard in changed if guard.truth is None]
    hints = {new[old]: guards.hints[old] for old in new}
    inputs = tuple(port.substituted(dims) for port in signature.inputs)
    outputs = tuple(port.substituted(dims) for port in signature.outputs)
    return with_dims(graph, dims), Signature(inputs, outputs), Guards(hints, left)


def free_steps(graph: IRGraph) -> Iterator[Dim]:
    """The number of steps of each scan for which that is not a number."""
    steps = (node.attributes["steps"] for node in graph.walk() if node.op == p.Scan.name)
    return (x for x in steps if not isinstance(x, int))


def _fix_matrix_states(node: Node, guards: Guards) -> None:
    """A file may leave the sizes of heads open. They seldom change, and only fixed ones are chunked."""
    op = p.primitive_of(node)
    for state in large_states(op, node.operands, guards.hint) if isinstance(op, p.Scan) else ():
        if len(state.shape) > 2 and not any(isinstance(size, int) for size in state.shape[-2:]):
            for size in state.shape[-2:]:
                guards.fix(size)


def _with(guard: Guard, old: Symbol, new: Symbol) -> Guard:
    return replace(guard, dim=substitute(guard.dim, {old: new.dim}))


def _narrowed(symbol: Symbol, guard: Guard, hint: int) -> Symbol:
    """Cuts off each end of the range in which the guard is provably false. It holds at `hint`."""
    low, high = bounds(symbol.dim)
    first, last = (_edge(guard, symbol, hint, end) for end in (low, high))
    if first > low and _with(guard, symbol, replace(symbol, high=first - 1)).truth is False:
        low = first
    if last < high and _with(guard, symbol, replace(symbol, low=last + 1)).truth is False:
        high = last
    return replace(symbol, low=low, high=high)


def _edge(guard: Guard, symbol: Symbol, inside: int, end: int) -> int:
    """A value between `inside` and `end` at which the guard holds, and just past which it does not."""
    if guard.holds({symbol: end}):
        return end
    while abs(end - inside) > 1:
        middle = (inside + end) // 2
        inside, end = (middle, end) if guard.holds({symbol: middle}) else (inside, middle)
    return inside


def _tuned(symbol: Symbol, lengths: list[Dim]) -> Symbol:
    """The symbol with a likely value within its range, at which the scans of these `lengths` are long."""
    low, high = bounds(symbol.dim)
    likely = max(symbol.likely or low, low, 1)
    while likely < high and any(evaluate(x, {symbol: likely}) < _LIKELY_STEPS for x in lengths):
        likely *= 2
    return replace(symbol, likely=min(likely, high))
