"""Builds a scan whose body knows the number of its step as a symbol.

Arithmetic on the counter then folds like arithmetic on any dim, and a slice of an outer tensor at the counter
becomes one of the scan's sequences.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import TypeAlias

import numpy as np

from recurro.errors import NeedsDataError
from recurro.ir.dims import MAX_SIZE, Dim, Symbol, provably_nonnegative, stride_of, substitute, symbols_of
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ir.guards import Guards, UndecidedError
from recurro.ops import primitives as p
from recurro.ops.array import cast, iota, is_view_of_slices, stacked_slices, unsqueeze
from recurro.ops.builder import Builder, Scope, Tensor, reshape
from recurro.ops.loops.scatters import close_scan_with_stores

Body: TypeAlias = Callable[[Dim, list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


def counted_scan(
    builder: Builder, body: Body, carries: Sequence[Tensor], steps: Dim
) -> tuple[list[Tensor], list[Tensor]]:
    """The last carries and stacked yields of body(the step's number, carries) -> (carries, yields)."""
    with _counting(builder, steps, _EveryStep) as counter:
        state = [builder.input(x.type) for x in carries]
        following, yields = body(counter.symbol.dim, state)
        graph = builder.finish([*following, *yields])
    return close_scan_with_stores(
        builder, graph, carries, counter.sequences, [*counter.scope.captures], steps
    )


def first_false(builder: Builder, condition: Callable[[Dim], Tensor], limit: Dim) -> Dim | None:
    """The first step at which a condition on the step's number fails, or `limit` if none before it does.

    None if that is not known at compile time.
    """
    try:
        with _counting(builder, limit, _FirstSteps) as counter:
            early = condition(counter.symbol.dim).known
            assert isinstance(builder.guards, _FirstSteps)
            change = builder.guards.steps
    except (UndecidedError, NeedsDataError):
        return None
    if early is None:
        return None
    if not early:
        change = 0
    elif change == limit:
        return limit
    late = condition(change).known
    return None if late is None or late else change


class _EveryStep(Guards):
    """Answers a question about the step only if the answer is the same for all of `steps` steps."""

    def __init__(self, outer: Guards, step: Symbol, steps: Dim) -> None:
        super().__init__(outer.hints)
        self.outer, self.step, self.steps = outer, step, steps
        self.is_idle = outer.is_idle or steps == 0

    def equal(self, a: Dim, b: Dim) -> bool:
        if self.step not in symbols_of(a - b):
            return self.outer.equal(a, b)
        return self.at_least(a, b) and self.at_least(b, a) and self.steps != 0

    def at_least(self, a: Dim, b: Dim) -> bool:
        if self.step not in symbols_of(a - b):
            return self.outer.at_least(a, b)
        stride = stride_of(a - b, self.step)
        if stride is None:
            raise UndecidedError("a size is not linear in the loop's counter")
        return self._stays_nonnegative(substitute(a - b, {self.step: 0}), stride)

    def _stays_nonnegative(self, first: Dim, stride: Dim) -> bool:
        if self.steps == 0:
            return True
        last = first + stride * (self.steps - 1)
        # What turns at the last step is alike for all only if there is one, and that is not worth a guard.
        turns = isinstance(last, int) and isinstance(stride, int) and (last >= 0) != (last - stride >= 0)
        if (turns and self.steps != 1) or self.outer.at_least(first, 0) != self.outer.at_least(last, 0):
            raise UndecidedError("a size or a choice changes from step to step")
        return self.outer.at_least(first, 0)


class _FirstSteps(_EveryStep):
    """Answers as for step 0, and lowers `steps` to the number for which its answers hold."""

    def _stays_nonnegative(self, first: Dim, stride: Dim) -> bool:
        ways = {True: (first, -stride), False: (-first - 1, stride)}
        # An answer that is wrong at step 0 by at most one step's loss holds for no steps. It needs no guard.
        sure = [
            x for x, (m, n) in ways.items() if provably_nonnegative(n - 1) and provably_nonnegative(m + n)
        ]
        answer = sure[0] if sure and not isinstance(first, int) else self.outer.at_least(first, 0)
        margin, loss = ways[answer]
        if self.outer.at_least(loss, 1) and self.outer.at_least(self.steps, margin // loss + 1):
            self.steps = margin // loss + 1
        return answer


class _Counter:
    """Builds, for the body of one scan, the ops whose attributes hold its step."""

    def __init__(self, builder: Builder, scope: Scope, symbol: Symbol, steps: Dim) -> None:
        self.scope, self.symbol = scope, symbol
        self.sequences: list[Tensor] = []
        self._builder, self._steps = builder.proxy, steps
        self._made: dict[tuple[object, ...], Tensor] = {}

    def emit(self, op: p.Primitive, operands: Sequence[Tensor]) -> Tensor:
        inner = takewhile(lambda scope: scope is not self.scope, self._builder.scopes)
        if any(scope.measured and scope.measured[0] in op.symbols for scope in inner):
            raise NeedsDataError("a size depends on both the step and the data")
        if isinstance(op, p.Slice) and not any(self.symbol in symbols_of(size) for size in op.shape):
            return self._slice(op, *operands)
        if not isinstance(op, p.Dims):
            raise NeedsDataError("a size changes from step to step")
        first, strides = zip(*map(self._line, op.values), strict=True)

        def all_steps() -> Tensor:
            start, stride = (self._builder.constant(np.array(x, object), DType.I64) for x in (first, strides))
            values = start + unsqueeze(iota(self._builder, self._steps), 1) * stride
            return cast(reshape(values, (self._steps, *op.shape)), op.dtype)

        return self._sequence((op,), all_steps)

    def _slice(self, op: p.Slice, x: Tensor) -> Tensor:
        (axis,) = (n for n, start in enumerate(op.starts) if self.symbol in symbols_of(start))
        (first, stride), size, step = self._line(op.starts[axis]), op.shape[axis], op.steps[axis]
        if not self.scope.contains(x) and (size == 1 or step == 1) and is_view_of_slices(size, stride):
            return self._sequence((op, x), lambda: stacked_slices(x, axis, first, size, stride, self._steps))
        return self._builder.emit(p.Gather(axis), x, iota(self._builder, size) * step + op.starts[axis])

    def _line(self, dim: Dim) -> tuple[Dim, Dim]:
        """Its value at step 0, and its growth with each step."""
        stride = stride_of(dim, self.symbol)
        if stride is None:
            raise NeedsDataError("a size is not linear in the loop's counter")
        return substitute(dim, {self.symbol: 0}), stride

    def _sequence(self, key: tuple[object, ...], build: Callable[[], Tensor]) -> Tensor:
        """This step of a tensor that is built, once, before the scan."""
        if key not in self._made:
            assert self.scope.parent is not None
            with self._builder.within(self.scope.parent):
                self.sequences.append(whole := build())
            with self._builder.within(self.scope):
                self._made[key] = self._builder.input(TensorType(whole.dtype, whole.shape[1:]))
        return self._made[key]


@contextmanager
def _counting(builder: Builder, steps: Dim, kind: type[_EveryStep]) -> Iterator[_Counter]:
    outer = builder.guards
    with builder.region(hoists=True) as scope:
        symbol = Symbol(f"step{len(scope.counters)}", 0, MAX_SIZE if steps == 0 else steps - 1)
        counter = _Counter(builder, scope, symbol, steps)
        scope.counters += (counter,)
        builder.guards = kind(outer, symbol, steps)
        try:
            yield counter
        finally:
            builder.guards, scope.counters = outer, scope.counters[:-1]
