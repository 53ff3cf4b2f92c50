"""Writes how the blocks of a team fill each other's replicas, and wait for them.

The text uses the emitter's variables `shared`, `item`, `rank`, `thread`, `worker`, `sharer` and `patience`.
"""

from typing import NamedTuple

from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.recurrence.emit.cells import Cells, Pass
from recurro.engines.cuda.recurrence.emit.replicas import Replicas
from recurro.engines.cuda.recurrence.schedule.layout import BARRIER_PAIR_BYTES
from recurro.engines.cuda.recurrence.schedule.schedule import WARP, WORD_BYTES
from recurro.engines.cuda.recurrence.schedule.slots import CHUNK, Replica, Terms, pieces_of, width_of
from recurro.engines.cuda.scalars import combiner
from recurro.engines.cuda.writer import literal, type_name
from recurro.ir.dims import Dim, ceil_divide, total
from recurro.lower.kernels import Stage, Write
from recurro.lower.scalar import extent, position
from recurro.ops.primitives.reductions import identity

#: A barrier that `add_parts` leaves free, for the threads of a block's first part.
_WORKERS_BARRIER = 15


class Message(NamedTuple):
    """A value for the place `offset` in a tile. `sharers` threads have it, and this is number `sharer`.

    It goes to all the blocks that have the same replica, unless it is for one: the block of rank
    `receiver[0]` plus `receiver[1]`. The second is known to the compiler.
    """

    replica: Replica
    offset: str
    value: str
    sharers: int
    sharer: str
    receiver: tuple[str, str] | None = None


def _lanes_sharing(rows: int) -> tuple[int, str]:
    """The lanes that have the same message if a warp has one for each row, and this one's number."""
    return WARP // rows, f"thread % {WARP} / {rows}"


