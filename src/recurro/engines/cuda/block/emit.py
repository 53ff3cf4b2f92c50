"""Writes the kernel of a loop over items: its buffers, its barriers and its inner loops, around its tasks."""

import contextlib
from collections.abc import Collection, Iterator, Sequence

from recurro.engines.cuda.block.kernels import TaskWriter
from recurro.engines.cuda.block.masks import MaskWord
from recurro.engines.cuda.block.schedule import BlockSchedule
from recurro.engines.cuda.block.steps import loads_in
from recurro.engines.cuda.block.tasks import Barrier, Part, Passes, Task, tasks_in
from recurro.engines.cuda.block.writer import BlockWriter
from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.jobs import Generated
from recurro.engines.cuda.scalars import Scalars
from recurro.engines.cuda.writer import index_type, type_name
from recurro.ir.dims import Dim, minimum
from recurro.ir.dtype import DType
from recurro.lower.kernels import Loop
from recurro.lower.scalar import Buffer, extent
from recurro.runtime.cuda.commands import Geometry


def generate_blocks(items: Loop, schedule: BlockSchedule, context: CudaContext) -> Generated:
    return _KernelWriter(schedule, context).write(items)


class _KernelWriter:
    def __init__(self, schedule: BlockSchedule, context: CudaContext) -> None:
        self._schedule, self._context, self._code = schedule, context, BlockWriter()
        self._code.own = {buffer: f"tile{n}" for n, buffer in enumerate(schedule.layouts)}
        self._tasks = list(tasks_in(schedule.parts))
        #: Whether there are copies that the next barrier must wait for, and the first thread that is idle.
        self._is_copying, self._busy = False, 0

    def write(self, items: Loop) -> Generated:
        """With buffers in global memory there are only as many blocks as run at once, which take turns."""
        code, schedule = self._code, self._schedule
        blocks: Dim = extent(items.counter)
        for buffer, address in schedule.addresses.items():
            self._point(buffer, f"shared_memory() + {address}")
        scalars = Scalars(code, self._context.checks)
        for load in loads_in(x for task in self._tasks for x in task.kernel.scalars):
            if isinstance(load, MaskWord):
                scalars(load)
        if schedule.spilled:
            blocks = minimum(blocks, self._context.target.processors * schedule.resident)
            self._spill(blocks)
            with (
                code.loop("item", extent(items.counter), "blockIdx.x", "gridDim.x") as item,
                self._at(items, item),
            ):
                self._parts((*schedule.parts, Barrier()), ())
        else:
            with self._at(items, "blockIdx.x"):
                self._parts(schedule.parts, ())
        geometry = Geometry(schedule.threads, schedule.shared_bytes)
        headers = ["block", *["groups"] * any(x.in_cores for x in schedule.layouts.values())]
        return code.finish("block", headers, geometry, blocks, self._note(), schedule.resident)

    def _note(self) -> str:
        schedule = self._schedule
        spilled = sum(schedule.sizes[buffer] for buffer in schedule.spilled)
        note = f"{schedule.threads} threads for each, with {schedule.shared_bytes >> 10} KiB of shared memory"
        return f"{note} and {spilled >> 10} KiB in global memory" if spilled else note

    def _point(self, buffer: Buffer, address: str) -> None:
        ctype = type_name(buffer.dtype)
        self._code.line(f"{ctype}* const {self._code.own[buffer]} = ({ctype}*)({address});")

    def _spill(self, blocks: Dim) -> None:
        """The pointer is pinned, so that the compiler does not think that no other thread uses it."""
        code, sizes, spilled = self._code, self._schedule.sizes, self._schedule.spilled
        each, start = sum(sizes[buffer] for buffer in spilled), 0
        memory = code.pointer(Buffer(DType.U8, each * blocks), stored=True)
        own = code.let("auto", f"pinned((const u8*){memory} + i64(blockIdx.x) * {each})")
        for buffer in spilled:
            self._point(buffer, f"{own} + {start}")
            start += sizes[buffer]

    @contextlib.contextmanager
    def _at(self, loop: Loop, count: str) -> Iterator[None]:
        code = self._code
        with code.block():
            code.bind(loop.counter, count)
            for symbol, size in loop.sizes:
                code.bind(symbol, code.index(size))
            yield

    def _parts(self, parts: Sequence[Part], declared: Collection[Buffer]) -> None:
        """A buffer in registers is declared inside a loop if it can be, so that no pass hands it on."""
        code, schedule, known = self._code, self._schedule, set(declared)
        stored = set[Buffer]()
        for part in parts:
            if isinstance(part, Barrier):
                self._meet(stored, 0 if self._is_copying else None)
                stored.clear()
                continue
            stored |= part.stores
            others = frozenset().union(*(x.loads | x.stores for x in parts if x is not part))
            for buffer, count in schedule.registers.items():
                if (
                    buffer in part.stores
                    and buffer not in known
                    and (isinstance(part, Task) or buffer in others)
                ):
                    known.add(buffer)
                    code.line(f"alignas(16) {type_name(buffer.dtype)} {code.own[buffer]}[{count}];")
            if isinstance(part, Passes):
                self._passes(part, known)
            else:
                (writer := self._writer(part)).write()
                self._is_copying |= writer.is_direct

    def _meet(self, stored: Collection[Buffer], pending: int | None) -> None:
        """Waits for all but the last `pending` groups of copies, if that is given, and then for the block."""
        code, layouts = self._code, self._schedule.layouts
        if self._is_copying:
            code.line("commit_copies();")
        if pending is not None:
            code.line(f"wait_for_copies<{pending}>();")
        if any(x in layouts and layouts[x].in_cores and x in self._schedule.addresses for x in stored):
            code.line("publish_to_groups();")
        code.line("__syncthreads();")
        self._is_copying, self._busy = False, 0

    def _writer(self, task: Task) -> TaskWriter:
        """Small tasks take the block's warps in turn, and so run side by side."""
        threads, slot = task.spread.threads, 0
        if (task.loads | task.stores).isdisjoint(self._schedule.registers):
            slot = -(-self._busy // threads) % (self._schedule.threads // threads)
        if threads < self._schedule.threads:
            self._busy = (slot + 1) * threads
        return TaskWriter(self._code, task, self._schedule, self._context, slot)

    def _passes(self, passes: Passes, declared: Collection[Buffer]) -> None:
        """Direct copies are started `stages` - 1 passes ahead. The others wait in registers for one pass."""
        code, loop, stages = self._code, passes.loop, self._schedule.stages
        writers = {task: self._writer(task) for task in passes.ahead}
        direct = [task for task, writer in writers.items() if writer.is_direct]
        held = {task: x.room(task.spread.rounds) for task, x in writers.items() if not x.is_direct}

        def fetch(number: str, stage: str) -> None:
            with self._ahead(loop, number), self._staged(direct, stage):
                for task in direct:
                    writers[task].write()
            code.line("commit_copies();")

        def load(number: str) -> None:
            with self._ahead(loop, number):
                for task, room in held.items():
                    writers[task].start(room)

        for n in range(stages - 1 if direct else 0):
            fetch(str(n), str(n))
        load("0")
        stage = code.name("stage")
        code.line(f"u32 {stage} = 0;")
        with code.loop("pass", extent(loop.counter)) as number:
            with self._at(loop, number), self._staged(passes.ahead, stage):
                for task, room in held.items():
                    writers[task].finish(room)
            self._meet(passes.stores, stages - 2 if direct else None)
            if direct:
                fetch(f"{number} + {stages - 1}", f"({stage} ? {stage} - 1 : {stages - 1})")
            load(f"{number} + 1")
            with self._at(loop, number), self._staged(passes.ahead, stage):
                self._parts(passes.parts, declared)
            if passes.ahead:
                code.line(f"{stage} = {stage} == {stages - 1} ? 0 : {stage} + 1;")

    @contextlib.contextmanager
    def _ahead(self, loop: Loop, number: str) -> Iterator[None]:
        count = extent(loop.counter)
        with (
            self._code.when(f"{index_type(count)}({number}) < {self._code.index(count)}"),
            self._at(loop, number),
        ):
            yield

    @contextlib.contextmanager
    def _staged(self, copies: Sequence[Task], stage: str) -> Iterator[None]:
        """Makes the names of the tiles that these copies fill stand for those of one stage."""
        schedule = self._schedule
        with self._code.block():
            for (tile,) in (task.stores for task in copies):
                self._point(
                    tile, f"shared_memory() + {schedule.addresses[tile]} + {stage} * {schedule.sizes[tile]}"
                )
            yield
