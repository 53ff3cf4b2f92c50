"""Writes a recurrence: the loops over blocks, chunks and steps around the kernels of a block."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from recurro.engines.cpu.contraction.emit import writer_for
from recurro.engines.cpu.contraction.loops import ContractionWriter
from recurro.engines.cpu.contraction.schedule import choose_tiling, rows_at_once, weight_bytes
from recurro.engines.cpu.contraction.tiles import TileProduct
from recurro.engines.cpu.contraction.vector_writer import VectorWriter
from recurro.engines.cpu.contraction.weights.unpacked import Uses
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.map_schedule import schedule_map
from recurro.engines.cpu.kernel.maps import write_map
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.kernel.scalars import ScalarEmitter
from recurro.engines.cpu.llvm.indexes import greater, lesser, quotient
from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.engines.cpu.recurrence.matrices.emit import emit_matrix_rows
from recurro.engines.cpu.recurrence.matrices.schedule import has_matrix_state
from recurro.engines.cpu.recurrence.schedule import Overlap, RecurrenceSchedule, schedule_recurrence
from recurro.engines.cpu.recurrence.stages import Part, matrix_tiling_of, phases_of
from recurro.engines.cpu.recurrence.wavefronts import Wavefront
from recurro.ir.dims import Dim, Symbol, minimum, total
from recurro.lower.kernels import Contraction, Map, Recurrence, is_reversed
from recurro.lower.scalar import Scalar, extent

_POLLED_STEPS = 128


def emit_recurrence(frame: Frame, kernel: Recurrence) -> str:
    """Schedules and writes a recurrence, and describes its schedule."""
    if has_matrix_state(kernel):
        return emit_matrix_rows(frame, kernel)
    schedule = schedule_recurrence(kernel, frame.target, frame.max_threads)
    groups = minimum(schedule.threads.groups, schedule.blocks * len(kernel.reverse))
    frame.spread(groups * schedule.threads.members, schedule.cycles)
    return _RecurrenceWriter(frame, kernel, schedule).write()


def emit_wavefront(frame: Frame, wavefront: Wavefront) -> str:
    """Writes a stack of layers with a thread each, and describes its schedule.

    All threads meet after each chunk, and a layer sits out one meeting for each layer below it. With fewer
    threads than layers, the first does them one after another.
    """
    code, layers = frame.code, wavefront.layers
    alone = [schedule_recurrence(layer, frame.target, 1) for layer in layers]
    frame.spread(len(layers), total(schedule.cycles for schedule in alone))
    thread, threads = map(code.value, frame.part_ways())
    enough = threads >= len(layers)

    def meet(times: int = 1) -> None:
        with code.when(enough), code.loop(0, times):
            frame.meet(0, thread, threads)

    for n, (layer, schedule) in enumerate(zip(layers, alone, strict=True)):
        chunked = replace(
            schedule,
            chunk=wavefront.chunk,
            most_chunk_rows=wavefront.chunk * schedule.most_rows,
            overlap=None,
        )
        with code.when(thread.equals(code.select(enough, n, 0))):
            meet(n)
            _RecurrenceWriter(frame, layer, chunked, meet).write()
            meet(len(layers) - 1 - n)
    return f"{len(layers)} layers with a thread each, {wavefront.chunk} steps apart"


class _RecurrenceWriter:
    def __init__(
        self,
        frame: Frame,
        kernel: Recurrence,
        schedule: RecurrenceSchedule,
        after_chunk: Callable[[], None] = lambda: None,
    ) -> None:
        self._frame, self._code, self._kernel = frame, frame.code, kernel
        self._schedule, self._after_chunk = schedule, after_chunk
        self._phases = phases_of(kernel, self._schedule, frame.target)
        self._block = self._phases.block
        self._tiles: list[str] = []

    def write(self) -> str:
        frame, code, kernel, schedule = self._frame, self._code, self._kernel, self._schedule
        threads = schedule.threads
        frame.changing.update(self._block.buffers, (store.buffer for store in kernel.stores))
        blocks = frame.index(schedule.blocks)
        first, end = frame.form_thread_groups(blocks * len(kernel.reverse), threads.groups, threads.members)
        for buffer in self._block.buffers:
            frame.bind(buffer, frame.private(buffer.dtype, buffer.size))
        with code.loop(first, end) as each:
            group = 0 if len(kernel.reverse) == 1 else quotient(code, each.index, blocks)
            frame.bind(kernel.group, group)
            first_row, rows = self._rows_of(each.index - group * blocks, blocks)
            frame.bind(self._block.first, first_row)
            frame.bind(self._block.size, rows)
            frame.bind(self._block.live, rows)
            self._parts(self._phases.opening)
            if schedule.overlap is None:
                self._chunks()
            else:
                self._overlapped(schedule.overlap)
            frame.bind(self._block.live, rows)
            self._parts(self._phases.closing)
        notes = [f"{len(kernel.stages)} stage{'s' * (len(kernel.stages) > 1)}"]
        notes += ["products with the input are done ahead, a chunk of steps at a time"] * bool(
            self._phases.ahead
        )
        notes += ["they are hidden inside the steps"] * (schedule.overlap is not None)
        notes += ["rows stop at their lengths"] * self._block.ordered
        notes += [f"{threads.groups} x {threads.members} threads"] * (threads.total > 1)
        return "; ".join([*notes, *dict.fromkeys(self._tiles)])

    def _rows_of(self, block: Index, blocks: Index) -> tuple[Index, Index]:
        """The first row of a block, and how many it has."""
        code, rows, whole = self._code, self._schedule.rows, self._frame.index(extent(self._kernel.row))
        if rows is not None:
            return lesser(code, block * rows, whole - rows), rows
        first, end = (quotient(code, whole * n, blocks) for n in (block, block + 1))
        return first, end - first

    def _chunks(self) -> None:
        frame, code, kernel, phases = self._frame, self._code, self._kernel, self._phases
        steps, chunk = frame.index(extent(kernel.time)), frame.index(self._schedule.chunk)
        whole = self._schedule.chunk in (1, extent(kernel.time))
        if kernel.packing:  # Nothing is stored past a row's end, so the block stops with its longest row.
            steps, whole = self._value(self._block.longest), self._schedule.chunk == 1
        state = [frame.pointer(buffer) for buffer in phases.state]
        with code.loop(0, quotient(code, steps + chunk - 1, chunk), 1, state, nonempty=True) as outer:
            done = outer.index * chunk
            count = chunk if whole else lesser(code, chunk, steps - done)
            frame.bind(phases.first_time, self._directed(done, steps - done - count))
            frame.bind(phases.times, count)
            self._count_running(self._block.live, phases.first_time.dim)
            self._parts(phases.ahead)
            with code.loop(0, count, 1, outer.values, nonempty=True) as inner:
                step = done + inner.index
                frame.bind(kernel.time, self._directed(step, steps - 1 - step))
                self._count_running(self._block.live, kernel.time.dim)
                self._count_running(self._block.recent, kernel.time.dim - 1)
                self._bind_state(inner.values)
                self._parts(phases.step, odd=(step & 1).differs(0) if isinstance(step, LlvmValue) else None)
                inner.values = [inner.values[n ^ 1] for n in range(len(state))]
            outer.values = inner.values
            self._after_chunk()
            if isinstance(outer.index, LlvmValue):
                frame.poll()
        self._bind_state(outer.values)

    def _overlapped(self, overlap: Overlap) -> None:
        """Writes the steps of a block with an `Overlap`.

        The input's product gets a lead that leaves whole chunks. Each chunk of steps then does it for the
        next.
        """
        frame, code, phases, chunk = self._frame, self._code, self._phases, overlap.chunk
        (early,), (late,) = phases.ahead, phases.step
        assert isinstance(early, Contraction) and isinstance(late, Contraction)
        ahead, now = self._overlapping(early, overlap.width), self._overlapping(late, overlap.state_width)
        steps = frame.index(extent(self._kernel.time))
        hidden = greater(code, quotient(code, steps, chunk) - 1, 0) * chunk
        frame.bind(phases.first_time, self._directed(0, hidden))
        frame.bind(phases.times, steps - hidden)
        ahead.write()

        def companion(step: Index, panel: Index) -> AbstractContextManager[TileProduct]:
            done = steps - hidden + quotient(code, step, chunk) * chunk
            frame.bind(phases.first_time, self._directed(done, steps - done - chunk))
            frame.bind(phases.times, chunk)
            tiles, panels = chunk // overlap.height, ahead.panels
            turn = lesser(
                code,
                (step - quotient(code, step, chunk) * chunk) * now.panels + panel,
                ahead.members * panels * tiles - 1,
            )
            column = quotient(code, turn, tiles)
            member = quotient(code, column, panels)
            first_row = (turn - column * tiles) * overlap.height
            return ahead.as_companion(
                member, column - member * panels, first_row, overlap.height, overlap.chains
            )

        state = [frame.pointer(buffer) for buffer in phases.state]
        for start, stop in ((0, hidden), (hidden, steps)):
            with code.loop(start, stop, 1, state) as each:
                frame.bind(self._kernel.time, self._directed(each.index, steps - 1 - each.index))
                self._bind_state(each.values)
                odd = code.value(each.index & 1).differs(0)
                if stop is hidden:
                    now.write(backwards=odd, companion=functools.partial(companion, each.index))
                    with code.when(code.value(each.index & _POLLED_STEPS - 1).equals(_POLLED_STEPS - 1)):
                        frame.poll()
                else:
                    now.write(backwards=odd)
                each.values = [each.values[n ^ 1] for n in range(len(state))]
            state = each.values
        self._bind_state(state)

    def _parts(self, parts: Sequence[Part], odd: LlvmValue | None = None) -> None:
        frame = self._frame
        weights = sum(weight_bytes(part, frame.target) for part in parts if isinstance(part, Contraction))
        for part in parts:
            if isinstance(part, Map):
                self._map(part)
            else:
                backwards = odd if weights > frame.target.l1_bytes * self._schedule.threads.members else None
                # Where it can, a thread keeps to its own units, so that its sums stay in its own cache.
                writer = self._writer(part)
                even = isinstance(writer.panels, int) and writer.panels % self._schedule.threads.members == 0
                writer.write("units" if even else "panels", backwards=backwards)
            frame.barrier()

    def _map(self, part: Map) -> None:
        frame, schedule = self._frame, schedule_map(part, self._frame.target)
        alone = schedule.shared is None and isinstance(frame.thread, LlvmValue)
        with self._code.when(self._code.value(frame.thread).equals(0) if alone else self._code.flag(True)):
            write_map(frame, schedule, fused=True)

    def _writer(self, part: Contraction) -> ContractionWriter:
        frame, kernel, schedule = self._frame, self._kernel, self._schedule
        tiling = matrix_tiling_of(part, kernel, schedule, frame.target) or choose_tiling(
            part, frame.target, schedule.likely_rows, threads=schedule.tiled_for * len(kernel.reverse)
        )
        writer = writer_for(frame, part, tiling, self._uses(part))
        self._tiles.append(str(writer))
        return writer

    def _overlapping(self, part: Contraction, width: int) -> VectorWriter:
        """Steps that hide a product need both packed."""
        frame, schedule = self._frame, self._schedule
        assert schedule.overlap is not None
        tiling = choose_tiling(part, frame.target, schedule.likely_rows, [width], len(self._kernel.reverse))
        writer = VectorWriter(
            frame, part, tiling, replace(self._uses(part), most=2 * schedule.overlap.chunk - 1)
        )
        self._tiles.append(str(writer))
        return writer

    def _uses(self, part: Contraction) -> Uses:
        kernel = self._kernel
        return Uses(extent(kernel.time) * extent(kernel.row), rows_at_once(part, self._schedule.likely_rows))

    def _count_running(self, symbol: Symbol, time: Dim) -> None:
        if self._block.ordered:
            self._frame.bind(symbol, self._value(self._block.running(time)))

    def _value(self, scalar: Scalar) -> LlvmValue:
        return ScalarEmitter(self._frame).values(scalar, [Point()])[0]

    def _bind_state(self, pointers: Sequence[LlvmValue]) -> None:
        for buffer, pointer in zip(self._phases.state, pointers, strict=True):
            self._frame.bind(buffer, pointer)

    def _directed(self, forward: Index, backward: Index) -> Index:
        backwards = self._frame.index(is_reversed(self._kernel.reverse, self._kernel.group.dim))
        if isinstance(backwards, int):
            return backward if backwards else forward
        return self._code.select(backwards.differs(0), backward, forward)
