"""Runs the kernels that read and update a large state block by block, such as head by head.

The state then comes from memory once, and the later kernels find their block in the nearest caches.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

from recurro.ir.dims import Dim, Symbol, provably_nonnegative, stride_of, substitute, symbols_of
from recurro.ir.signature import LARGE_STATE_BYTES
from recurro.lower.arena import measured_in
from recurro.lower.footprint import Footprint
from recurro.lower.kernels import (
    Branch,
    Chunk,
    Contraction,
    Kernel,
    Loop,
    Map,
    Step,
    Store,
    all_kernels,
    loaded,
    rebuilt,
    relocated,
    stored,
    with_stores,
)
from recurro.lower.offsets import calls_on, dense_order, locate, nominal, points, step_along
from recurro.lower.rewrite.axes import indices_in, without_divisions
from recurro.lower.scalar import Apply, Buffer, Fold, Load, Rewriter, Scalar, extent, new_axis, walk

_Kernel: TypeAlias = Map | Contraction
_K = TypeVar("_K", bound=_Kernel)

#: A block has at least this many bytes, which pay for the calls of its kernels.
_BLOCK_BYTES = 1 << 14
#: A value of a state's size that takes no more than these is computed again, and not stored.
_FEW_OPERATIONS = 4
#: A block may be this many times as large as it has to be, so as to divide its axis.
_MOST_GROWTH = 8


def in_blocks_of_states(steps: Sequence[Step]) -> list[Step]:
    return _Blocking(steps).of(steps)


def is_large_state(buffer: Buffer) -> bool:
    """Whether it is an input or an output that is worth updating in place."""
    return buffer.role in ("input", "output") and _bytes(buffer, buffer.size) >= LARGE_STATE_BYTES


class _Blocking:
    """Rewrites the lists of steps of one program."""

    def __init__(self, program: Sequence[Step]) -> None:
        self._kernels = list(all_kernels(program))
        self._measured, self._numbers = measured_in(program), itertools.count()

    def of(self, steps: Sequence[Step]) -> list[Step]:
        result = [self._inside(step) for step in steps]
        for step in steps:
            if type(step) is Map and not step.ordered:
                for state in filter(is_large_state, stored(step)):
                    if step in result and _bytes(state, points(step.axes)) >= LARGE_STATE_BYTES:
                        result = self._around(step, state, result)
        return result

    def _inside(self, step: Step) -> Step:
        if isinstance(step, Branch):
            return replace(step, then=tuple(self.of(step.then)), otherwise=tuple(self.of(step.otherwise)))
        if isinstance(step, Loop) and (step.kind == "sized" or (step.kind == "chunks" and step.chunk)):
            return replace(step, steps=tuple(self.of(step.steps)))
        return step

    def _around(self, update: Map, state: Buffer, steps: list[Step]) -> list[Step]:
        large = _large_values(update, state, steps)
        if not any(x.role == "input" for x in large):
            return steps
        before, group, after = _grouped(steps, large)
        kernels = [x for x in group if type(x) is Contraction or (type(x) is Map and not x.ordered)]
        if not 1 < len(kernels) == len(group):
            return steps
        others = {x for kernel in self._kernels if kernel not in group for x in _touched(kernel)}
        own = {x for kernel in kernels for x in stored(kernel) if x.role == "scratch"} - others
        for buffer in (x for kernel in group for x in stored(kernel) if x in own and x in large):
            kernels = _without_twin(kernels, buffer, state) or _computing_again(kernels, buffer) or kernels
        kernels = _with_update_after_reads(kernels, state)
        update = next(x for x in kernels if isinstance(x, Map) and state in stored(x))
        for count in _block_counts(update, state, _summed_span(kernels, large)):
            if loop := _in_blocks(kernels, count, own, self._measured, f"block{next(self._numbers)}"):
                return [*before, loop, *after]
        return [*before, *kernels, *after]


def _bytes(buffer: Buffer, count: Dim) -> int:
    return nominal(count) * buffer.dtype.itemsize


def _touched(step: Step) -> list[Buffer]:
    return [*loaded(step), *stored(step)]


def _large_values(update: Map, state: Buffer, steps: Sequence[Step]) -> list[Buffer]:
    """The new state, and the values of its size from which it is made, of which the old state is one."""
    found, size = [state], points(update.axes)
    for step in reversed(steps):
        if type(step) is Map and points(step.axes) == size and any(x in found for x in stored(step)):
            sizes = {"input": state.size, "scratch": size}
            found += (x for x in _touched(step) if x.size == sizes.get(x.role) and x not in found)
    return found


def _grouped(steps: Sequence[Step], large: Collection[Buffer]) -> tuple[list[Step], list[Step], list[Step]]:
    """Puts the steps that touch the `large` buffers together, with only those between them that must be."""

    def reached(order: Sequence[Step]) -> set[Step]:
        found, footprint = set[Step](), Footprint()
        for step in order:
            own = Footprint.of(step)
            if any(x in large for x in _touched(step)) or footprint.conflicts(own):
                found.add(step)
                footprint.add(own)
        return found

    later, earlier = reached(steps), reached(steps[::-1])
    last = max(n for n, step in enumerate(steps) if step in earlier)
    before = [step for step in steps[:last] if step not in later]
    group = [step for step in steps if step in later and step in earlier]
    return before, group, [step for step in steps if step not in before and step not in group]


def _without_twin(kernels: Sequence[_Kernel], twin: Buffer, state: Buffer) -> list[_Kernel]:
    """Lets the kernels read the new state itself, if `twin` is a copy of it. Otherwise it gives none."""
    producer, *more = (x for x in kernels if twin in stored(x))
    copy, *others = (x for x in producer.stores if x.buffer is twin)
    real = next((x for x in producer.stores if x.buffer is state and x.value is copy.value), None)
    if more or others or real is None or real.indices or twin.dtype is not state.dtype:
        return []
    shift = real.offset - copy.offset
    if not isinstance(producer, Map) or not symbols_of(shift).isdisjoint(producer.axes):
        return []
    return [
        with_stores(x, lambda store: store is not copy)
        if x is producer
        else relocated(x, lambda buffer, at: (state, at + shift) if buffer is twin else (buffer, at))
        for x in kernels
    ]


def _computing_again(kernels: Sequence[_Kernel], buffer: Buffer) -> list[_Kernel]:
    """Lets each map compute a value for itself, if that is cheaper than a store. Otherwise it gives none."""
    producer, *more = (x for x in kernels if buffer in stored(x))
    store, *twins = (x for x in producer.stores if x.buffer is buffer)
    users, scalars = [x for x in kernels if isinstance(x, Map) and buffer in loaded(x)], walk([store.value])
    functions = [x.function for x in scalars if isinstance(x, Apply)]
    if (
        more
        or twins
        or not isinstance(producer, Map)
        or any(buffer in loaded(x) for x in kernels if x not in users)
        or len(functions) > _FEW_OPERATIONS
        or not {"add", "sub", "mul", "select"}.issuperset(functions)
        or any(isinstance(x, Fold) for x in scalars)
        or store.value.dtype is not buffer.dtype
        or (order := dense_order(store.offset, producer.axes)) is None
    ):
        return []

    def computed(x: Scalar) -> Scalar:
        if isinstance(x, Load) and x.buffer is buffer:
            return Rewriter(locate(x.offset, order))(store.value)
        return x

    changed = {x: without_divisions(_rewritten(x, Rewriter(replace=computed))) for x in users}
    if any(_divisions(new) > _divisions(old) + _divisions(producer) for old, new in changed.items()):
        return []
    kept: dict[_Kernel, _Kernel] = {
        old: replace(new, sources=new.sources | producer.sources) for old, new in changed.items()
    }
    kept[producer] = with_stores(producer, lambda x: x is not store)
    return [kernel for x in kernels if (kernel := kept.get(x, x)).stores]


def _divisions(kernel: _Kernel) -> int:
    indices = indices_in(kernel.scalars)
    return len(calls_on(indices, (symbol for index in indices for symbol in index.symbols)))


def _rewritten(kernel: _K, rewrite: Rewriter) -> _K:
    def stores(own: tuple[Store, ...]) -> tuple[Store, ...]:
        return tuple(store.rewritten(rewrite) for store in own)

    return rebuilt(kernel, stores, rewrite)


def _with_update_after_reads(kernels: list[_Kernel], state: Buffer) -> list[_Kernel]:
    """Puts the kernels that do not need the new state first, so that it may take the old one's place."""
    first = next(n for n, x in enumerate(kernels) if state in stored(x))
    early, late = kernels[:first], [kernels[first]]
    for kernel in kernels[first + 1 :]:
        (late if Footprint.of(*late).conflicts(Footprint.of(kernel)) else early).append(kernel)
    return [*early, *late]


