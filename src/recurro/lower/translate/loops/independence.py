"""Finds the independent axes of a scan's body, and takes them out of it.

An axis is independent if every kernel runs along it, and at each of its values touches only that value's
part of the state and of all that is computed from the state. It is followed through the kernels' offsets, so
it may stand anywhere in a buffer, or be a factor of a longer axis, as the heads of a flat state are.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from recurro.ir.dims import Dim, Symbol, provably_nonnegative, stride_of, substitute, symbols_of
from recurro.lower.kernels import Map, Store, relocated
from recurro.lower.offsets import flat
from recurro.lower.rewrite.axes import moved
from recurro.lower.scalar import Buffer, Choose, Dot, Fold, Load, extent, moving, new_axis, walk
from recurro.lower.translate.loops.misfit import PRODUCTS, Misfit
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

    def accesses(self, kernel: Map) -> list[Load | Store]:
        """The kernel's loads and stores of the buffers that depend on the state."""
        found: list[Load | Store] = [x for x in walk(kernel.scalars) if isinstance(x, Load)]
        found += kernel.stores
        return [x for x in found if x.buffer in self.widths]

    def digits(self) -> Iterator[Digit]:
        """The axes that may be independent: those of its kernels, in order."""
        for kernel in self.kernels:
            first = self.accesses(kernel)[-1]
            for axis in kernel.axes:
                if (stride := _rising(first.offset, axis)) is not None:
                    yield Digit(first.buffer, stride, extent(axis))


@dataclass
class Trace:
    """An axis, followed from one buffer through a body: its stride in each buffer, and the kernel axis that
    holds it in each kernel.

    If it is not independent, `misfit` says why. With `past_sums` it goes around the kernels that fold along
    it, and lists those in `summing`.
    """

    body: Body
    start: Digit
    past_sums: bool = False
    axis: Symbol = field(init=False)
    strides: dict[Buffer, Dim] = field(default_factory=dict)
    summing: list[Map] = field(default_factory=list)
    misfit: Misfit | None = None
    _holders: dict[Map, tuple[Symbol, Dim]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.axis = new_axis(f"line{len(self.body.axes)}", self.start.parts)
        self.strides[self.start.buffer] = self.start.stride
        try:
            self._follow()
        except Misfit as misfit:
            self.misfit = misfit.with_traceback(None)

    def taken_out(self) -> Body:
        """The body at one value of the axis, which must be independent."""
        body, count = self.body, self.start.parts

        def place(buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
            within = self._within(buffer, offset) if buffer in body.widths else offset
            return buffer, within

        kernels = (relocated(moved(x, *self._split(x)), place) for x in body.kernels)
        widths = {buffer: width // count for buffer, width in body.widths.items()}
        return Body(tuple(kernels), widths, (*body.axes, self.axis))

    def holder(self, accesses: Sequence[Load | Store], axes: tuple[Symbol, ...]) -> tuple[Symbol, Dim] | None:
        """The one of `axes` that holds the traced axis, and how many of its values make one of that."""
        for access in (x for x in accesses if x.buffer in self.strides):
            for axis in axes:
                if (own := _rising(access.offset, axis)) is not None:
                    run = self.strides[access.buffer] // own
                    if run * own == self.strides[access.buffer] and _divides(
                        run * self.start.parts, extent(axis)
                    ):
                        return axis, run
        return None

    def _follow(self) -> None:
        waiting = {kernel: self.body.accesses(kernel) for kernel in self.body.kernels}
        while waiting:
            reached = (k for k, found in waiting.items() if any(x.buffer in self.strides for x in found))
            if (kernel := next(reached, None)) is not None:
                self._enter(kernel, waiting.pop(kernel))
            elif self.past_sums:
                return
            else:  # A state that meets no other has the axis first.
                buffer = next(iter(waiting.values()))[-1].buffer
                if not _divides(self.start.parts, self.body.widths[buffer]):
                    raise _outside_rows(frozenset())
                self.strides[buffer] = self.body.widths[buffer] // self.start.parts

    def _enter(self, kernel: Map, accesses: list[Load | Store]) -> None:
        scalars = walk(kernel.scalars)
        bound = tuple(axis for x in scalars if isinstance(x, Fold | Dot) for axis in x.axes)
        sums = Misfit("it sums or reduces across rows", kernel.sources, p.Reduce, p.ArgReduce, *PRODUCTS)
        moves = Misfit("it moves values between rows", kernel.sources)
        if (part := self.holder(accesses, kernel.axes)) is None:
            if self.past_sums and self.holder(accesses, bound):
                self.summing.append(kernel)
                return
            raise sums if self.holder(accesses, bound) else moves
        self._holders[kernel] = part
        (whole, _), places = part, self._split(kernel)[1]
        conditions = (c for x in scalars if isinstance(x, Choose) for c in x.conditions)
        is_guarded = any(whole in symbols_of(condition) for condition in conditions)
        for access in accesses:
            buffer, offset = access.buffer, substitute(access.offset, places)
            stride, width = _rising(offset, self.axis), self.body.widths[buffer]
            if self.axis not in symbols_of(offset) and not self.holder([access], bound):
                raise moves if buffer in self.strides else _outside_rows(kernel.sources)
            if stride is None or self.strides.setdefault(buffer, stride) != stride:
                raise sums if self.holder([access], bound) else moves
            rest, span = offset - self.axis.dim * stride, stride * self.start.parts
            if span == width and not is_guarded:
                continue  # It lies within the buffer at both ends of the axis, and so within its own part.
            low = rest % span
            if not (_divides(span, width) and provably_nonnegative(stride - 1 - low)):
                raise moves

    def _split(self, kernel: Map) -> tuple[list[Symbol], dict[Symbol, Dim]]:
        """The kernel's other axes, and the axis that holds the traced one in terms of its parts."""
        whole, run = self._holders[kernel]
        coarse = new_axis(f"{whole.name}c", extent(whole) // (run * self.start.parts))
        fine = new_axis(f"{whole.name}f", run)
        axes = [x for axis in kernel.axes for x in (moving(coarse, fine) if axis == whole else [axis])]
        return axes, {whole: flat((coarse, self.axis, fine))}

    def _within(self, buffer: Buffer, offset: Dim) -> Dim:
        stride = self.strides[buffer]
        rest, span = offset - self.axis.dim * stride, stride * self.start.parts
        return rest if span == self.body.widths[buffer] else rest - rest // span * (span - stride)

    def in_tiles(self, size: int) -> "Trace":
        """The trace of the axis that numbers runs of `size` values of this one."""
        start = Digit(self.start.buffer, self.start.stride * size, self.start.parts // size)
        return replace(self, start=start, strides={}, summing=[], _holders={})


def traces(body: Body, *, past_sums: bool = False) -> Iterator[Trace]:
    """Follows each axis of the body once, and yields those that nothing stops."""
    seen: set[Digit] = set()
    for digit in body.digits():
        if digit not in seen and provably_nonnegative(digit.parts - 1):
            trace = Trace(body, digit, past_sums)
            seen.update(Digit(buffer, stride, digit.parts) for buffer, stride in trace.strides.items())
            if trace.misfit is None:
                yield trace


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
