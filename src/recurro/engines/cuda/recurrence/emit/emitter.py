"""Writes the persistent kernel of a recurrence, as its schedule says."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.packing import zero
from recurro.engines.cuda.recurrence.emit.cells import CellNames, Cells, Pass
from recurro.engines.cuda.recurrence.emit.couriers import CourierTeam
from recurro.engines.cuda.recurrence.emit.feeds import Feeders
from recurro.engines.cuda.recurrence.emit.mailboxes import GridTeam
from recurro.engines.cuda.recurrence.emit.multiplier import ProductWriter
from recurro.engines.cuda.recurrence.emit.replicas import Replicas
from recurro.engines.cuda.recurrence.emit.rows import RowWriter
from recurro.engines.cuda.recurrence.emit.teams import BlockTeam, ClusterTeam
from recurro.engines.cuda.recurrence.emit.traffic import Traffic
from recurro.engines.cuda.recurrence.schedule.layout import SharedLayout
from recurro.engines.cuda.recurrence.schedule.phases import phases_of
from recurro.engines.cuda.recurrence.schedule.prefetch import unrounded
from recurro.engines.cuda.recurrence.schedule.row_stage import RowStage
from recurro.engines.cuda.recurrence.schedule.schedule import (
    GROUP_THREADS,
    WARP,
    GpuSchedule,
)
from recurro.engines.cuda.recurrence.schedule.slots import (
    Register,
    Replica,
    Terms,
    own_axis,
    width_of,
)
from recurro.engines.cuda.scalars import Scalars, combiner
from recurro.engines.cuda.writer import CudaWriter, index_type, literal, type_name
from recurro.ir.dims import Symbol, minimum
from recurro.lower.kernels import Recurrence, Stage, sums_of
from recurro.lower.scalar import Fold, Read, Rewriter, Scalar, Slot, extent, walk
from recurro.lower.views import converted
from recurro.ops.primitives.reductions import identity
from recurro.runtime.cuda.commands import Geometry

_TEAMS = {"block": BlockTeam, "cluster": ClusterTeam, "grid": GridTeam}


def generate_recurrence(kernel: Recurrence, schedule: GpuSchedule, context: CudaContext) -> list[Job]:
    """The jobs that pack a recurrence's weights and empty its mailboxes, and then its persistent kernel."""
    return _Emitter(kernel, schedule, context).generate()


