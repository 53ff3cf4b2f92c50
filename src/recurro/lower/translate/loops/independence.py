"""Finds the independent axes of a scan's body, and takes them out of it.

An axis is independent if every kernel runs along it, and at each of its values touches only that value's
part of the state and of all that is computed from the state. It is followed through the kernels' offsets, so
it may stand anywhere in a buffer, or be a factor of a longer axis, as the heads of a flat state are.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from recurro.ir.dims import Dim, Symbol, product, provably_nonnegative, stride_of, substitute, symbols_of
from recurro.lower.kernels import Map, Store, accesses_of
from recurro.lower.offsets import flat
from recurro.lower.scalar import (
    Buffer,
    Choose,
    Dot,
    Fold,
    Load,
    Rewriter,
    Scalar,
    extent,
    moving,
    new_axis,
    walk,
)
from recurro.lower.translate.loops.misfit import MOVES, PRODUCTS, Misfit
from recurro.lower.views import Region
from recurro.ops import primitives as p


class Digit(NamedTuple):
    """An axis as one buffer has it: so many `parts`, which lie `stride` elements apart."""

    buffer: Buffer
    stride: Dim
    parts: Dim


@dataclass(frozen=True)
class Body:
    """The kernels of one step, at one point of the independent `axes` that have been taken out so far.

    `widths` has the buffers that depend on the state, each with its size at that point. Their offsets count
    within that part.
    """

    kernels: tuple[Map, ...]
    widths: Mapping[Buffer, Dim]
    axes: tuple[Symbol, ...] = ()

    @cached_property
    def accesses(self) -> dict[Map, list[Load | Store]]:
        """Each kernel's loads and stores of the buffers that depend on the state."""
        return {k: [x for x in accesses_of(k) if x.buffer in self.widths] for k in self.kernels}

    def digits(self) -> Iterator[Digit]:
        """The axes that may be independent: those of its kernels, in order."""
        for kernel, (*_, last) in self.accesses.items():
            for axis in kernel.axes:
                if (stride := _rising(last.offset, axis)) is not None:
                    yield Digit(last.buffer, stride, extent(axis))


class Holder(NamedTuple):
    """The axis of a kernel or a fold that holds a traced axis. A `run` of its values makes one of that."""

    axis: Symbol
    run: Dim


