"""Gives tasks to the threads of a team: the workers of a block, or its couriers."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TypeVar

from recurro.engines.cuda.block.copies import CopyWriter
from recurro.engines.cuda.block.kernels import MapWriter, OrderedWriter, PartialFoldWriter, TaskWriter
from recurro.engines.cuda.block.schedule import BlockSchedule
from recurro.engines.cuda.block.steps import Copy, PartialFold, is_in_order
from recurro.engines.cuda.block.tasks import Task
from recurro.engines.cuda.block.writer import BlockWriter
from recurro.engines.cuda.context import CudaContext
from recurro.lower.scalar import Buffer

_Writer = TypeVar("_Writer", bound=TaskWriter)


class TaskTeam:
    """Some neighbouring `threads`. Small tasks take them in turn, and so run side by side."""

    def __init__(
        self, code: BlockWriter, schedule: BlockSchedule, context: CudaContext, threads: range
    ) -> None:
        self.code, self.schedule, self._context, self._threads = code, schedule, context, threads
        #: How many of the threads have had a small task since they last met.
        self._busy = 0

    def writer(self, task: Task) -> TaskWriter:
        if isinstance(task.kernel, Copy | PartialFold):
            return self.made(CopyWriter if isinstance(task.kernel, Copy) else PartialFoldWriter, task)
        return self.made(OrderedWriter if is_in_order(task.kernel) else MapWriter, task)

    def made(self, kind: type[_Writer], task: Task) -> _Writer:
        threads, slot = task.spread.threads, None
        if threads < len(self._threads):
            is_bound = not (task.loads | task.stores).isdisjoint(self.schedule.registers)
            slot = 0 if is_bound else -(-self._busy // threads) % (len(self._threads) // threads)
            self._busy = (slot + 1) * threads
            slot += self._threads.start // threads
        return kind(self.code, task, self.schedule, self._context, slot)

    def meet(self, barrier: int, threads: int) -> None:
        self.code.line(f"meet({barrier}, {threads});")
        self._busy = 0

    @contextlib.contextmanager
    def in_rings(self, tiles: Iterable[Buffer], number: str) -> Iterator[None]:
        """Makes the names of these tiles stand for those that the pass of this number has."""
        schedule = self.schedule
        with self.code.block():
            for tile in tiles:
                within = f"u32({number}) % {schedule.rings[tile]} * {schedule.sizes[tile]}"
                self.code.point(tile, f"shared_memory() + {schedule.addresses[tile]} + {within}")
            yield
