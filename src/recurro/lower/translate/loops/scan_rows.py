"""The two ways in which the rows of a scan can lie, and end: padded to one length, or packed end to end."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from recurro.ir.dims import Dim, Symbol
from recurro.lower.kernels import Carry, EndToEnd, Recurrence, Step
from recurro.lower.offsets import Index
from recurro.lower.scalar import Apply, Buffer, Position, Scalar, extent, position
from recurro.lower.translate.block import Block
from recurro.lower.translate.loops.step_form import State
from recurro.lower.views import Region, View, derived, filled
from recurro.ops import primitives as p

#: Gives the step that an element of a carry or a yield has reached.
Time: TypeAlias = Callable[[Index], Dim]


class PaddedRows:
    """Rows that all take every step. Past its length, a row keeps its carries and yields zeros."""

    def __init__(self, lengths: View | None) -> None:
        self.lengths = lengths

    def own(self, carries: View) -> View:
        """The first carry as the body takes it."""
        return carries

    def carried(self, following: View, current: View, time: Time) -> View:
        return following if self.lengths is None else _masked(following, current, self.lengths, time)

    def yielded(self, result: View, stack: Region, time: Time) -> View:
        return self.carried(result, filled(stack.shape[1:], 0, stack.buffer.dtype), time)

    def spread(self, steps: Sequence[Step]) -> list[Step]:
        """The steps of the step form, as they run for all the rows."""
        return list(steps)

    def finals(self, state: State) -> View:
        return state.current.view


class PackedRows(PaddedRows):
    """The rows of a packed scan, whose body is first translated as one row that runs through all the entries.

    To the body the axes of the rows and of their time are sizes like any other.
    """

    def __init__(self, block: Block, op: p.Scan, spans: View) -> None:
        super().__init__(None)
        self.row, self.time = block.axis(spans.shape[1], "r"), block.axis(op.longest, "t")
        row, self._spans = position(self.row), spans
        self.length = spans.moved((), lambda _: (1, row))
        self._finals: dict[Buffer, Buffer] = {}

    def own(self, carries: View) -> View:
        """The carry of the row being computed."""
        return carries.moved(carries.shape[1:], lambda i: (position(self.row), *i))

    def carried(self, following: View, current: View, time: Time) -> View:
        return _masked(following, current, self.length, lambda _: position(self.time))

    def yielded(self, result: View, stack: Region, time: Time) -> View:
        return result

    def finals(self, state: State) -> View:
        """The last carries of all the rows, once the steps are `spread`."""
        return Region.dense(self._finals[state.current.buffer], (extent(self.row), *state.initial.shape)).view

    def spread(self, steps: Sequence[Step]) -> list[Step]:
        """The steps of the step form, with the recurrence over the entries turned into one over the rows."""
        return [self._recurrence(step) if isinstance(step, Recurrence) else step for step in steps]

    def _recurrence(self, kernel: Recurrence) -> Recurrence:
        assert extent(kernel.row) == 1
        first = Symbol(f"{self.row.name}_start", 0, extent(kernel.time) - extent(self.time))
        return replace(
            kernel,
            time=self.time,
            row=self.row,
            carries=tuple(map(self._carry, kernel.carries)),
            lengths=self.length.at(()),
            packing=EndToEnd(kernel.time, first, self._spans.at((0, position(self.row)))),
        )

    def _carry(self, carry: Carry) -> Carry:
        (final,) = carry.finals
        size = final.buffer.size
        whole = self._finals[final.buffer] = Buffer(final.buffer.dtype, extent(self.row) * size)
        return replace(
            carry, finals=(replace(final, buffer=whole, offset=position(self.row) * size + final.offset),)
        )


def _masked(live: View, other: View, lengths: View, time: Time) -> View:
    def at(i: Index) -> Scalar:
        running = Apply("lt", (Position(time(i)), lengths.at(i[: len(lengths.shape)])))
        return Apply("select", (running, live.at(i), other.at(i)))

    return derived(live.dtype, live.shape, at, [live, lengths])
