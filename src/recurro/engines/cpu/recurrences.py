"""Writes a recurrence: the loops over blocks, chunks and steps around its phases."""

from collections.abc import Sequence
from dataclasses import replace

from recurro.engines.cpu.contractions import ContractionWriter
from recurro.engines.cpu.frame import Frame
from recurro.engines.cpu.indexes import index_of, lesser, quotient
from recurro.engines.cpu.map_schedule import schedule_map
from recurro.engines.cpu.maps import write_map
from recurro.engines.cpu.schedule_recurrence import LIKELY_ROWS, schedule_recurrence
from recurro.engines.cpu.schedule_tiles import choose_tiling, weight_bytes
from recurro.engines.cpu.stages import Part, phases_of
from recurro.engines.cpu.writer import Index, Value
from recurro.ir.dims import Dim, maximum, minimum, total
from recurro.lower.kernels import Contraction, Map, Recurrence
from recurro.lower.scalar import extent


def emit_recurrence(frame: Frame, kernel: Recurrence) -> str:
    return _RecurrenceWriter(frame, kernel).write()


class _RecurrenceWriter:
    def __init__(self, frame: Frame, kernel: Recurrence) -> None:
        self._frame, self._code, self._kernel = frame, frame.code, kernel
        self._schedule = schedule_recurrence(kernel, frame.target, frame.max_threads)
        self._phases = phases_of(kernel, self._schedule, frame.target)
        self._tiles: list[str] = []

    def write(self) -> str:
        frame, code, kernel, schedule, phases = (
            self._frame,
            self._code,
            self._kernel,
            self._schedule,
            self._phases,
        )
        frame.spread(schedule.threads, schedule.cycles)
        frame.changing.update(phases.scratch, (store.buffer for store in kernel.stores))
        for buffer in phases.scratch:
            frame.bind(
                buffer, (frame.scratch if schedule.by_units else frame.private)(buffer.dtype, buffer.size)
            )
        blocks, rows = self._index(schedule.blocks), self._index(schedule.rows)
        count = blocks * len(kernel.reverse)
        with code.loop(*((0, count) if schedule.by_units else frame.share(count))) as each:
            group = 0 if len(kernel.reverse) == 1 else quotient(code, each.index, blocks)
            frame.bind(kernel.group, group)
            frame.bind(phases.rows, rows)
            frame.bind(
                phases.first_row,
                lesser(code, (each.index - group * blocks) * rows, self._index(extent(kernel.row)) - rows),
            )
            self._parts(phases.opening)
            self._chunks()
            self._parts(phases.closing)
        stages = f"{len(kernel.stages)} stage{'s' * (len(kernel.stages) > 1)}"
        ahead = [f"products with the input are done {schedule.chunk} steps ahead"] * bool(phases.ahead)
        return "; ".join([stages, *ahead, *dict.fromkeys(self._tiles)])

    def _chunks(self) -> None:
        frame, code, kernel, phases = self._frame, self._code, self._kernel, self._phases
        steps, chunk = self._index(extent(kernel.time)), self._index(self._schedule.chunk)
        backwards = code.value(self._index(_is_reversed(kernel))).differs(0)
        state = [frame.pointer(buffer) for pair in phases.carries for buffer in pair]
        with code.loop(0, quotient(code, steps + chunk - 1, chunk), 1, state, nonempty=True) as outer:
            done = outer.index * chunk
            count = (
                chunk if self._schedule.chunk == extent(kernel.time) else lesser(code, chunk, steps - done)
            )
            frame.bind(phases.first_time, self._pick(backwards, steps - done - count, done))
            frame.bind(phases.times, count)
            self._parts(phases.ahead)
            with code.loop(0, count, 1, outer.values, nonempty=True) as inner:
                step = done + inner.index
                frame.bind(kernel.time, self._pick(backwards, steps - 1 - step, step))
                self._bind_state(inner.values)
                self._parts(phases.step, odd=(step & 1).differs(0) if isinstance(step, Value) else None)
                inner.values = [inner.values[n ^ 1] for n in range(len(state))]
            outer.values = inner.values
            if isinstance(outer.index, Value):
                frame.poll()
        self._bind_state(outer.values)

    def _parts(self, parts: Sequence[Part], odd: Value | None = None) -> None:
        frame, by_units = self._frame, self._schedule.by_units
        weights = sum(weight_bytes(part) for part in parts if isinstance(part, Contraction))
        for part in parts:
            if isinstance(part, Map):
                schedule = schedule_map(part, frame.target)
                write_map(frame, schedule if by_units else replace(schedule, shared=None), fused=True)
            else:
                # A thread that keeps to its own panels keeps them in its own cache.
                tiling = replace(choose_tiling(part, frame.target, LIKELY_ROWS), split="panels")
                batch = [axis for axis in part.batch if axis != self._kernel.group]
                backwards = odd if weights > frame.target.l1_bytes else None
                ContractionWriter(frame, part, tiling).write(batch, shared=by_units, backwards=backwards)
                self._tiles.append(str(tiling))
            if by_units:
                frame.barrier()

    def _bind_state(self, pointers: Sequence[Value]) -> None:
        for buffer, pointer in zip((b for pair in self._phases.carries for b in pair), pointers, strict=True):
            self._frame.bind(buffer, pointer)

    def _pick(self, backwards: Value, reversed_index: Index, index: Index) -> Index:
        if len(set(self._kernel.reverse)) == 1:
            return reversed_index if self._kernel.reverse[0] else index
        return self._code.select(backwards, reversed_index, index)

    def _index(self, dim: Dim) -> Index:
        return index_of(self._code, dim, self._frame.size)


def _is_reversed(kernel: Recurrence) -> Dim:
    """1 in a group that runs backwards, and else 0."""
    reverse, group = kernel.reverse, kernel.group.dim
    turns = (
        (reverse[g] - reverse[g - 1]) * minimum(1, maximum(0, group - g + 1)) for g in range(1, len(reverse))
    )
    return total((int(reverse[0]), *turns))
