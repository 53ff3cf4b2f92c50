"""Translates scans, loops and branches."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from recurro.ir.dims import MAX_SIZE, Dim, Symbol, provably_nonnegative
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.lower.block import Block, Habits
from recurro.lower.finish import finished
from recurro.lower.fuse import fused
from recurro.lower.kernels import Branch, Loop, Step, is_reversed
from recurro.lower.offsets import Index
from recurro.lower.scalar import Apply, Position, Scalar
from recurro.lower.step_form import Misfit, State, step_form
from recurro.lower.views import Region, View, derived, filled
from recurro.ops import primitives as p

Body: TypeAlias = Callable[[Block, Sequence[View]], list[View]]


def scan(block: Block, op: p.Scan, body: Body, operands: Sequence[View], *, nested: bool) -> list[View]:
    """One recurrence if the body fits the step form, and else a loop around its kernels."""
    initial, sequences, invariants, lengths = op.split(operands)
    stacks = [Region.scratch(d, (op.steps, *s)) for d, s in zip(op.yield_dtypes, op.yields, strict=True)]
    if op.steps == 0:
        return [*initial, *(stack.view for stack in stacks)]
    sequences = [block.strided(x) for x in sequences]
    invariants = [block.settled(x) for x in invariants]
    lengths = lengths and block.settled(lengths)
    counter = block.axis(op.steps, "t")

    def step(inner: Block, states: Sequence[State], time: Callable[[Index], Dim]) -> None:
        now = [x.moved(x.shape[1:], lambda i: (time(i), *i)) for x in sequences]
        results = body(inner, [*(state.current.view for state in states), *now, *invariants])
        past_end = [
            *(state.current.view for state in states),
            *(filled(s.shape[1:], 0, s.buffer.dtype) for s in stacks),
        ]
        places = [*(state.following for state in states), *(_at_time(stack, time) for stack in stacks)]
        for place, result, other in zip(places, results, past_end, strict=True):
            inner.fill(place, result if lengths is None else _masked(result, other, lengths, time))

    states = [_state(x) for x in initial]
    kept = [*(state.following.buffer for state in states), *(stack.buffer for stack in stacks)]
    try:
        if nested:
            raise Misfit("its body has a loop or a branch of its own")
        if not provably_nonnegative(op.steps - 1):
            raise Misfit("it may have no steps")
        # Over many steps, packing pays. The other habits would add stages.
        habits = Habits(weights_in_place=block.habits.weights_in_place and op.steps == 1)
        inner = block.inner(row_major=True, habits=habits)
        step(inner, states, lambda _: 0 if op.steps == 1 else counter.dim)
        kernels = fused(inner.steps, kept, eagerly=True)
        block.steps += step_form(block, kernels, states, stacks, counter, op.reverse, lengths)
    except Misfit as misfit:
        inner = block.inner()
        step(inner, states, lambda i: _time(counter, op.reverse, i))
        steps = [*finished(inner.steps, kept), *_advance(block, states)]
        _start(block, states)
        block.steps.append(Loop(counter, None, tuple(steps), str(misfit), block.sources))
    return [*(state.current.view for state in states), *(stack.view for stack in stacks)]


def while_loop(block: Block, op: p.While, body: Body, operands: Sequence[View]) -> list[View]:
    states = [_state(x) for x in operands[: op.carries]]
    invariants = [block.settled(x) for x in operands[op.carries :]]
    inner = block.inner()
    for state, result in zip(
        states, body(inner, [*(s.current.view for s in states), *invariants]), strict=True
    ):
        inner.fill(state.following, result)
    steps = [*finished(inner.steps, [state.following.buffer for state in states]), *_advance(block, states)]
    _start(block, states)
    reason = "the data decides when it ends"
    condition = states[0].current.buffer
    block.steps.append(Loop(block.axis(MAX_SIZE, "t"), condition, tuple(steps), reason, block.sources))
    return [state.current.view for state in states]


def branch(
    block: Block, arms: Sequence[Body], operands: Sequence[View], types: Sequence[TensorType]
) -> list[View]:
    condition = Region.scratch(DType.BOOL, ())
    block.fill(condition, operands[0])
    places = [Region.scratch(result.dtype, result.shape) for result in types]
    steps = []
    for arm in arms:
        inner = block.inner()
        for place, result in zip(places, arm(inner, operands[1:]), strict=True):
            inner.fill(place, result)
        steps.append(tuple(finished(inner.steps, [place.buffer for place in places])))
    block.steps.append(Branch(condition.buffer, steps[0], steps[1], block.sources))
    return [place.view for place in places]


def _state(initial: View) -> State:
    return State(
        initial, Region.scratch(initial.dtype, initial.shape), Region.scratch(initial.dtype, initial.shape)
    )


def _start(block: Block, states: Sequence[State]) -> None:
    for state in states:
        block.fill(state.current, state.initial)


def _advance(block: Block, states: Sequence[State]) -> list[Step]:
    copies = block.inner()
    for state in states:
        copies.fill(state.current, state.following.view)
    return finished(copies.steps, [state.current.buffer for state in states])


def _time(counter: Symbol, reverse: Sequence[bool], index: Index) -> Dim:
    """The step that the group of `index` is at, in pass `counter`."""
    group = index[0] if len(reverse) > 1 else 0
    return counter.dim + is_reversed(reverse, group) * (counter.high - 2 * counter.dim)


def _at_time(stack: Region, time: Callable[[Index], Dim]) -> Region:
    return Region(stack.buffer, stack.shape[1:], lambda i: stack.offset((time(i), *i)))


def _masked(live: View, other: View, lengths: View, time: Callable[[Index], Dim]) -> View:
    def at(i: Index) -> Scalar:
        running = Apply("lt", (Position(time(i)), lengths.at(i[: len(lengths.shape)])))
        return Apply("select", (running, live.at(i), other.at(i)))

    return derived(live.dtype, live.shape, at, [live, lengths])