class AxisTrace:
    """An axis, followed from one buffer through a body: its stride in each buffer, and each kernel's holder.

    If it is not independent, `misfit` says why. With `past_sums` it goes around the kernels that fold along
    it, and lists those in `summing`.
    """

    def __init__(self, body: Body, start: Digit, *, past_sums: bool = False) -> None:
        self.body, self.start, self._past_sums = body, start, past_sums
        self._axis = new_axis(f"line{len(body.axes)}", start.parts)
        self.strides = {start.buffer: start.stride}
        self.holders: dict[Map, Holder] = {}
        self.summing: list[Map] = []
        self.misfit = self._follow()

    def taken_out(self) -> Body:
        """The body at one value of the axis, which must be independent."""
        widths = {buffer: width // self.start.parts for buffer, width in self.body.widths.items()}
        return Body(tuple(map(self._without, self.body.kernels)), widths, (*self.body.axes, self._axis))

    def in_tiles(self, size: int) -> "AxisTrace":
        """The trace of the axis that numbers runs of `size` values of this one."""
        start = Digit(self.start.buffer, self.start.stride * size, self.start.parts // size)
        return AxisTrace(self.body, start, past_sums=self._past_sums)

    def holder(self, accesses: Sequence[Load | Store], axes: Sequence[Symbol]) -> Holder | None:
        """The holder among `axes`, by those of the `accesses` whose buffers it has reached."""
        for access in (x for x in accesses if x.buffer in self.strides):
            stride = self.strides[access.buffer]
            for axis in axes:
                own = _rising(access.offset, axis)
                if (
                    own is not None
                    and _divides(own, stride)
                    and _divides(stride // own * self.start.parts, extent(axis))
                ):
                    return Holder(axis, stride // own)
        return None

    def _follow(self) -> Misfit | None:
        waiting = dict(self.body.accesses)
        while waiting:
            reached = (k for k, found in waiting.items() if any(x.buffer in self.strides for x in found))
            if (kernel := next(reached, None)) is not None:
                if misfit := self._enter(kernel, waiting.pop(kernel)):
                    return misfit
            elif self._past_sums:
                break
            else:  # A state that meets no other has the axis first.
                buffer = next(iter(waiting.values()))[-1].buffer
                if not _divides(self.start.parts, self.body.widths[buffer]):
                    return _outside_rows(frozenset())
                self.strides[buffer] = self.body.widths[buffer] // self.start.parts
        return None

    def _enter(self, kernel: Map, accesses: Sequence[Load | Store]) -> Misfit | None:
        if (holder := self.holder(accesses, kernel.axes)) is None:
            if not (self._past_sums and self._is_summed(kernel, accesses)):
                return self._crossing(kernel, accesses)
            self._go_around(kernel)
            return None
        self.holders[kernel] = holder
        places = self._split(kernel)[1]
        conditions = (c for x in walk(kernel.scalars) if isinstance(x, Choose) for c in x.conditions)
        is_guarded = any(holder.axis in symbols_of(condition) for condition in conditions)
        for access in accesses:
            buffer, offset = access.buffer, substitute(access.offset, places)
            stride, width = _rising(offset, self._axis), self.body.widths[buffer]
            if buffer not in self.strides and self._axis not in symbols_of(offset):
                return _outside_rows(kernel.sources)
            if stride is None or self.strides.setdefault(buffer, stride) != stride:
                return self._crossing(kernel, [access])
            rest, span = offset - self._axis.dim * stride, stride * self.start.parts
            if span == width and not is_guarded:
                continue  # It lies within the buffer at both ends of the axis, and so within its own part.
            if not (_divides(span, width) and provably_nonnegative(stride - 1 - rest % span)):
                return Misfit(MOVES, kernel.sources)
        return None

    def _go_around(self, kernel: Map) -> None:
        """Follows the axis from one factor of a sum along it to the others, but not to the result."""
        self.summing.append(kernel)
        for fold in (x for x in walk(kernel.scalars) if isinstance(x, Fold)):
            loads = [x for x in walk([fold]) if isinstance(x, Load) and x.buffer in self.body.widths]
            if holder := self.holder(loads, fold.axes):
                for load in loads:
                    if (stride := _rising(load.offset, holder.axis)) is not None:
                        self.strides.setdefault(load.buffer, stride * holder.run)

    def _is_summed(self, kernel: Map, accesses: Sequence[Load | Store]) -> bool:
        bound = [axis for x in walk(kernel.scalars) if isinstance(x, Fold | Dot) for axis in x.axes]
        return self.holder(accesses, bound) is not None

    def _crossing(self, kernel: Map, accesses: Sequence[Load | Store]) -> Misfit:
        if self._is_summed(kernel, accesses):
            return Misfit("it sums or reduces across rows", kernel.sources, p.Reduce, p.ArgReduce, *PRODUCTS)
        return Misfit(MOVES, kernel.sources)

    def _split(self, kernel: Map) -> tuple[tuple[Symbol, ...], dict[Symbol, Dim]]:
        """The kernel's other axes, and its holder in terms of its parts."""
        whole, run = self.holders[kernel]
        coarse = new_axis(f"{whole.name}c", extent(whole) // (run * self.start.parts))
        fine = new_axis(f"{whole.name}f", run)
        axes = tuple(x for axis in kernel.axes for x in (moving(coarse, fine) if axis == whole else [axis]))
        return axes, {whole: flat((coarse, self._axis, fine))}

    def _without(self, kernel: Map) -> Map:
        axes, places = self._split(kernel)

        def placed(x: Scalar) -> Scalar:
            return Load(x.buffer, self._within(x)) if isinstance(x, Load) else x

        rewrite = Rewriter(places, placed)
        stores = (store.rewritten(rewrite) for store in kernel.stores)
        return Map(axes, tuple(replace(x, offset=self._within(x)) for x in stores), kernel.sources)

    def _within(self, access: Load | Store) -> Dim:
        """The offset of an access within one value's part, if its buffer is one of the body's own."""
        if (stride := self.strides.get(access.buffer)) is None:
            return access.offset
        rest, span = access.offset - self._axis.dim * stride, stride * self.start.parts
        return rest if span == self.body.widths[access.buffer] else rest - rest // span * (span - stride)


def traces(body: Body, *, past_sums: bool = False) -> Iterator[AxisTrace]:
    """Follows each axis of the body once, and yields those that nothing stops."""
    seen: set[Digit] = set()
    for digit in body.digits():
        if digit not in seen and provably_nonnegative(digit.parts - 1):
            trace = AxisTrace(body, digit, past_sums=past_sums)
            seen.update(Digit(buffer, stride, digit.parts) for buffer, stride in trace.strides.items())
            if trace.misfit is None:
                yield trace


def crossing(body: Body, state: Region, rank: int) -> Misfit | None:
    """Why one of the first `rank` axes of a state is not independent, if so."""
    sizes = ((n, size) for n, size in enumerate(state.shape[:rank]) if size != 1)
    digits = (Digit(state.buffer, product(state.shape[n + 1 :]), size) for n, size in sizes)
    return next(filter(None, (AxisTrace(body, digit).misfit for digit in digits)), None)


def _rising(offset: Dim, axis: Symbol) -> Dim | None:
    """The stride of `offset` along `axis`, if it has a positive one."""
    stride = stride_of(offset, axis)
    return stride if stride is not None and provably_nonnegative(stride - 1) else None


def _divides(part: Dim, whole: Dim) -> bool:
    return provably_nonnegative(part - 1) and whole % part == 0


def _outside_rows(sources: frozenset[int]) -> Misfit:
    if sources:
        return Misfit("it has a value that does not belong to one row, such as a sum across rows", sources)
    return Misfit("it has a state that does not belong to one row, such as a counter")
