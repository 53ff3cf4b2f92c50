"""Writes a team that meets in L2, and has warps of its own to collect the mail."""

import contextlib
from collections.abc import Iterator

from recurro.engines.cuda.gpus import costs_of
from recurro.engines.cuda.recurrence.emit.mailboxes import GridTeam
from recurro.engines.cuda.recurrence.schedule.layout import BARRIER_PAIR_BYTES
from recurro.engines.cuda.recurrence.schedule.schedule import (
    COURIER_REGISTERS,
    GROUP_THREADS,
    WARP,
    WORKER_REGISTERS,
)
from recurro.lower.kernels import Product, Stage


class CourierTeam(GridTeam):
    """A grid's team whose blocks have couriers: a group of warps that fetches one tile's mail while the
    others multiply the next.

    Each stage and tile has two barriers. The first says that the block has posted, and the second that the
    team's mail has come. Both kinds of thread pass the block's barriers at the start and the end of an item.
    """

    def start(self) -> None:
        with self._each_pair() as pair:
            self._code.line(f"start_pair({pair}, {self._schedule.threads // WARP}, {GROUP_THREADS // WARP});")
        super().start()
        if self._schedule.is_split:
            self._code.line("__syncthreads();")

    def mail(self, stage: Stage, tile: str, step: str) -> None:
        return None

    def after(self, stage: Stage, tile: str, step: str) -> None:
        if stage in self._posting:
            self._code.line(f"signal({self._barriers(stage, tile)}, 0);")
        super().after(stage, tile, step)

    def receive(self, stage: Stage, tile: str, step: str) -> None:
        self._code.line(f"wait_for_signal(patience, {self._barriers(stage, tile)}, 1, {step});")

    def finish(self) -> None:
        super().finish()
        with self._each_pair() as pair:
            self._code.line(f"drop_pair({pair});")

    @contextlib.contextmanager
    def in_couriers(self) -> Iterator[None]:
        """Opens the code of the couriers. What follows it is for the other threads."""
        code, schedule = self._code, self._schedule
        with code.block(f"if (__shfl_sync(ALL_LANES, threadIdx.x, 0) >= {schedule.threads})"):
            if schedule.yields_registers:
                code.line(f"keep_registers<{COURIER_REGISTERS}>();")
            code.line(f"const u32 thread = threadIdx.x % {GROUP_THREADS};")
            yield
            code.line("return;")
        if schedule.yields_registers:
            code.line(f"take_registers<{WORKER_REGISTERS}>();")

    def collect_all(self) -> None:
        """Writes the couriers' work for one item."""
        code = self._code
        code.line("__syncthreads(), __syncthreads();")
        if self._schedule.is_split:
            for product in self._kernel.stages[0].products:
                with self._cells.tiles() as tile:
                    self._split(product, tile, "0")
            code.line("__syncthreads();")
        with code.loop("step", self._cells.last.dim + 1) as step:
            for stage in self._posting:
                with self._cells.tiles() as tile:
                    self._collect(stage, tile, step)
        code.line("__syncthreads();")

    def _collect(self, stage: Stage, tile: str, step: str) -> None:
        code, barriers = self._code, self._barriers(stage, tile)
        pause = costs_of(self._context.target).courier_pause
        code.line(f"if (wait_for_signal(patience, {barriers}, 0, {step})) pause({pause});")
        if mail := super().mail(stage, tile, step):
            self._split(self._slots.after(stage).products[0], tile, f"{step} + 1", "patience", mail, "true")
        else:
            for sizes, arguments in self._deliveries(stage, tile, step):
                code.line(f"collect<{sizes}, false, 8>(patience, {arguments});")
        code.line(f"signal({barriers}, 1);")

    def _split(self, product: Product, tile: str, version: str, *mail: str) -> None:
        replica = f"shared + {self._replicas.start(self._slots.operands[product], tile, version)}"
        fill = f"{self._replicas.split_tile(product, tile, version)}.fill<{GROUP_THREADS}>"
        self._code.line(f"{fill}({', '.join([replica, 'thread', *mail])});")

    def _collectors(self) -> int:
        return GROUP_THREADS

    @contextlib.contextmanager
    def _each_pair(self) -> Iterator[str]:
        schedule = self._schedule
        with self._code.loop("b", len(self._kernel.stages) * schedule.tiles, "thread", schedule.threads) as n:
            yield f"shared + {self._layout.barriers} + {n} * {BARRIER_PAIR_BYTES}"