class _Emitter:
    def __init__(self, kernel: Recurrence, schedule: GpuSchedule, context: CudaContext) -> None:
        self.slots = schedule.slots_of(kernel)
        self.kernel, self.schedule, self.context = self.slots.kernel, schedule, context
        self.code = CudaWriter()
        self.layout = SharedLayout(self.slots, schedule)
        self.last = Symbol("last", 0, kernel.time.high)
        self.cells = Cells(self.code, self.kernel, schedule, self.last)
        self.replicas = Replicas(self.slots, schedule, self.layout)
        self.multiplier = ProductWriter(self.code, self.replicas)
        kind = CourierTeam if schedule.has_couriers else _TEAMS[schedule.exchange]
        self.team = kind(self.cells, self.replicas, context)
        namespaces = context.recurrence_namespaces(schedule.cores)
        self.scalars = Scalars(self.code, context.checks, namespaces=namespaces)
        #: The arrays of the registers: those that a step writes, and those that it finds.
        self.written: dict[Register, str] = {}
        self.carried: dict[Register, str] = {}
        self.feeders = Feeders(self.cells, self.replicas)
        self.traffic = Traffic(self.cells, self.scalars)
        self.rows = RowWriter(self.cells, self.replicas, self.team, self.scalars)

    def generate(self) -> list[Job]:
        code, schedule = self.code, self.schedule
        jobs = self.team.jobs_before()
        code.line(f"const u32 rank = blockIdx.x % {schedule.blocks};")
        code.line("Patience patience{fault};")
        code.line("char* const shared = at_shared(kept(shared_address(shared_memory())));")
        if isinstance(self.team, CourierTeam):
            self._run_couriers(self.team)
        self._declare_thread()
        with self._each_item():
            jobs += self.multiplier.load_weights(self.context)
            stops_early = self._find_last_step()
            self._start_registers()
            for stage in self.slots.spread:
                self.team.find_routes(stage)
            self.traffic.start(self.slots.spread)
            self._start_replicas()
            self.team.start()
            self._run_steps()
            self._store_finals()
            self.team.finish()
            if schedule.exchange == "grid":
                self.feeders.finish()
            if stops_early:
                self._store_zeros()

        is_grid = schedule.exchange == "grid"
        resident = self.context.target.processors // schedule.blocks
        teams = minimum(self.team.items, resident) if is_grid else self.team.items
        cluster = schedule.blocks if schedule.exchange == "cluster" else 1
        threads = schedule.threads + GROUP_THREADS * schedule.has_couriers
        geometry = Geometry(threads, self.layout.shared_bytes, cluster, is_grid, urgent=True)
        headers = ["split_products" if schedule.is_split else "products", "exchange"]
        headers += ["group_products"] * schedule.is_grouped + ["feeds"] * schedule.feeds
        return [*jobs, code.finish("recurrence", headers, geometry, teams * schedule.blocks, str(schedule))]

    def _run_couriers(self, team: CourierTeam) -> None:
        """Writes all that the couriers do. They pass the same barriers of the block as its other threads."""
        with team.in_couriers(), self._each_item():
            self._find_last_step()
            team.collect_all()

    def _run_steps(self) -> None:
        code, (phases, tail) = self.code, phases_of(self.slots, self.schedule)

        def finish(tile: str, step: str) -> None:
            self.cells.bind_time(step)
            self._get_ready(tail, tile, step)
            self._run_stages(tail, tile, step)

        # Unrolled, a step that begins by using its inputs would wait for the next step's as well.
        is_unrolled = self.schedule.is_quick or any(stage.products for stage in self.kernel.stages[:1])
        unroll = self.schedule.unrolled_steps if is_unrolled else 1
        with code.loop("step", self.last.dim + 1, unroll=unroll) as step:
            self.cells.bind_time(step)
            for phase in phases:
                with self.cells.tiles() as tile:
                    self._get_ready(phase, tile, step)
                    if tail and phase is phases[0]:
                        with code.when(f"{step} > 0"):
                            finish(tile, f"({step} - 1)")
                        self._advance_carries(tile)
                    self._run_stages(phase, tile, step)
                    self.feeders.copy_next(phase, tile, step)
                    if not tail and phase is phases[-1]:
                        self._advance_carries(tile)
        if tail:
            with self.cells.tiles() as tile:
                finish(tile, code.index(self.last.dim))
                self._advance_carries(tile)

    def _get_ready(self, phase: list[Stage], tile: str, step: str) -> None:
        for stage in phase:
            self.traffic.before(stage, tile, step)

    def _run_stages(self, phase: list[Stage], tile: str, step: str) -> None:
        """Writes the stages of a phase. Their stores come last, since the team waits for what they send."""
        for stage in phase:
            n = self.kernel.stages.index(stage)
            self.feeders.wait(stage, tile, step)
            self.multiplier.before_wait(stage, tile, step)
            if stage not in self.slots.replicated:
                self.team.expect(stage, tile, step)
            sender, sent, has_sent = self.kernel.stages[n - 1], step if n else f"({step} - 1)", f"{step} > 0"
            mail = self.team.mail(sender, tile, sent)
            with self.code.when(*[has_sent] * (n == 0)):
                if mail:
                    self.team.pause(sender)
                else:
                    self._receive(sender, tile, sent)
            self.team.before(stage, tile, step)
            self.multiplier.after_wait(stage, ["patience", mail, "true" if n else has_sent] if mail else [])
            self._run_stage(stage, tile, step)
            self.team.after(stage, tile, step)
        self.code.line("__syncwarp();")  # It keeps the compiler from putting what follows first.
        for stage in phase:
            self.traffic.after(stage, tile, step)
            if isinstance(stage, RowStage):
                self.rows.prefetch(stage, tile, step)

    def _declare_thread(self) -> None:
        code, schedule = self.code, self.schedule
        code.line("const u32 thread = kept(threadIdx.x);")
        code.line(f"__builtin_assume(thread < {schedule.threads});")
        code.line(f"const u32 worker = thread % {schedule.workers};")
        # The shuffle shows the compiler that a warp's threads all take the same branches.
        part = f"__shfl_sync(ALL_LANES, threadIdx.x / {schedule.workers}, 0)" if schedule.parts > 1 else "0"
        code.line(f"const u32 part = {part}, sharer = worker % {schedule.lanes} / {schedule.rows};")
        self.team.declare()
        self.multiplier.declare()
        self.rows.declare()

    @contextlib.contextmanager
    def _each_item(self) -> Iterator[None]:
        """Opens the code of one item, which is a group and a team's rows.

        A grid holds only as many teams as can be resident, so they take the items in turn.
        """
        code, schedule, groups = self.code, self.schedule, width_of(self.kernel.group)
        code.line(f"u32 item = blockIdx.x / {schedule.blocks};")
        turns = f"for (; item < {code.index(self.team.items)}; item += gridDim.x / {schedule.blocks})"
        with code.block(turns if schedule.exchange == "grid" else ""):
            code.bind(self.kernel.group, f"item % {groups}")
            ctype, rows = index_type(extent(self.kernel.row)), schedule.team_rows
            code.line(f"const {ctype} first_row = {ctype}(item / {groups}) * {rows};")
            yield

    def _find_last_step(self) -> bool:
        """Binds `last` to the end of the team's longest row. Returns whether later steps need zeros."""
        code, kernel = self.code, self.kernel
        if kernel.lengths is None or any(store.indices for store in kernel.stores):
            code.bind(self.last, code.index(kernel.time.high))
            return False
        code.line("i64 longest = 1;")
        with code.loop("row", self.schedule.team_rows, unroll=8) as row:
            self.cells.bind_row("0", row)
            code.line(f"longest = greatest<i64>(longest, {self.scalars(kernel.lengths)});")
        code.bind(self.last, f"least<i64>(longest - 1, {code.index(kernel.time.high)})")
        return kernel.packing is None

    def _store_zeros(self) -> None:
        code, time = self.code, self.kernel.time
        with code.loop("t", extent(time), code.index(self.last.dim + 1)) as moment:
            code.bind(time, moment)
            for stage in (stage for stage in self.kernel.stages if stage.stores):
                zeros = [replace(store, value=zero(store.value.dtype)) for store in stage.stores]
                self._store(replace(stage, products=(), writes=(), stores=tuple(zeros)), moment)

    def _start_registers(self) -> None:
        for register in self.slots.registers:
            ctype = type_name(register.slot.dtype.computed_as)
            self.written[register] = self.cells.array(ctype, "written", register.width)
            if (carry := self.slots.carries.get(register.slot)) is not None:
                self.carried[register] = carried = self.cells.array(ctype, "carried", register.width)
                initial = _rounded(Rewriter({carry.unit: register.unit})(carry.initial), register.slot)
                with self.cells.all(own_axis(register.width)) as (_, cell):
                    both = f"{carried}{cell.index} = {self.written[register]}{cell.index}"
                    self.code.line(f"{both} = {self.scalars(initial)};")

    def _advance_carries(self, tile: str) -> None:
        for register, carried in self.carried.items():
            with self.cells.all(own_axis(register.width), tile) as (_, cell):
                self.code.line(f"{carried}{cell.index} = {self.written[register]}{cell.index};")

    def _start_replicas(self) -> None:
        code, schedule = self.code, self.schedule
        code.line(f"clear<{schedule.threads}>(shared, {self.layout.replica_bytes});")
        self.feeders.declare()
        code.line("__syncthreads();")
        self.feeders.start()
        for replica in self.slots.replicas:
            if (carry := self.slots.carries.get(replica.slot)) is None or replica.kind == "row":
                continue
            count, width = schedule.team_rows * replica.slot.width, code.index(replica.slot.width)
            with code.loop("n", count, "threadIdx.x", schedule.threads, unroll=4) as n:
                tile, row = f"({n} / {width} / {schedule.rows})", f"({n} / {width} % {schedule.rows})"
                self.cells.bind_row(tile, row)
                code.bind(carry.unit, f"{n} % {width}")
                initial = self.scalars(_rounded(carry.initial, replica.slot))
                self._set(replica, tile, "0", self.replicas.offset(replica, row, f"({n} % {width})"), initial)

    def _set(self, replica: Replica, tile: str, version: str, offset: str, value: str) -> None:
        place = self.replicas.element(replica, tile, version, offset)
        self.code.line(f"{place} = {self.replicas.converted(replica, value)};")

    def _receive(self, stage: Stage, tile: str, step: str) -> None:
        if self.slots.filled[stage] and stage in self.slots.replicated:
            self.code.line("__syncthreads();")
        elif self.slots.filled[stage]:
            self.team.receive(stage, tile, step)

    def _run_stage(self, stage: Stage, tile: str, step: str) -> None:
        if stage in self.slots.replicated:
            self._run_replicated(stage, tile, step)
            return
        if isinstance(stage, RowStage):
            self.rows.run(stage, tile, step)
            return
        if stage in self.slots.shares:
            for share in self.multiplier.shares(stage):
                self.team.send_share(stage, tile, step, *share)
            return
        with self.cells.passes(stage.unit, tile) as at:
            sums = self.multiplier.multiply(stage, at)
            self._forget_registers(stage, at)
            with self.code.when("part == 0"):
                if stage in self.slots.scattered_by:
                    sums = self.multiplier.added_shares(stage, tile, step)
                self._update(stage, at, step, sums)

    def _forget_registers(self, stage: Stage, at: Pass) -> None:
        """Clears the registers that a stage is about to write.

        Only the first part writes them, so the compiler would keep the old values for the others.
        """
        registers = (self.slots.register(stage, write) for write in stage.writes)
        for register in (x for x in registers if x is not None and self.schedule.parts > 1):
            for cell in range(self.schedule.cells):
                self.code.line(f"{self.written[register]}[{at.tile}][{at.number}][{cell}] = {{}};")

    def _run_replicated(self, stage: Stage, tile: str, step: str) -> None:
        code, schedule = self.code, self.schedule
        with code.loop("row", schedule.rows, f"threadIdx.x / {WARP}", schedule.threads // WARP) as row:
            has_row = self.cells.bind_row(tile, row)
            code.bind(stage.unit, "0")
            scalars = replace(self._reading(stage, tile, step, row), team=WARP)
            for write, replica in self.slots.sent[stage]:
                offset = self.replicas.offset(replica, row, code.index(write.unit))
                self._set(replica, tile, f"{step} + 1", offset, scalars(_rounded(write.value, write.slot)))
            scalars.store(
                stage.stores,
                has_row,
                *self.cells.within_row(scalars),
                "rank == 0",
                f"threadIdx.x % {WARP} == 0",
            )

    def _update(self, stage: Stage, at: Pass, step: str, sums: dict[int, str]) -> None:
        """Writes a stage's pointwise work for one pass, and sends its results."""
        code = self.code
        self.traffic.fetch(stage, at, step, after="wait")
        sent = [(w, x, unrounded(_rounded(w.value, w.slot), x.dtype)) for w, x in self.slots.sent[stage]]
        results = {x: code.array(type_name(x.dtype), "result", self.schedule.cells) for _, _, x in sent}
        with self.cells.of_pass(stage.unit, at) as cell:
            scalars = self._in_cell(stage, at, step, cell, sums)
            for scalar, array in results.items():
                code.line(f"{array}[{cell.number}] = {scalars(scalar)};")
            for write in stage.writes:
                if (register := self.slots.register(stage, write)) is not None:
                    rounded = scalars(_rounded(write.value, write.slot))
                    code.line(f"{self.written[register]}{cell.index} = {rounded};")
            self.traffic.hold(stage, at, cell, scalars)
        self.traffic.fetch(stage, at, step, after="work")
        for write, replica, value in sent:
            self.team.send(stage, at, step, write, replica, results[value])

    def _in_cell(self, stage: Stage, at: Pass, step: str, cell: CellNames, sums: dict[int, str]) -> Scalars:
        self.traffic.in_cell(stage, at, cell)
        for fold in (x for x in walk(stage.scalars) if isinstance(x, Fold)):
            if isinstance(fold.body, Read) and isinstance(fold.body.slot, Terms):
                replica = self.slots.replica(stage, fold.body)
                self.code.remember(fold, self._folded_totals(replica, fold, at, step, cell))
        totals = {total.number: literal(0, total.dtype) for total in sums_of(stage.scalars)}
        totals |= {number: f"{pointer}[{cell.number}]" for number, pointer in sums.items()}
        return replace(self._reading(stage, at.tile, step, cell.row, cell.index), sums=totals)

    def _folded_totals(self, replica: Replica, fold: Fold, at: Pass, step: str, cell: CellNames) -> str:
        offset = self.replicas.offset(replica, cell.row, "0")
        first = self.replicas.element(replica, at.tile, f"{step} + 1", offset)
        sizes = f"{self.schedule.width(replica)}, {self.schedule.rows}, {self.schedule.lanes}"
        nothing = literal(identity(fold.function, fold.dtype), fold.dtype)
        folded = f"fold_totals<{sizes}>(&{first}, {nothing}, {combiner(fold.function, fold.dtype)})"
        return self.code.let(type_name(fold.dtype), folded)

    def _reading(self, stage: Stage, tile: str, step: str, row: str, index: str = "") -> Scalars:
        def read(scalar: Read) -> str:
            if (register := self.slots.register(stage, scalar)) is not None:
                arrays = self.carried if self.slots.is_current(scalar.slot) else self.written
                return arrays[register] + index
            replica = self.slots.replica(stage, scalar)
            return self.replicas.read(replica, scalar, tile, step, row, self.code.index(scalar.unit))

        return replace(self.scalars, read=read)

    def _store_finals(self) -> None:
        steps = self.code.index(self.last.dim + 1)
        with self.cells.tiles() as tile:
            self._receive(self.kernel.stages[-1], tile, f"({steps} - 1)")
        for stage in self.slots.finals:
            self._store(stage, steps)

    def _store(self, stage: Stage, step: str) -> None:
        """Writes a stage that only stores, for every tile."""
        if isinstance(stage, RowStage):
            self.rows.store(stage, step)
            return
        with self.code.when("part == 0"), self.cells.all(stage.unit) as (at, cell):
            self._reading(stage, at.tile, step, cell.row, cell.index).store(stage.stores, cell.should_store)


def _rounded(value: Scalar, slot: Slot) -> Scalar:
    return converted(value, slot.dtype)
