"""What all loops share: the translation of a body, and the states that pass from one trip to the next."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from recurro.ir.graph import IRGraph, Value
from recurro.lower.kernels import Step
from recurro.lower.rewrite.finish import finished
from recurro.lower.translate.block import Block
from recurro.lower.translate.loops.in_place import updated_in_place
from recurro.lower.translate.loops.step_form import State
from recurro.lower.views import Region, View


class BodyTranslator(Protocol):
    """A function that translates one region into a block, as `translate` does."""

    def __call__(
        self, block: Block, inputs: Sequence[View], homes: Mapping[Value, Region] = ..., /
    ) -> list[View]: ...


def states_of(initial: Sequence[View], homes: Mapping[int, Region]) -> list[State]:
    """The buffers for carries that start as `initial`. Those at `homes` already lie there."""
    states = []
    for n, x in enumerate(initial):
        current, following = (Region.scratch(x.dtype, x.shape) for _ in range(2))
        states.append(State(x, homes.get(n, current), following))
    return states


def start_states(block: Block, states: Sequence[State], homes: Mapping[int, Region]) -> None:
    for n, state in enumerate(states):
        if n not in homes:
            block.fill(state.current, state.initial)


def updated_states(body: IRGraph, states: Sequence[State]) -> dict[int, Region]:
    """The places of the states that the body updates where they lie."""
    return {n: states[n].current for n in updated_in_place(body, len(states))}


def one_pass(
    inner: Block, states: Sequence[State], updated: Mapping[int, Region], stacks: Sequence[Region] = ()
) -> tuple[Step, ...]:
    """Gives the steps of one pass of a loop: the body's, then those that make each following state the
    current one.
    """
    copies, copied = inner.inner(), [state for n, state in enumerate(states) if n not in updated]
    for state in copied:
        copies.fill(state.current, state.following.view)
    written = [*(state.following for state in copied), *(states[n].current for n in updated), *stacks]
    return (
        *finished(inner.steps, [region.buffer for region in written]),
        *finished(copies.steps, [state.current.buffer for state in copied]),
    )
