"""Lets a product in a loop update a state where it lies, in place of a second buffer and a copy back."""

import functools
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace

from recurro.engines.cpu.contraction.matrix.schedule import matrix_tiling
from recurro.engines.cpu.machine.target import Target
from recurro.lower.footprint import Footprint
from recurro.lower.kernels import (
    Branch,
    Contraction,
    Loop,
    Map,
    Step,
    Store,
    all_kernels,
    loaded,
    relocated,
    stored,
    with_loops,
)
from recurro.lower.offsets import points
from recurro.lower.scalar import Buffer, Load, walk


def with_updates_in_place(steps: Sequence[Step], target: Target) -> Sequence[Step]:
    def readers(within: Sequence[Step]) -> Counter[Buffer]:
        return Counter(x for kernel in all_kernels(within) for x in loaded(kernel))

    everywhere = functools.cache(lambda: readers(steps))

    def changed(loop: Loop) -> Loop:
        inner, outside = list(loop.steps), everywhere() - readers(loop.steps)
        for n in reversed(range(len(inner))):
            inner = _without_copy(inner, n, outside, target) or inner
        return replace(loop, steps=tuple(inner))

    return with_loops(steps, changed)


def _without_copy(steps: Sequence[Step], n: int, outside: Container[Buffer], target: Target) -> list[Step]:
    """The steps of a pass without number `n`. None are given unless that is a copy which can go.

    Steps `outside` the loop load these buffers.
    """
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
    if following in outside or not _can_update(update, state, following, target):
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