def _summed_span(kernels: Sequence[_Kernel], large: Collection[Buffer]) -> int:
    """How far apart the elements of the `large` buffers lie that one sum takes."""
    folds = (x for kernel in kernels for x in walk(kernel.scalars) if isinstance(x, Fold))
    return max(
        (
            nominal(extent(axis)) * step_along(x.offset, axis)
            for fold in folds
            for x in walk([fold.body])
            if isinstance(x, Load) and x.buffer in large
            for axis in fold.axes
        ),
        default=0,
    )


def _block_counts(update: Map, state: Buffer, least: int) -> Iterator[Dim]:
    """The numbers of equal blocks of at `least` so many points into which its leading axes cut a map, from
    the smallest blocks on."""
    for n in reversed(range(len(update.axes))):
        size, inner = extent(update.axes[n]), points(update.axes[n + 1 :])
        if not isinstance(inner, int):
            return
        fewest = -(-max(least, _BLOCK_BYTES // state.dtype.itemsize) // inner)
        for rows in range(fewest, min(_MOST_GROWTH * fewest, size if isinstance(size, int) else 2)):
            if size % rows == 0:
                yield points(update.axes[:n]) * (size // rows)


def _in_blocks(
    kernels: Sequence[_Kernel], count: Dim, own: Collection[Buffer], fixed: Collection[Symbol], name: str
) -> Loop | None:
    """A loop over `count` blocks of the kernels, if no block needs what another one stores."""
    counter = new_axis(name, count)
    block = Symbol(f"first_{name}", 0, counter.high)
    parts = [part for kernel in kernels if (part := _one_block(kernel, block, count))]
    if len(parts) < len(kernels):
        return None
    smaller: dict[Buffer, tuple[Buffer, Dim]] = {}
    for buffer in dict.fromkeys(x for part in parts for x in stored(part)):
        if any(buffer in loaded(part) for part in parts):
            offsets = [x for part in parts for x in offsets_in(part, buffer)]
            if (found := block_of(offsets, block, fixed)) is None:
                return None
            if buffer in own:
                smaller[buffer] = Buffer(buffer.dtype, found[1]), found[0]

    def place(buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
        new, start = smaller.get(buffer, (buffer, 0))
        return new, offset - start

    steps = tuple(relocated(part, place) for part in parts)
    passes = Chunk(count, 1, block, Symbol(f"one_{name}", 1, 1), independent=True)
    sources = frozenset[int]().union(*(x.sources for x in kernels))
    return Loop(counter, None, steps, "items", "it updates a state a block at a time", sources, passes)


def _one_block(kernel: _Kernel, block: Symbol, count: Dim) -> _Kernel | None:
    """The part of a kernel that is one of `count` along its leading axes."""
    axes = kernel.axes if isinstance(kernel, Map) else kernel.batch
    summed = (axis for x in walk(kernel.scalars) if isinstance(x, Fold) for axis in x.axes)
    if not symbols_of(points((*axes, *summed))).isdisjoint(axes):
        return None
    for n, axis in enumerate(axes):
        rows = points(axes[: n + 1]) // count
        if isinstance(rows, int) and rows * count == points(axes[: n + 1]) and extent(axis) % rows == 0:
            outer, inner = new_axis(axis.name, extent(axis) // rows), new_axis(f"{axis.name}r", rows)
            places = locate(block.dim, [*axes[:n], outer])
            places[axis] = places.pop(outer) * rows + (inner.dim if rows > 1 else 0)
            part, left = _rewritten(kernel, Rewriter(places)), (*[inner] * (rows > 1), *axes[n + 1 :])
            return replace(part, axes=left) if isinstance(part, Map) else replace(part, batch=left)
    return None


def offsets_in(kernel: Kernel, buffer: Buffer) -> list[Dim]:
    """The offsets at which a kernel stores to `buffer`, and then those from which it loads."""
    loads = (x.offset for x in walk(kernel.scalars) if isinstance(x, Load) and x.buffer is buffer)
    return [*(store.offset for store in kernel.stores if store.buffer is buffer), *loads]


def block_of(offsets: Sequence[Dim], block: Symbol, fixed: Collection[Symbol]) -> tuple[Dim, int] | None:
    """The start and the size of a run that holds all the `offsets`, if each `block` has a run of its own.

    The start may also depend on the `fixed` symbols, such as the number of a pool's row.
    """
    size = stride_of(offsets[0], block)
    if not isinstance(size, int) or size < 1:
        return None
    start = block.dim * size + offsets[0] - substitute(offsets[0], dict.fromkeys(fixed, 0))
    gaps = (gap for x in offsets for gap in (x - start, start + size - 1 - x))
    return (start, size) if all(map(provably_nonnegative, gaps)) else None
