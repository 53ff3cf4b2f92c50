"""Writes the kernel of a loop over items: its buffers, its barriers and its inner loops, around its tasks."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from recurro.engines.cuda.block.copies import CopyWriter
from recurro.engines.cuda.block.couriers import meet_couriers, write_couriers
from recurro.engines.cuda.block.masks import MaskBit
from recurro.engines.cuda.block.phases import copies_among, phases_of
from recurro.engines.cuda.block.schedule import BlockSchedule
from recurro.engines.cuda.block.spread import COPYING_THREADS
from recurro.engines.cuda.block.steps import most
from recurro.engines.cuda.block.tasks import Part, Passes, Task, tasks_in
from recurro.engines.cuda.block.teams import TaskTeam
from recurro.engines.cuda.block.writer import BlockWriter
from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.jobs import Generated
from recurro.engines.cuda.writer import type_name
from recurro.ir.dims import Dim, Symbol, minimum
from recurro.ir.dtype import DType
from recurro.lower.kernels import Loop, accesses_of
from recurro.lower.offsets import calls_on
from recurro.lower.scalar import Buffer, extent, walk
from recurro.runtime.cuda.commands import Geometry

#: With more blocks than this on a processor, some compute while the others wait for their copies.
_FEW_RESIDENT = 2


def generate_blocks(items: Loop, schedule: BlockSchedule, context: CudaContext) -> Generated:
    return _KernelWriter(items, schedule, context).write()


class _KernelWriter:
    def __init__(self, items: Loop, schedule: BlockSchedule, context: CudaContext) -> None:
        self._items, self._schedule, self._context = items, schedule, context
        panels = {x: y.panel for x, y in schedule.layouts.items() if y.panel and x not in schedule.registers}
        self._code = BlockWriter(schedule.layouts, panels)
        grouped = (x for task in tasks_in(schedule.parts) for x in task.terms if x.by == "groups")
        #: What the tensor cores of groups read.
        self._grouped = {
            x.buffer for term in grouped for x in (term.left, term.right)
        } & schedule.addresses.keys()
        self._workers = TaskTeam(self._code, schedule, context, range(schedule.threads))
        self._threads = schedule.threads + COPYING_THREADS * bool(schedule.rings)
        self._at_once = context.target.processors * schedule.resident
        #: What copies that are under way store, and what else has been stored since the last fence.
        self._arriving, self._unpublished = set[Buffer](), set[Buffer]()

    def write(self) -> Generated:
        """With buffers in global memory there are only as many blocks as run at once, which take turns."""
        code, schedule, blocks = self._code, self._schedule, extent(self._items.counter)
        for buffer, address in schedule.addresses.items():
            code.point(buffer, f"shared_memory() + {address}")
        scalars = walk(x for task in tasks_in(schedule.parts) for x in task.kernel.scalars)
        for word in dict.fromkeys(word for x in scalars if isinstance(x, MaskBit) for word in x.words):
            code.remember(word, code.let("u32", f"fetched({code.address(word.buffer, word.offset)})"))
        if schedule.spilled:
            self._spill(fewer := minimum(blocks, self._at_once))
            with code.loop("item", blocks, "blockIdx.x", "gridDim.x") as item:
                self._item(item)
                self._workers.meet(0, self._threads)
            blocks = fewer
        else:
            self._item("blockIdx.x")
        geometry = Geometry(self._threads, schedule.shared_bytes)
        headers = ["block", *["groups"] * bool(self._grouped)]
        return code.finish("block", headers, geometry, blocks, self._note(), schedule.resident)

    def _note(self) -> str:
        schedule = self._schedule
        spilled = sum(schedule.sizes[buffer] for buffer in schedule.spilled)
        note = f"{self._threads} threads for each, with {schedule.shared_bytes >> 10} KiB of shared memory"
        return f"{note} and {spilled >> 10} KiB in global memory" if spilled else note

    def _spill(self, blocks: Dim) -> None:
        """The pointer is pinned, so that the compiler does not think that no other thread uses it."""
        code, sizes, spilled = self._code, self._schedule.sizes, self._schedule.spilled
        each, start = sum(sizes[buffer] for buffer in spilled), 0
        memory = code.pointer(Buffer(DType.U8, each * blocks), stored=True)
        own = code.let("auto", f"pinned((const u8*){memory} + i64(blockIdx.x) * {each})")
        for buffer in spilled:
            code.point(buffer, f"{own} + {start}")
            start += sizes[buffer]

    def _item(self, number: str) -> None:
        code, schedule, parts = self._code, self._schedule, self._schedule.parts
        if not schedule.rings:
            with self._in_item(number):
                self._parts(parts, (), number)
            return
        couriers = TaskTeam(code, schedule, self._context, range(schedule.threads, self._threads))
        with self._in_item(number):
            with code.when(f"threadIdx.x >= {schedule.threads}"):
                for part in parts:
                    if isinstance(part, Passes) and part.rings:
                        write_couriers(couriers, part)
            with code.block("else"):
                self._parts(parts, ())

    @contextlib.contextmanager
    def _in_item(self, number: str, *, if_any: bool = False) -> Iterator[None]:
        with self._code.in_pass(self._items, number, if_any=if_any):
            assert self._items.chunk is not None
            first = self._items.chunk.first
            self._code.bind_digits(first, _divisors(first, self._schedule.parts), number)
            yield

    def _prefetch(self, number: str) -> None:
        """Asks for what the block that will take this one's place copies first."""
        if self._schedule.resident <= _FEW_RESIDENT:
            with self._in_item(f"{number} + {self._at_once}", if_any=True):
                for task in copies_among(self._schedule.parts, self._schedule.layouts, inward=True):
                    self._workers.made(CopyWriter, task).prefetch()

    def _parts(self, parts: Sequence[Part], declared: Collection[Buffer], item: str | None = None) -> None:
        """Given the number of the `item`, it prefetches for a later one before its first barrier."""
        known = self._declare(parts, declared)
        for n, phase in enumerate(phases_of(parts)):
            if n == 1 and item is not None:
                self._prefetch(item)
            if n:
                self._meet(phase)
            if phase and isinstance(phase[0], Passes):
                self._passes(phase[0], known)
            else:
                for task in tasks_in(phase):
                    (writer := self._workers.writer(task)).write()
                    is_direct = isinstance(writer, CopyWriter) and writer.is_direct
                    (self._arriving if is_direct else self._unpublished).update(task.stores)

    def _declare(self, parts: Sequence[Part], declared: Collection[Buffer]) -> set[Buffer]:
        """A buffer in registers is declared inside a loop if it can be, so that no pass hands it on."""
        users = Counter(x for part in parts for x in part.loads | part.stores)
        touched = {x for part in parts for x in part.stores if isinstance(part, Task) or users[x] > 1}
        new = {x: n for x, n in self._schedule.registers.items() if x in touched and x not in declared}
        for buffer, count in new.items():
            self._code.line(f"alignas(16) {type_name(buffer.dtype)} {self._code.own[buffer]}[{count}];")
        return {*declared, *new}

    def _meet(self, following: Sequence[Part]) -> None:
        """It waits for the copies that are under way only if the `following` parts need one."""
        if any(part.loads & self._arriving for part in following):
            self._code.line("commit_copies(), wait_for_copies();")
            self._unpublished, self._arriving = self._unpublished | self._arriving, set()
        self._publish()
        self._workers.meet(1, self._schedule.threads)

    def _publish(self) -> None:
        """Shows the tensor cores of groups what has been stored, or what the couriers have handed over."""
        if self._grouped & self._unpublished:
            self._code.line("publish_to_groups();")
        self._unpublished.clear()

    def _passes(self, passes: Passes, declared: Collection[Buffer]) -> None:
        code, rings = self._code, passes.rings
        with code.loop("pass", extent(passes.loop.counter)) as number:
            self._unpublished |= passes.stores
            if rings:
                meet_couriers(self._workers)
                if any(x.by == "groups" for task in tasks_in(phases_of(passes.parts)[0]) for x in task.terms):
                    self._publish()
            else:
                self._meet(())
            with code.in_pass(passes.loop, number), self._workers.in_rings(rings, number):
                self._parts(passes.parts, declared)
        self._unpublished |= passes.stores
        if rings:
            meet_couriers(self._workers)


def _divisors(item: Symbol, parts: Sequence[Part]) -> list[Dim]:
    """What the offsets divide the number of an item by, as far as each divides the next."""
    offsets = (x.offset for task in tasks_in(parts) for x in accesses_of(task.kernel))
    found = {x.right: None for x in calls_on(offsets, [item]) if x.function == "div" and x.left == item.dim}
    divisors: list[Dim] = []
    for divisor in sorted(found, key=most):
        if not divisors or divisor % divisors[-1] == 0:
            divisors.append(divisor)
    return divisors
