"""Writes how the blocks of a team that is not a cluster meet in L2."""

from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.gpus import costs_of
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.maps.emit import generate_map
from recurro.engines.cuda.recurrence.emit.cells import Cells
from recurro.engines.cuda.recurrence.emit.replicas import Replicas
from recurro.engines.cuda.recurrence.emit.teams import BlockTeam, Message
from recurro.engines.cuda.recurrence.schedule.schedule import WARP, WORD_BYTES
from recurro.engines.cuda.recurrence.schedule.slots import Replica
from recurro.engines.cuda.recurrence.schedule.split import collected_operand
from recurro.ir.dims import Dim, bounds
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map, Stage, Store
from recurro.lower.offsets import flat
from recurro.lower.scalar import Buffer, Number, choose, extent, new_axis

#: `EMPTY` of exchange.cuh.
_EMPTY = 2**32 - 1
#: Steps take turns at a ring of mailboxes. A thread that posts also empties its place in the one of `_LAG`
#: steps ago, which all have collected by then. Within half a ring it has a fence, and it posts again before
#: that mailbox's turn comes. So whoever has seen that post finds no old mail there.
_LAG = 2
#: A fence costs most of a short step, which so gets as long a ring as these bytes for each block allow.
_RINGS, _RING_BYTES = (8, 16, 32, 64, 128), 1 << 15


