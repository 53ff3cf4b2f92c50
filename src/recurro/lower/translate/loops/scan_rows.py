"""Gives a packed scan its rows. Its body is first translated as one row that runs through all the entries."""

from collections.abc import Sequence
from dataclasses import replace

from recurro.ir.dims import Symbol
from recurro.lower.kernels import Carry, EndToEnd, Recurrence, Step
from recurro.lower.scalar import Buffer, extent, position
from recurro.lower.translate.block import Block
from recurro.lower.translate.loops.step_form import State
from recurro.lower.views import Region, View
from recurro.ops import primitives as p


class PackedRows:
    """The rows of a packed scan, and their time. To the body these two axes are sizes like any other."""

    def __init__(self, block: Block, op: p.Scan, spans: View) -> None:
        self.row, self.time = block.axis(spans.shape[1], "r"), block.axis(op.longest, "t")
        row, self._spans = position(self.row), spans
        self.length = spans.moved((), lambda _: (1, row))
        self._finals: dict[Buffer, Buffer] = {}

    def own(self, carries: View) -> View:
        """The carry of the row being computed."""
        return carries.moved(carries.shape[1:], lambda i: (position(self.row), *i))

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
