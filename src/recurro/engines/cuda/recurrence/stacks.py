"""Finds stacks: recurrences of which each needs, at every step, only that step of those before it."""

from collections.abc import Iterator, Sequence

from recurro.ir.dims import Dim, provably_nonnegative, stride_of, substitute, symbols_of
from recurro.lower.kernels import Recurrence, Step, loaded, stored
from recurro.lower.scalar import Load, extent, walk

#: How many other steps may lie between two layers.
_REACH = 8


def in_stacks(steps: Sequence[Step]) -> Iterator[Step | list[Recurrence]]:
    """Each recurrence is in a stack. The steps between its layers are moved before it or after it."""
    waiting = list(reversed(steps))
    while waiting:
        if not isinstance(step := waiting.pop(), Recurrence):
            yield step
            continue
        stack = [step]
        while found := _next_layer(stack, waiting[: -_REACH - 2 : -1]):
            before, layer, after = found
            del waiting[-len(before) - 1 - len(after) :]
            waiting += reversed(after)
            stack.append(layer)
            yield from before
        yield stack


def _next_layer(
    stack: list[Recurrence], steps: Sequence[Step]
) -> tuple[list[Step], Recurrence, list[Step]] | None:
    before: list[Step] = []
    after: list[Step] = []
    for step in steps:
        if isinstance(step, Recurrence):
            fits = all(_can_follow(step, layer) for layer in stack) and not _meets(step, after)
            return (before, step, after) if fits else None
        (after if _meets(step, [*stack, *after]) else before).append(step)
    return None


def _meets(step: Step, others: Sequence[Step]) -> bool:
    """Whether their order may matter."""
    loads, stores = set(loaded(step)), set(stored(step))
    return any(stores.intersection(loaded(x)) or (loads | stores).intersection(stored(x)) for x in others)


def _can_follow(later: Recurrence, earlier: Recurrence) -> bool:
    if extent(later.time) != extent(earlier.time) or set(stored(later)).intersection(loaded(earlier)):
        return False
    loads = [x for x in walk(later.scalars) if isinstance(x, Load)]
    for store in earlier.stores:
        for load in (load for load in loads if load.buffer is store.buffer):
            stride = _time_stride(earlier, store.offset)
            if len({*earlier.reverse, *later.reverse}) > 1 or stride is None:
                return False
            if stride != _time_stride(later, load.offset):
                return False
    return True


def _time_stride(kernel: Recurrence, offset: Dim) -> Dim | None:
    """The stride, if the time is a digit of the offset: a multiple of it tells the time of any element."""
    stride, row_stride = stride_of(offset, kernel.time), stride_of(offset, kernel.row)
    if stride is None or stride == 0 or row_stride is None or kernel.row in symbols_of(stride):
        return None
    rest = offset - stride * kernel.time.dim
    if row_stride == stride * extent(kernel.time):
        rest = substitute(rest, {kernel.row: 0})
    return stride if provably_nonnegative(rest) and provably_nonnegative(stride - 1 - rest) else None