class GridTeam(BlockTeam):
    """A team whose blocks post to mailboxes in global memory, and copy those to their replicas.

    The mailboxes lie as [item][step][readers][tile].
    """

    _sends_chunks = True

    def __init__(self, cells: Cells, replicas: Replicas, context: CudaContext) -> None:
        super().__init__(cells, replicas, context)
        stages = [stage for stage in self._kernel.stages if stage not in self._slots.replicated]
        self._posting = [stage for stage in stages if self._remote(stage)]
        sizes = {x: self._schedule.replica_bytes(x) for stage in self._posting for x in self._remote(stage)}
        each = self._schedule.tiles * sum(size / self._readers(replica) for replica, size in sizes.items())
        longest = 0 if self._schedule.looks_ahead else 2 * bounds(extent(self._kernel.time))[1]
        self._ring = max((n for n in _RINGS if n <= longest and n * each <= _RING_BYTES), default=_RINGS[0])
        self._mailboxes = {x: Buffer(DType.U32, self._count(x) * (size // 4)) for x, size in sizes.items()}

    def jobs_before(self) -> list[Job]:
        """Empties the mailboxes, but for their padding, which no block will post."""
        jobs: list[Job] = []
        for replica, buffer in self._mailboxes.items():
            schedule, box = self._schedule, new_axis("box", self._count(replica))
            rows, pitch = schedule.rows, schedule.pitch(replica)
            unit: Dim
            if replica.kind in ("totals", "shares"):
                axes = (box, new_axis("unit", pitch), new_axis("row", rows))
                unit = axes[1].dim
            elif schedule.is_in_words(replica):
                run = WORD_BYTES // replica.dtype.itemsize
                axes = (box, new_axis("word", pitch // run), new_axis("part", rows * WORD_BYTES // 4))
                unit = axes[1].dim * run + (0 if self._is_chunked(replica) else axes[2].dim % run)
            else:
                axes = (box, new_axis("row", rows), new_axis("unit", pitch))
                unit = axes[2].dim
            empty, zero = Number(_EMPTY, DType.U32), Number(0, DType.U32)
            value = choose([schedule.width(replica) - 1 - unit], empty, zero)
            jobs.append(generate_map(Map(axes, (Store(buffer, flat(axes), value),)), self._context))
        return jobs

    def words_sent(self, replica: Replica) -> Dim:
        """A mailbox is collected whole, so one for a width that is not fixed is filled with zeros."""
        return -(-self._schedule.width(replica) * replica.dtype.itemsize // WORD_BYTES)

    def before(self, stage: Stage, tile: str, step: str) -> None:
        if self._schedule.looks_ahead and stage in self._posting:
            with self._code.when(f"{tile} == {self._schedule.tiles - 1}"):
                self._look(stage, "0", step)

    def after(self, stage: Stage, tile: str, step: str) -> None:
        if stage is self._posting[0]:
            half = self._ring // 2
            self._code.line(f"if ({tile} == 0 && {step} % {half} == {half - 1}) fence();")

    def mail(self, stage: Stage, tile: str, step: str) -> str | None:
        replica = collected_operand(self._slots, self._schedule, stage)
        return self._mailbox(replica, "rank", tile, step, "0") if replica else None

    def pause(self, stage: Stage) -> None:
        if self._schedule.tiles == 1 and self._remote(stage):
            self._code.line("__syncthreads();")
            self._code.line(f"pause({self._pause_cycles(stage)});")

    def receive(self, stage: Stage, tile: str, step: str) -> None:
        code, schedule = self._code, self._schedule
        self.pause(stage)
        if self._is_collected_in_parts(stage):
            self._receive_in_parts(stage, step)
            return
        for sizes, arguments in self._deliveries(stage, tile, step):
            code.line(f"collect<{sizes}, {int(schedule.looks_ahead)}>(patience, {arguments});")
        code.line("__syncthreads();")
        if schedule.looks_ahead:
            with code.when(f"{tile} < {schedule.tiles - 1}"):
                self._look(stage, f"({tile} + 1)", step)

    def finish(self) -> None:
        """Writes a barrier, since the block's next item starts by clearing the replicas."""
        self._code.line("__syncthreads();")

    def _pause_cycles(self, stage: Stage) -> int:
        """The product of the input fills the pause, and so does asking for much mail."""
        schedule, gpu = self._schedule, costs_of(self._context.target)
        if not schedule.is_narrow:
            return gpu.mailbox_pause
        asking = sum(map(schedule.replica_bytes, self._remote(stage))) // gpu.asked_bytes
        return 0 if schedule.feeds else max(gpu.narrow_pause - asking, 0)

    def _is_collected_in_parts(self, stage: Stage) -> bool:
        """Whether the stage posts only operands of the next, whose warps split their depth."""
        schedule, slots = self._schedule, self._slots
        operands = {slots.operands[x] for x in slots.after(stage).products}
        are_operands = all(
            x in operands and x.kind == "whole" and self._is_chunked(x) for x in slots.filled[stage]
        )
        return are_operands and schedule.tiles == 1 and schedule.parts > 1

    def _receive_in_parts(self, stage: Stage, step: str) -> None:
        """Each part collects the depth that it multiplies, and starts while the others' is on its way."""
        code, schedule = self._code, self._schedule
        for replica in self._remote(stage):
            size = schedule.replica_bytes(replica) // schedule.parts
            to = f"shared + {self._replicas.start(replica, '0', f'{step} + 1')} + part * {size}"
            mailbox = self._mailbox(replica, "rank", "0", step, f"part * {size}")
            code.line(f"collect<{schedule.workers}, {size}, false>(patience, {to}, {mailbox}, worker);")
        # The barriers before these are those of `add_parts`.
        meeting = f"meet({1 + schedule.workers // WARP} + part, {schedule.workers});"
        code.line(meeting if schedule.workers > WARP else "__syncwarp();")

    def _collectors(self) -> int:
        """How many threads collect the mail."""
        return self._schedule.threads

    def _look(self, stage: Stage, tile: str, step: str) -> None:
        for sizes, arguments in self._deliveries(stage, tile, step):
            self._code.line(f"look_ahead<{sizes}>({arguments});")

    def _deliveries(self, stage: Stage, tile: str, step: str) -> list[tuple[str, str]]:
        """For each replica, the sizes and the arguments that the functions of exchange.cuh take."""
        return [
            (
                f"{self._collectors()}, {self._schedule.replica_bytes(replica)}",
                f"shared + {self._replicas.start(replica, tile, f'{step} + 1')}, "
                f"{self._mailbox(replica, 'rank', tile, step, '0')}, thread",
            )
            for replica in self._remote(stage)
        ]

    def deliver(self, stage: Stage, tile: str, step: str, message: Message) -> None:
        replica, (first, further) = message.replica, message.receiver or ("rank", "0")
        if self._schedule.is_local(replica):
            super().deliver(stage, tile, step, message)
            return
        tile = f"({further} * {self._schedule.tiles} + {tile})"
        now = self._mailbox(replica, first, tile, step, message.offset)
        old = self._mailbox(replica, first, tile, f"{step} + {self._ring - _LAG}", message.offset)
        has_unit = f"{message.offset} < {self._schedule.replica_bytes(replica)}"
        with self._code.when(*[has_unit] * (replica.kind == "whole"), f"{message.sharer} == 0"):
            self._code.line(f"post({now}, {message.value});")
            self._code.line(f"unpost({old}, {message.value});")

    def _readers(self, replica: Replica) -> int:
        """How many blocks collect the same mail."""
        return {"section": self._schedule.members, "shares": 1}.get(replica.kind, self._schedule.blocks)

    def _count(self, replica: Replica) -> Dim:
        of_step = self._schedule.blocks // self._readers(replica) * self._schedule.tiles
        return self.items * self._ring * of_step

    def _mailbox(self, replica: Replica, rank: str, tile: str, step: str, offset: str) -> str:
        """An address in a mailbox. The tile is added last, as a constant that takes no register."""
        schedule, readers = self._schedule, self._readers(replica)
        size = schedule.replica_bytes(replica)
        start = f"(char*){self._code.pointer(self._mailboxes[replica], stored=True)}"
        of_step = schedule.blocks // readers * schedule.tiles * size
        box = f"u32({step}) % {self._ring} * {of_step} + {rank} / {readers} * {schedule.tiles * size}"
        return f"({start} + i64(item) * {self._ring * of_step} + u32({box} + {offset}) + {tile} * {size})"
