"""Writes a recurrence with a matrix state: the loops over rows and steps around the nests of a step."""

from collections.abc import Iterable, Sequence

from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.map_schedule import schedule_map
from recurro.engines.cpu.kernel.maps import write_map
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.kernel.scalars import ScalarEmitter
from recurro.engines.cpu.llvm.indexes import quotient
from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.engines.cpu.recurrence.matrices.nest_writer import NestWriter
from recurro.engines.cpu.recurrence.matrices.schedule import RowSchedule, schedule_rows
from recurro.engines.cpu.recurrence.matrices.streams import LEAD
from recurro.ir.dims import bounds, minimum
from recurro.lower.kernels import Map, Recurrence, is_reversed
from recurro.lower.offsets import points
from recurro.lower.rewrite.axes import coalesced
from recurro.lower.scalar import Scalar, extent

_POLLED_STEPS = 128
_STEPS_AHEAD = 2


def emit_matrix_rows(frame: Frame, kernel: Recurrence) -> str:
    """Schedules and writes a recurrence that `has_matrix_state`, and describes its schedule."""
    schedule = schedule_rows(kernel, frame.target)
    _RowWriter(frame, kernel, schedule).write()
    count = len(schedule.step)
    notes = [f"one row at a time, in {count} pass{'es' * (count > 1)} a step"]
    return "; ".join(notes + ["rows stop at their lengths"] * (kernel.lengths is not None))


class _RowWriter:
    def __init__(self, frame: Frame, kernel: Recurrence, schedule: RowSchedule) -> None:
        self._frame, self._code, self._kernel, self._schedule = frame, frame.code, kernel, schedule

    def write(self) -> None:
        frame, code, kernel, schedule = self._frame, self._code, self._kernel, self._schedule
        lines, rows = points((kernel.group, kernel.row)), frame.index(extent(kernel.row))
        frame.spread(lines, schedule.cycles)
        most = bounds(minimum(lines, frame.max_threads))[1]
        first, end = frame.form_thread_groups(frame.index(lines), most, 1)
        frame.changing.update(schedule.own, (store.buffer for store in kernel.stores))
        for buffer in schedule.own:
            frame.bind(buffer, frame.private(buffer.dtype, buffer.size))
        with code.loop(first, end) as each:
            group = quotient(code, each.index, rows) if len(kernel.reverse) > 1 else 0
            frame.bind(kernel.group, group)
            frame.bind(kernel.row, each.index - group * rows)
            steps = frame.index(extent(kernel.time))
            length = steps if kernel.lengths is None else self._value(kernel.lengths)
            self._maps(schedule.opening)
            self._steps(length)
            self._maps(schedule.closing)
            if schedule.idle:
                with code.loop(length, steps) as idle:
                    frame.bind(kernel.time, idle.index)
                    self._maps(schedule.idle)

    def _steps(self, length: Index) -> None:
        frame, code, kernel, schedule = self._frame, self._code, self._kernel, self._schedule
        backwards = code.value(frame.index(is_reversed(kernel.reverse, kernel.group.dim)))
        start = self._value(kernel.packing.start) if kernel.packing else 0
        frame.bind(LEAD, (1 - 2 * backwards) * _STEPS_AHEAD)
        state = [frame.pointer(buffer) for buffer in schedule.swapped]
        with code.loop(0, length, 1, state, nonempty=kernel.lengths is None) as each:
            time = each.index + backwards * (length - 1 - 2 * each.index)
            frame.bind(kernel.time, time)
            if kernel.packing:
                frame.bind(kernel.packing.entry, start + time)
            self._bind_state(each.values)
            for nest, streams in zip(schedule.step, schedule.streams, strict=True):
                NestWriter(frame, nest, streams).write()
            each.values = [each.values[n ^ 1] for n in range(len(state))]
            if isinstance(each.index, LlvmValue):
                with code.when((each.index & _POLLED_STEPS - 1).equals(0)):
                    frame.poll()
        self._bind_state(each.values)

    def _maps(self, kernels: Iterable[Map]) -> None:
        for kernel in kernels:
            write_map(self._frame, schedule_map(coalesced(kernel), self._frame.target))

    def _value(self, scalar: Scalar) -> LlvmValue:
        return ScalarEmitter(self._frame).values(scalar, [Point()])[0]

    def _bind_state(self, pointers: Sequence[LlvmValue]) -> None:
        for buffer, pointer in zip(self._schedule.swapped, pointers, strict=True):
            self._frame.bind(buffer, pointer)
