"""Differentiates a scan whose states are too large to save at every step.

It becomes a scan over intervals of steps. The forward pass saves the states that each interval starts with,
and the backward pass runs one interval after another again, so no stack of states or of their gradients is
longer than an interval.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import partial

from recurro.ir.dims import ceil_divide, power_of_two, product, total
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ir.guards import Guards
from recurro.ops import control
from recurro.ops import primitives as p
from recurro.ops.array import cast, iota, move_axis, narrow, pad, unsqueeze
from recurro.ops.builder import Builder, Tensor, broadcast_to, pointwise, reshape
from recurro.passes.batch import inline
from recurro.passes.differentiate.gradient import wide, zeros_for
from recurro.passes.differentiate.tape import Pullback, ScanRule, Tape
from recurro.passes.unpacking import as_padded

#: The states are at least this many times as large as a step's inputs and outputs.
_LEAST_RATIO = 4
#: A step that has more terms in its products for each element of its states costs too much to repeat.
_MOST_TERMS = 128
#: The bytes of an interval's states: about a processor's cache, or on a GPU enough to hide the launches.
_INTERVAL_BYTES, _GPU_INTERVAL_BYTES = 1 << 22, 1 << 26
_LEAST_STEPS = 32
#: The last interval is padded, so a scan of only a few would waste too much.
_LEAST_INTERVALS = 4
#: A stack of up to this many bytes is not worth a second pass.
_MOST_BYTES = 1 << 26


def interval_of(op: p.Scan, body: IRGraph, carries: Sequence[Tensor], *, for_gpu: bool) -> int | None:
    """The steps in an interval, or None if every state is to be saved. A guard tells short calls apart."""
    if not any(len(x.shape) - (len(op.reverse) > 1) > 2 for x in body.inputs[: op.carries]):
        return None  # Vector states are cheap to save beside their gates.
    guards, products = carries[0].guards, [node for node in body.nodes if node.op == p.Matmul.name]
    state = _elements(guards, body.inputs[: op.carries])
    traffic = _elements(guards, [*body.inputs[op.carries :][: op.sequences], *body.outputs[op.carries :]])
    terms = sum(_elements(guards, x.outputs) * guards.hint(x.operands[0].shape[-1]) for x in products)
    is_costly = terms > _MOST_TERMS * state or any(node.op == p.Conv.name for node in body.walk())
    if is_costly or state <= _LEAST_RATIO * traffic:
        return None
    step_bytes = guards.hint(total(x.type.size * x.dtype.itemsize for x in carries))
    fitting = (_GPU_INTERVAL_BYTES if for_gpu else _INTERVAL_BYTES) // step_bytes
    size, steps = power_of_two(max(_LEAST_STEPS, fitting)), op.longest if op.is_packed else op.steps
    return None if guards.at_least(max(_LEAST_INTERVALS * size, _MOST_BYTES // step_bytes), steps) else size


def in_intervals(
    node: Node, operands: Sequence[Tensor], active: Collection[int], size: int, inner: ScanRule
) -> tuple[list[Tensor], Pullback]:
    """Builds the scan in intervals of `size` steps, each of which `inner` differentiates."""
    op, builder = p.Scan(**node.attributes), Builder(operands[0].guards)
    inputs = [builder.input(x.type) for x in operands]
    if op.is_packed:
        graph, rule = builder.finish(as_padded(op, node.regions[0], inputs)), inner
    else:
        graph = builder.finish(_nested(op, node.regions[0], inputs, size))
        rule = partial(_run_twice, inner=inner)
    tape = Tape(operands[0].builder, graph, operands, active, rule)
    return tape.outputs, tape.back


def _elements(guards: Guards, values: Iterable[Value]) -> int:
    return sum(guards.hint(product(x.shape)) for x in values)


def _nested(op: p.Scan, body: IRGraph, operands: Sequence[Tensor], size: int) -> list[Tensor]:
    """The scan's results, from a scan over intervals. Lengths keep each interval out of the padding."""
    carries, sequences, invariants, lengths = op.split(operands)
    builder, count = carries[0].builder, ceil_divide(op.steps, size)
    #: Where an interval has its steps. Its directions come first.
    time = int(len(op.reverse) > 1)

    def cut(x: Tensor) -> Tensor:
        none = (0,) * x.rank
        padded = pad(x, none, (count * size - op.steps, *none[1:]))
        return move_axis(reshape(padded, (count, size, *x.shape[1:])), 1, 1 + time)

    def joined(y: Tensor) -> Tensor:
        y = move_axis(y, 1 + time, 1)
        return narrow(reshape(y, (count * size, *y.shape[2:])), 0, 0, op.steps)

    def step(state: list[Tensor], current: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = inline(builder, body, [*state, *current, *invariants])
        return results[: op.carries], results[op.carries :]

    def interval(state: list[Tensor], current: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        own = [move_axis(x, time, 0) for x in current[:-1]]
        last, stacks = control.scan(builder, step, state, own, size, reverse=op.reverse, lengths=current[-1])
        return last, [move_axis(y, 0, time) for y in stacks]

    ends = builder.constant(op.steps) if lengths is None else lengths
    ends = broadcast_to(ends, (len(op.reverse),)) if time > ends.rank else ends
    left = unsqueeze(ends, 0) - reshape(iota(builder, count) * size, (count, *(1,) * ends.rank))
    within = pointwise("min", pointwise("max", left, 0), size)
    last, stacks = control.scan(
        builder, interval, carries, [*map(cut, sequences), within], count, reverse=op.reverse
    )
    return [*last, *map(joined, stacks)]


def _run_twice(
    node: Node, operands: Sequence[Tensor], active: Collection[int], *, inner: ScanRule
) -> tuple[list[Tensor], Pullback]:
    """A `ScanRule` for a scan without lengths, whose backward pass takes each step whole from its states."""
    op, (body,), builder = p.Scan(**node.attributes), node.regions, operands[0].builder
    carries, sequences, invariants, _ = op.split(operands)
    moving = op.carries + op.sequences
    floats = [n for n, x in enumerate(carries) if x.dtype.is_float]
    stacked, summed = [n for n in active if op.carries <= n < moving], [n for n in active if n >= moving]

    def step(state: list[Tensor], current: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = inline(builder, body, [*state, *current, *invariants])
        return results[: op.carries], [*results[op.carries :], *state]

    finals, stacks = control.scan(builder, step, carries, sequences, op.steps, reverse=op.reverse)
    starts = stacks[len(op.yields) :]

    def pullback(seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        given = {n: g for n, g in enumerate(seeds) if g is not None}
        yielded = [n for n in given if n >= op.carries]

        def back(state: list[Tensor], current: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            inputs = [*current[:moving], *invariants]
            own = dict(zip([*floats, *yielded], [*state[: len(floats)], *current[moving:]], strict=True))
            tape = Tape(builder, body, inputs, {*floats, *active}, inner)
            found = tape.back([own.get(n) for n in range(len(seeds))])
            each = [zeros_for(x) if g is None else g for x, g in zip(inputs, found, strict=True)]
            sums = [before + each[n] for before, n in zip(state[len(floats) :], summed, strict=True)]
            return [*(each[n] for n in floats), *sums], [cast(each[n], inputs[n].dtype) for n in stacked]

        first = [given.get(n, zeros_for(carries[n])) for n in floats]
        last, yields = control.scan(
            builder,
            back,
            [*first, *(zeros_for(operands[n]) for n in summed)],
            [*starts, *sequences, *(given[n] for n in yielded)],
            op.steps,
            reverse=[not reverse for reverse in op.reverse],
        )
        gradients = dict(zip([*floats, *summed, *stacked], [*last, *map(wide, yields)], strict=True))
        return [gradients.get(n) for n in range(len(operands))]

    return [*finals, *stacks[: len(op.yields)]], pullback