class BlockTeam:
    """A team whose blocks need nothing from each other, and the base of those that do exchange values."""

    #: Whether a replica of 16 or 8 bits is sent a chunk at a time.
    _sends_chunks = False

    def __init__(self, cells: Cells, replicas: Replicas, context: CudaContext) -> None:
        self._code, self._kernel, self._cells, self._replicas = cells.code, cells.kernel, cells, replicas
        self._slots, self._schedule, self._layout = replicas.slots, replicas.schedule, replicas.layout
        self._context = context
        self._routes: dict[tuple[Write, Replica], str] = {}
        self._words: dict[Stage, str] = {}
        groups, rows = extent(self._kernel.group), extent(self._kernel.row)
        #: How many times a team's work has to be done.
        self.items = groups * ceil_divide(rows, self._schedule.team_rows)

    def jobs_before(self) -> list[Job]:
        return []

    def declare(self) -> None:
        sent = (x for replicas in self._slots.filled.values() for x in replicas)
        for size in {x.dtype.itemsize for x in sent if self._is_chunked(x)}:
            arguments = f"{self._layout.chunks}, {self._sent_row()}"
            self._code.line(f"const Gatherer<{self._schedule.rows}, {size}> gatherer({arguments});")

    def find_routes(self, stage: Stage) -> None:
        """Works out once where in a tile a thread's messages go. With no unit, that is past its end."""
        code, schedule = self._code, self._schedule
        for write, replica in self._slots.sent[stage]:
            route = code.array("u32", "route", schedule.passes(width_of(stage.unit)), schedule.cells)
            self._routes[write, replica] = route
            with self._cells.all(stage.unit, "0") as (at, cell):
                unit, row = at.unit, cell.row
                if self._is_chunked(replica):
                    unit, row = f"{unit} / {CHUNK} * {CHUNK}", self._sent_row()
                with code.block():
                    offset = self._route(stage, write, replica, at, row, unit)
                    code.line(f"{route}[{at.number}][{cell.number}] = kept({offset});")

    def _route(self, stage: Stage, write: Write, replica: Replica, at: Pass, row: str, unit: str) -> str:
        code, schedule = self._code, self._schedule
        if replica.kind == "totals":
            warp = f"({at.number} * {schedule.blocks} + rank) * {schedule.workers // WARP} + worker / {WARP}"
            return self._replicas.offset(replica, row, warp)
        if replica.kind == "section":
            pieces, first = pieces_of(self._slots.kernel, replica.slot), write.unit - position(stage.unit)
            assert pieces is not None and isinstance(first, int)
            units = schedule.members * schedule.units
            return self._replicas.offset(replica, row, f"({pieces.index(first) * units} + {unit} % {units})")
        code.bind(stage.unit, f"least<u32>({unit}, {stage.unit.high})")
        offset = self._replicas.offset(replica, row, code.index(write.unit))
        # Neighbouring units stay neighbours in the sink, so that they share a packet.
        place = f"({unit} + ({row}) * {CHUNK}) * {replica.dtype.itemsize}"
        if self._is_chunked(replica):
            place = "0" if schedule.sends_in_bulk else f"thread * {CHUNK * replica.dtype.itemsize}"
        sink = f"{schedule.replica_bytes(replica)} + {place} % {self._layout.sink_bytes}"
        return f"{unit} <= {stage.unit.high} ? {offset} : {sink}"

    def start(self) -> None:
        """Writes the barrier that follows the setting of the replicas' initial values."""
        self._code.line("__syncthreads();")

    def send(self, stage: Stage, at: Pass, step: str, write: Write, replica: Replica, values: str) -> None:
        """Sends the results of a write to a replica. `values` is an array with an element for each cell."""
        schedule, ctype = self._schedule, type_name(replica.dtype)
        routes, cells = f"{self._routes[write, replica]}[{at.number}]", range(schedule.cells)
        sharing, texts = (schedule.sharers, "sharer"), [f"{values}[{n}]" for n in cells]
        if replica.kind != "whole" or self._is_chunked(replica):
            slot, wide = replica.slot, replica.dtype.computed_as
            nothing = literal(identity(slot.function, wide) if isinstance(slot, Terms) else 0, wide)
            texts = [f"{at.unit} <= {stage.unit.high} ? {type_name(wide)}({x}) : {nothing}" for x in texts]
        if isinstance(replica.slot, Terms):
            sharing = _lanes_sharing(schedule.rows // schedule.cells)
            combine = combiner(replica.slot.function, replica.dtype)
            texts = [f"combine_across<{WARP}, {schedule.lanes}>({x}, {combine})" for x in texts]
        texts = [self._replicas.converted(replica, x) for x in texts]
        if self._is_chunked(replica):
            self._send_chunks(stage, at, step, write, replica, self._code.values(ctype, "own", texts))
            return
        for n, value in enumerate([self._code.let(ctype, x) for x in texts]):
            self.deliver(stage, at.tile, step, Message(replica, f"{routes}[{n}]", value, *sharing))

    def _send_chunks(
        self, stage: Stage, at: Pass, step: str, write: Write, replica: Replica, cells: str
    ) -> None:
        route = f"{self._routes[write, replica]}[{at.number}][0]"
        chunk = self._code.let("auto", f"gatherer.gather(shared, {cells})")
        self.deliver(
            stage, at.tile, step, Message(replica, route, chunk, *_lanes_sharing(self._schedule.rows))
        )

    def send_share(self, stage: Stage, tile: str, step: str, section: str, gate: int, share: str) -> None:
        """Sends a share of a sum to the block of that section which has this block's place in it."""
        replica, schedule, members = self._slots.shares[stage], self._schedule, self._schedule.members
        offset = self._replicas.share(replica, f"rank / {members}", str(gate))
        first = f"(part * {schedule.blocks // schedule.parts} + rank % {members})"
        receiver = (first, f"{section} * {members}")
        message = Message(replica, offset, share, schedule.sharers, "sharer", receiver)
        self.deliver(stage, tile, step, message)

    def words_sent(self, replica: Replica) -> Dim:
        """The words in which a row stage sends each row of a replica. They end in zeros."""
        return ceil_divide(replica.slot.width * replica.dtype.itemsize, WORD_BYTES)

    def expect(self, stage: Stage, tile: str, step: str) -> None:
        """Writes what a block does once for all that a stage sends for a tile."""

    def before(self, stage: Stage, tile: str, step: str) -> None:
        """Writes what the team does between a stage's wait and its work."""

    def after(self, stage: Stage, tile: str, step: str) -> None:
        """Writes what the team does after a stage's work."""

    def receive(self, stage: Stage, tile: str, step: str) -> None:
        """Waits for what the whole team sent."""
        self._code.line("__syncthreads();")

    def mail(self, stage: Stage, tile: str, step: str) -> str | None:
        """The mailbox with all that a stage sent, if the next stage's product collects that for itself."""
        return None

    def pause(self, stage: Stage) -> None:
        """Writes what comes before the first look at what a stage sent."""

    def finish(self) -> None:
        pass

    def _sent_row(self) -> str:
        """The row from which a lane sends chunks. Neighbouring lanes send to neighbouring places."""
        place = "0" if self._schedule.sends_in_bulk else f"(worker % {self._schedule.rows})"
        return (
            f"({place} / 8 * 8 + {place} % 8 / 2 + {place} % 2 * 4)" if self._schedule.is_grouped else place
        )

    def _is_chunked(self, replica: Replica) -> bool:
        return self._sends_chunks and replica.dtype.itemsize <= 2 and not self._schedule.is_local(replica)

    def _remote(self, stage: Stage) -> list[Replica]:
        return [replica for replica in self._slots.filled[stage] if not self._schedule.is_local(replica)]

    def deliver(self, stage: Stage, tile: str, step: str, message: Message) -> None:
        self._code.line(f"put({self._place(message, tile, step)}, {message.value});")

    def _place(self, message: Message, tile: str, step: str) -> str:
        return f"shared + {self._replicas.start(message.replica, tile, f'{step} + 1')} + {message.offset}"

    def _barriers(self, stage: Stage, tile: str) -> str:
        first = self._kernel.stages.index(stage) * self._schedule.tiles
        return f"shared + {self._layout.barriers} + ({first} + {tile}) * {BARRIER_PAIR_BYTES}"


class ClusterTeam(BlockTeam):
    """A team that is a cluster, whose blocks store into each other's shared memory.

    A barrier in each block counts the bytes. Threads with no unit send too, so a finished exchange means that
    every warp of the team has come that far.
    """

    _sends_chunks = True

    def find_routes(self, stage: Stage) -> None:
        """If the block gathers its results, each thread also gets one word of them to send on."""
        super().find_routes(stage)
        if not self._gathers(stage):
            return
        code, schedule, ((write, replica),) = self._code, self._schedule, self._slots.sent[stage]
        self._words[stage] = route = code.array("u32", "route", schedule.passes(width_of(stage.unit)))
        with self._cells.passes(stage.unit, "0") as at:
            first, words = f"{at.unit} - worker / {schedule.lanes}", schedule.units // 4
            row, unit = f"worker / {words} % {schedule.rows}", f"({first} + worker % {words} * 4)"
            offset = self._route(stage, write, replica, at, row, unit)
            code.line(f"{route}[{at.number}] = kept({offset});")

    def send(self, stage: Stage, at: Pass, step: str, write: Write, replica: Replica, values: str) -> None:
        """A packet holds only neighbours from one warp. So a block may gather them in its own replica."""
        if not self._gathers(stage):
            super().send(stage, at, step, write, replica, values)
            return
        code, schedule, routes = self._code, self._schedule, f"{self._routes[write, replica]}[{at.number}]"
        for n in range(schedule.cells):
            own = Message(replica, f"{routes}[{n}]", f"f32({values}[{n}])", 1, "0")
            super().deliver(stage, at.tile, step, own)
        code.line(f"meet({_WORKERS_BARRIER}, {schedule.workers});")
        words = schedule.rows * schedule.units // 4
        word = Message(
            replica, f"{self._words[stage]}[{at.number}]", "", schedule.workers // words, f"worker / {words}"
        )
        value = code.let("Word", f"*(const Word*)({self._place(word, at.tile, step)})")
        self.deliver(stage, at.tile, step, word._replace(value=value))

    def _gathers(self, stage: Stage) -> bool:
        return self._schedule.gathers and self._slots.can_gather(stage)

    def start(self) -> None:
        barriers = 2 * len(self._kernel.stages) * self._schedule.tiles
        with self._code.loop("b", barriers, "threadIdx.x", self._schedule.threads) as n:
            self._code.line(f"barrier_init(shared_address(shared) + {self._layout.barriers} + {n} * 8);")
        if self._schedule.sends_in_bulk:
            self._code.line("publish_to_groups();")
        self._code.line("meet_cluster();")

    def expect(self, stage: Stage, tile: str, step: str) -> None:
        schedule, replicas = self._schedule, self._remote(stage)
        if stage in self._slots.by_row:
            size = WORD_BYTES * total(map(self.words_sent, replicas))
        else:
            size = sum(schedule.width(x) * x.dtype.itemsize for x in replicas if x.kind != "whole")
            units = schedule.passes(width_of(stage.unit)) * schedule.blocks * schedule.units
            size += sum(units * x.dtype.itemsize for _, x in self._slots.sent[stage] if x.kind == "whole")
        if replicas:
            barrier, count = f"barrier_of({self._barriers(stage, tile)}, {step})", size * schedule.rows
            self._code.line(f"if (thread == 0) barrier_expect({barrier}, {self._code.index(count)});")

    def receive(self, stage: Stage, tile: str, step: str) -> None:
        # A row stage that sends has a barrier of its own.
        is_met = stage in self._slots.by_row and self._remote(stage)
        if self._remote(stage) != self._slots.filled[stage] and not is_met:
            super().receive(stage, tile, step)
        if self._remote(stage):
            self._code.line(f"wait_for_cluster(patience, {self._barriers(stage, tile)}, {step});")

    def finish(self) -> None:
        self._code.line("meet_cluster();")

    def deliver(self, stage: Stage, tile: str, step: str, message: Message) -> None:
        if self._schedule.is_local(message.replica):
            super().deliver(stage, tile, step, message)
            return
        place = self._place(message, tile, step)
        arguments = f"{place}, {message.value}, barrier_of({self._barriers(stage, tile)}, {step})"
        if message.receiver is None:
            sizes = f"{self._schedule.blocks}, {message.sharers}"
            self._code.line(f"send_to_cluster<{sizes}>({arguments}, {message.sharer});")
        else:
            receiver = " + ".join(message.receiver)
            self._code.line(f"send_to_block({arguments}, {receiver}, {message.sharer} == 0);")

    def _send_chunks(
        self, stage: Stage, at: Pass, step: str, write: Write, replica: Replica, cells: str
    ) -> None:
        schedule, size = self._schedule, self._schedule.rows * WORD_BYTES
        if not schedule.sends_in_bulk:
            super()._send_chunks(stage, at, step, write, replica, cells)
            return
        turn = f"(u32({step}) % 2 * {schedule.tiles} + {at.tile})"
        box = f"({turn} * {schedule.workers // WARP} + worker / {WARP})"
        outbox = f"shared + {self._layout.outboxes[write]} + {box} * {size}"
        start = self._replicas.start(replica, at.tile, f"{step} + 1")
        to = f"shared + {start} + {self._routes[write, replica]}[0][0]"
        barrier = f"barrier_of({self._barriers(stage, at.tile)}, {step})"
        self._code.line(f"send_in_bulk<{schedule.blocks}>({to}, {outbox}, {cells}, {barrier});")
