"""Lets a product in a loop update a state where it lies, in place of a second buffer and a copy back."""

from collections.abc import Sequence
from dataclasses import replace

from recurro.engines.cpu.contraction.matrix.schedule import matrix_tiling
from recurro.engines.cpu.machine.target import Target
from recurro.lower.footprint import Footprint
from recurro.lower.kernels import Branch, Contraction, Loop, Map, Step, Store, loaded, relocated, stored
from recurro.lower.offsets import points
from recurro.lower.scalar import Buffer, Load, walk


def with_updates_in_place(steps: Sequence[Step], target: Target) -> list[Step]:
    result = []
    for step in steps:
        if isinstance(step, Loop):
            inner = with_updates_in_place(step.steps, target)
            for n in reversed(range(len(inner))):
                inner = _without_copy(inner, n, steps, target) or inner
            step = replace(step, steps=tuple(inner))
        result.append(step)
    return result


def _without_copy(steps: Sequence[Step], n: int, outer: Sequence[Step], target: Target) -> list[Step]:
    """The steps of a pass without number `n`. None are given unless that is a copy which can go."""
    match steps[n]:
        case Map(axes, (Store(state, at, Load(following, source), ()),), ordered=False) if (
            at == source
            and state.dtype is following.dtype
            and following.role == "scratch"
            and points(axes) == state.size == following.size
        ):
            writers = [step for step in steps if not {state, following}.isdisjoint(stored(step))]
        case _:
            return []
    update = writers[0]
    if type(update) is not Contraction or writers[1:] != [steps[n]]:
        return []
    if sum(following in loaded(step) for step in outer) > 1 or not _can_update(
        update, state, following, target
    ):
        return []
    first = steps.index(update)
    before, after, waiting = list(steps[:first]), list[Step]([update]), Footprint.of(update)
    for step in steps[first + 1 : n]:
        if not waiting.conflicts(Footprint.of(step)):
            before.append(step)
        elif state in loaded(step) or isinstance(step, Loop | Branch):
            return []
        else:
            after.append(step)
            waiting.add(Footprint.of(step))
    if any(following in loaded(step) for step in (*before, *steps[n + 1 :])):
        return []
    moved = (relocated(step, lambda x, at: (state if x is following else x, at)) for step in after)
    return [*before, *moved, *steps[n + 1 :]]


def _can_update(kernel: Contraction, state: Buffer, following: Buffer, target: Target) -> bool:
    """Whether each element of the state serves only the one that replaces it, and the sizes are fixed."""
    store, *others = (store for store in kernel.stores if store.buffer is following)
    factors = walk(x for term in kernel.products for x in term.scalars)
    loads = (x for x in walk(kernel.scalars) if isinstance(x, Load) and x.buffer is state)
    return (
        not others
        and all(x.offset == store.offset and x not in factors for x in loads)
        and isinstance(points((*kernel.rows, kernel.unit)), int)
        and matrix_tiling(kernel, target) is None
    )
