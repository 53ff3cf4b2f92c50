"""Writes the persistent kernel of a recurrence, as its schedule says."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from recurro.engines.cuda.context import Context
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.recurrence.costs import resident_teams
from recurro.engines.cuda.recurrence.layout import Layout, summed
from recurro.engines.cuda.recurrence.schedule import UNROLLED_PASSES, WARP, Schedule
from recurro.engines.cuda.recurrence.slots import CHUNK, Image, Register, Slots, own_axis, width_of
from recurro.engines.cuda.recurrence.streams import Stream, invariants, streams
from recurro.engines.cuda.recurrence.teams import TEAMS, Message
from recurro.engines.cuda.recurrence.weights import pack_weights
from recurro.engines.cuda.scalars import Scalars
from recurro.engines.cuda.writer import Code, index_type, literal, type_name
from recurro.ir.dims import Symbol, minimum
from recurro.ir.dtype import DType
from recurro.lower.kernels import Product, Recurrence, Stage, Write, sums_of
from recurro.lower.scalar import Buffer, Convert, Read, Rewriter, Scalar, Slot, extent
from recurro.runtime.cuda.plan import Geometry

#: How many steps ahead the inputs are brought into L2. They are brought into registers one step ahead.
_PREFETCH_STEPS = 8


class _Pass(NamedTuple):
    """A thread's place in the loops over a stage. `unit` may be past the stage's last."""

    tile: str
    number: str
    unit: str


class _Cell(NamedTuple):
    """`index` picks from an array that has an element for every cell that the thread holds."""

    number: str
    index: str
    row: str
    should_store: str


@dataclass(frozen=True)
class _Ready:
    """The arrays that hold what a stage has before its step begins."""

    invariants: dict[Scalar, str]
    streams: dict[Stream, str]


def generate_recurrence(kernel: Recurrence, schedule: Schedule, context: Context) -> list[Job]:
    return _Emitter(kernel, schedule, context).generate()


class _Emitter:
    def __init__(self, kernel: Recurrence, schedule: Schedule, context: Context) -> None:
        self.kernel, self.schedule, self.context, self.code = kernel, schedule, context, Code()
        self.slots = Slots(kernel, schedule.half)
        self.layout = Layout(self.slots, schedule)
        self.team = TEAMS[schedule.exchange](self.code, self.slots, schedule, self.layout)
        gates = dict.fromkeys(("sigmoid", "tanh"), "rough") if schedule.half else {"sigmoid": "quick"}
        self.scalars = Scalars(self.code, context.checks, namespaces={"mul": "quick", **gates})
        self.steps = self.code.index(extent(kernel.time))
        self.jobs = self.team.jobs_before(context)
        self.weights: dict[Product, str] = {}
        #: A carry has one array for its current value and one for the following.
        self.registers: dict[tuple[Register, bool], str] = {}
        self.ready: dict[Stage, _Ready] = {}

    def generate(self) -> list[Job]:
        code, schedule, stages = self.code, self.schedule, self.kernel.stages
        self._declare_thread()
        with self._each_item():
            self._load_weights()
            self._start_registers()
            self.ready = {stage: self._get_ready(stage) for stage in stages}
            self._start_images()
            self.team.start()
            with code.loop("step", extent(self.kernel.time)) as step:
                self._bind_time(step)
                for n, stage in enumerate(stages):
                    with code.loop("tile", schedule.tiles, unroll="all") as tile:
                        with code.when(*[f"{step} > 0"] * (n == 0)):
                            self._receive(stages[n - 1], tile, step if n else f"({step} - 1)")
                        self._run_stage(stage, tile, step)
                self._advance_carries()
            self._store_finals()
            self.team.finish()

        is_grid, teams = schedule.exchange == "grid", self.team.items
        if is_grid:
            teams = minimum(teams, resident_teams(schedule, self.context.target))
        cluster = schedule.blocks if schedule.exchange == "cluster" else 1
        geometry = Geometry(schedule.threads, self.layout.shared_bytes, cluster, cooperative=is_grid)
        kernel = code.finish(
            "recurrence", ["products", "exchange"], geometry, teams * schedule.blocks, str(schedule)
        )
        return [*self.jobs, kernel]

    def _declare_thread(self) -> None:
        code, schedule = self.code, self.schedule
        code.line(
            f"const u32 rank = blockIdx.x % {schedule.blocks}, worker = threadIdx.x % {schedule.workers};"
        )
        # The shuffle shows the compiler that a warp's threads all take the same branches.
        part = f"__shfl_sync(ALL_LANES, threadIdx.x / {schedule.workers}, 0)" if schedule.parts > 1 else "0"
        code.line(f"const u32 part = {part}, sharer = worker % {schedule.lanes} / {schedule.rows};")
        code.line("Patience patience{fault};")
        code.line("char* const shared = shared_memory();")
        memory, size = "shared", self.layout.image_bytes
        if schedule.spills:
            spilled = code.pointer(Buffer(DType.U8, self.team.items * size), stored=True)
            memory = f"(char*){spilled} + i64(blockIdx.x) * {size}"
        code.line(f"char* const memory = {memory};")

    @contextlib.contextmanager
    def _each_item(self) -> Iterator[None]:
        """A grid holds only as many teams as can be resident, so they take the items in turn."""
        code, schedule, groups = self.code, self.schedule, width_of(self.kernel.group)
        first, teams = f"blockIdx.x / {schedule.blocks}", f"gridDim.x / {schedule.blocks}"
        header = f"for (u32 item = {first}; item < {code.index(self.team.items)}; item += {teams})"
        with code.block(header if schedule.exchange == "grid" else ""):
            if schedule.exchange != "grid":
                code.line(f"const u32 item = {first};")
            code.bind(self.kernel.group, f"item % {groups}")
            ctype = index_type(extent(self.kernel.row))
            code.line(
                f"const {ctype} first_row = {ctype}(item / {groups}) * {schedule.rows * schedule.tiles};"
            )
            yield

    def _bind_time(self, step: str) -> None:
        reverse, group = self.kernel.reverse, self.code.index(self.kernel.group.dim)
        backward = " || ".join(f"{group} == {n}" for n, flag in enumerate(reverse) if flag) or "false"
        last = f"({self.steps} - 1)"
        self.code.bind(self.kernel.time, f"{'true' if all(reverse) else backward} ? {last} - {step} : {step}")

    @contextlib.contextmanager
    def _each_pass(self, width: int, tile: str) -> Iterator[_Pass]:
        schedule, passes = self.schedule, self.schedule.passes(width)
        with self.code.loop("pass", passes, unroll="all" if passes <= UNROLLED_PASSES else 1) as number:
            unit = f"({number} * {schedule.blocks} + rank) * {schedule.units} + worker / {schedule.lanes}"
            yield _Pass(tile, number, self.code.let("u32", unit, "unit"))

    @contextlib.contextmanager
    def _each_cell(self, axis: Symbol, at: _Pass) -> Iterator[_Cell]:
        """A thread that is past the last row or unit repeats that one's work, and stores nothing."""
        code, schedule = self.code, self.schedule
        with code.loop("cell", schedule.cells, unroll="all") as number:
            row = code.let(
                "u32", f"worker % {min(schedule.lanes, schedule.rows)} + {schedule.lanes} * {number}", "row"
            )
            code.bind(axis, f"least<u32>({at.unit}, {axis.high})")
            should_store = f"{self._bind_row(at.tile, row)} && {at.unit} <= {axis.high} && sharer == 0"
            yield _Cell(number, f"[{at.tile}][{at.number}][{number}]", row, should_store)

    @contextlib.contextmanager
    def _all_cells(self, axis: Symbol) -> Iterator[tuple[_Pass, _Cell]]:
        with (
            self.code.loop("tile", self.schedule.tiles, unroll="all") as tile,
            self._each_pass(width_of(axis), tile) as at,
            self._each_cell(axis, at) as cell,
        ):
            yield at, cell

    def _bind_row(self, tile: str, row: str) -> str:
        """Returns the condition that there is such a row."""
        ctype, last = index_type(extent(self.kernel.row)), self.code.index(self.kernel.row.high)
        wanted = self.code.let(ctype, f"first_row + {tile} * {self.schedule.rows} + {row}")
        self.code.bind(self.kernel.row, f"least<{ctype}>({wanted}, {last})")
        return f"{wanted} <= {last}"

    def _cell_array(self, ctype: str, stem: str, width: int) -> str:
        return self.code.array(
            ctype, stem, self.schedule.tiles, self.schedule.passes(width), self.schedule.cells
        )

    def _load_weights(self) -> None:
        code, schedule, group = self.code, self.schedule, self.kernel.group
        products = [(stage, product) for stage in self.kernel.stages for product in stage.products]
        for (stage, product), residence in zip(products, schedule.residence, strict=True):
            operand = self.slots.operands[product]
            packed, jobs = pack_weights(group, stage, product, operand, schedule, self.context)
            self.jobs += jobs
            shape = (
                schedule.words(len(product.weights)),
                schedule.passes(width_of(stage.unit)),
                schedule.rounds(operand),
            )
            sizes = ", ".join(map(str, (*shape, *residence, schedule.threads)))
            block = f"(i64({code.index(group.dim)}) * {schedule.blocks} + rank)"
            start = f"{code.pointer(packed)} + {block} * {packed.size // (width_of(group) * schedule.blocks)}"
            self.weights[product] = name = code.name("weights")
            code.line(f"const Weights<{sizes}> {name}({start}, shared + {self.layout.weights[product]});")

    def _start_registers(self) -> None:
        for register in self.slots.registers:
            ctype = type_name(register.slot.dtype.computed_as)
            self.registers[register, False] = self._cell_array(ctype, "written", register.width)
            if (carry := self.slots.carries.get(register.slot)) is not None:
                self.registers[register, True] = current = self._cell_array(ctype, "carried", register.width)
                initial = _rounded(Rewriter({carry.unit: register.unit})(carry.initial), register.slot)
                with self._all_cells(own_axis(register.width)) as (_, cell):
                    self.code.line(f"{current}{cell.index} = {self.scalars(initial)};")

    def _advance_carries(self) -> None:
        for (register, is_current), current in self.registers.items():
            if is_current:
                with self._all_cells(own_axis(register.width)) as (_, cell):
                    self.code.line(f"{current}{cell.index} = {self.registers[register, False]}{cell.index};")

    def _start_images(self) -> None:
        code, schedule = self.code, self.schedule
        code.line(f"clear<{schedule.threads}>(memory, {self.layout.image_bytes});")
        code.line("__syncthreads();")
        for image in self.slots.images:
            if (carry := self.slots.carries.get(image.slot)) is None:
                continue
            width = image.slot.width
            with code.loop(
                "n", schedule.tiles * schedule.rows * width, "threadIdx.x", schedule.threads, 4
            ) as n:
                tile, row = f"({n} / {width * schedule.rows})", f"({n} / {width} % {schedule.rows})"
                self._bind_row(tile, row)
                code.bind(carry.unit, f"{n} % {width}")
                self._set(
                    image,
                    tile,
                    "0",
                    row,
                    f"({n} % {width})",
                    self.scalars(_rounded(carry.initial, image.slot)),
                )

    def _set(self, image: Image, tile: str, step: str, row: str, unit: str, value: str) -> None:
        place = self.team.element(image, tile, step, self.team.offset(image, row, unit))
        self.code.line(f"{place} = convert<{type_name(image.dtype)}>({value});")

    def _get_ready(self, stage: Stage) -> _Ready:
        width, time = width_of(stage.unit), self.kernel.time
        if stage in self.slots.replicated or self.schedule.passes(width) > UNROLLED_PASSES:
            return _Ready({}, {})
        fixed = {x: self._cell_array(type_name(x.dtype), "fixed", width) for x in invariants(stage, time)}
        fetched = {
            s: self._cell_array(
                f"Fetched<{type_name(s.loads[0].buffer.dtype)}, {len(s.loads)}, {s.run}>", "next", width
            )
            for s in streams(stage, time)
        }
        ready = _Ready(fixed, fetched)
        with self._all_cells(stage.unit) as (_, cell):
            for scalar, array in fixed.items():
                self.code.line(f"{array}{cell.index} = {self.scalars(scalar)};")
            self._fetch(ready, cell, "0")
        return ready

    def _fetch(self, ready: _Ready, cell: _Cell, step: str) -> None:
        code, ctype = self.code, index_type(extent(self.kernel.time))
        for ahead in (0, _PREFETCH_STEPS) if ready.streams else ():
            with code.block():
                self._bind_time(code.let(ctype, f"least<{ctype}>({step} + {ahead}, {self.steps} - 1)"))
                for stream, array in ready.streams.items():
                    address = f"{code.pointer(stream.loads[0].buffer)} + {code.index(stream.loads[0].offset)}"
                    code.line(f"prefetch({address});" if ahead else f"{array}{cell.index}.load({address});")

    def _receive(self, stage: Stage, tile: str, step: str) -> None:
        if self.slots.sent[stage] and stage in self.slots.replicated:
            self.code.line("__syncthreads();")
        elif self.slots.sent[stage]:
            self.team.receive(stage, tile, step)

    def _run_stage(self, stage: Stage, tile: str, step: str) -> None:
        if stage in self.slots.replicated:
            self._run_replicated(stage, tile, step)
            return
        with self._each_pass(width_of(stage.unit), tile) as at:
            sums = self._multiply(stage, at, step)
            with self.code.when("part == 0"):
                self._update(stage, at, step, sums)
        if self.slots.sent[stage]:
            self.team.have_sent(stage, tile, step)

    def _run_replicated(self, stage: Stage, tile: str, step: str) -> None:
        code, schedule = self.code, self.schedule
        with code.loop("row", schedule.rows, f"threadIdx.x / {WARP}", schedule.threads // WARP) as row:
            has_row = self._bind_row(tile, row)
            code.bind(stage.unit, "0")
            scalars = replace(self._reading(stage, tile, step, _Cell("", "", row, "")), team=WARP)
            for write, image in self.slots.sent[stage]:
                self._set(
                    image,
                    tile,
                    f"{step} + 1",
                    row,
                    code.index(write.unit),
                    scalars(_rounded(write.value, write.slot)),
                )
            scalars.store(stage.stores, has_row, "rank == 0", f"threadIdx.x % {WARP} == 0")

    def _multiply(self, stage: Stage, at: _Pass, step: str) -> dict[int, str]:
        """For each sum, a pointer to what the products add to it in each cell."""
        code, schedule, numbers = self.code, self.schedule, summed(stage)
        terms: dict[int, list[tuple[str, int]]] = {number: [] for number in numbers}
        for product in stage.products:
            assert isinstance(product.operand, Read)
            operand, name = self.slots.operands[product], code.name("product")
            state = self.team.image(operand, at.tile, self._copy(product.operand.slot, step))
            code.line(f"{self._product_type(operand, len(product.weights))} {name}({state});")
            code.line(
                f"{self.weights[product]}.multiply({name}, {at.number}, part * {schedule.rounds(operand)});"
            )
            for gate, number in enumerate(product.weights):
                terms[number].append((name, gate))

        def total(number: int, cell: int) -> str:
            return " + ".join(f"{name}.sum({gate}, {cell})" for name, gate in terms[number])

        cells = range(schedule.cells)
        if schedule.parts == 1 or not numbers:
            dtypes = {x.number: type_name(x.dtype) for x in sums_of(stage.scalars)}
            return {n: code.values(dtypes[n], "sum", [total(n, cell) for cell in cells]) for n in numbers}
        sums = code.values("f32", "sums", [total(number, cell) for number in numbers for cell in cells])
        place = f"({at.tile} * {schedule.passes(width_of(stage.unit))} + {at.number})"
        room = f"shared + {self.layout.partials[stage]} + {place} * {self.layout.partial_bytes[stage]}"
        code.line(f"add_parts<{schedule.parts}, {schedule.workers}>({sums}, {room}, part);")
        return {number: f"({sums} + {n * schedule.cells})" for n, number in enumerate(numbers)}

    def _product_type(self, operand: Image, gates: int) -> str:
        schedule, ctype = self.schedule, type_name(operand.dtype)
        if not schedule.half:
            return (
                f"LaneProduct<{ctype}, {gates}, {schedule.rows}, {schedule.lanes}, {schedule.pitch(operand)}>"
            )
        return (
            f"PairedProduct<{ctype}, {gates}>"
            if schedule.cells > 1
            else f"FoldedProduct<{ctype}, {gates}, {schedule.rows}>"
        )

    def _update(self, stage: Stage, at: _Pass, step: str, sums: dict[int, str]) -> None:
        """The pointwise work. The other blocks are waiting for the state, so it goes before the stores."""
        code, ready = self.code, self.ready[stage]
        written = {write: _rounded(write.value, write.slot) for write in stage.writes}
        stored = [store.scalars[0] for store in stage.stores]
        results = {
            x: code.array(type_name(x.dtype), "result", self.schedule.cells)
            for x in dict.fromkeys((*written.values(), *stored))
        }
        with self._each_cell(stage.unit, at) as cell:
            scalars = self._in_cell(stage, at, step, cell, sums)
            for scalar, array in results.items():
                code.line(f"{array}[{cell.number}] = {scalars(scalar)};")
            # What a store computes from its indices may read the images too, so it cannot come after the sending.
            scalars.store([store for store in stage.stores if store.indices], cell.should_store)
        for write, image in self.slots.sent[stage]:
            self._send(stage, at, step, write, image, results[written[write]])
        with self._each_cell(stage.unit, at) as cell:
            for scalar, array in results.items():
                code.remember(scalar, f"{array}[{cell.number}]")
            for write, value in written.items():
                if (register := self.slots.register(stage, write)) is not None:
                    code.line(f"{self.registers[register, False]}{cell.index} = {self.scalars(value)};")
            self._fetch(ready, cell, f"{step} + 1")
            self.scalars.store([store for store in stage.stores if not store.indices], cell.should_store)

    def _in_cell(self, stage: Stage, at: _Pass, step: str, cell: _Cell, sums: dict[int, str]) -> Scalars:
        for scalar, array in self.ready[stage].invariants.items():
            self.code.remember(scalar, f"{array}{cell.index}")
        for stream, array in self.ready[stage].streams.items():
            for n, load in enumerate(stream.loads):
                self.code.remember(load, f"{array}{cell.index}[{n}]")
        totals = {x.number: literal(0, x.dtype) for x in sums_of(stage.scalars)}
        totals |= {number: f"{pointer}[{cell.number}]" for number, pointer in sums.items()}
        return replace(self._reading(stage, at.tile, step, cell), sums=totals)

    def _reading(self, stage: Stage, tile: str, step: str, cell: _Cell) -> Scalars:
        def read(scalar: Read) -> str:
            if (register := self.slots.register(stage, scalar)) is not None:
                return f"{self.registers[register, self.slots.is_current(scalar.slot)]}{cell.index}"
            image = self.slots.image(scalar)
            offset = self.team.offset(image, cell.row, self.code.index(scalar.unit))
            return self.team.element(image, tile, self._copy(scalar.slot, step), offset)

        return replace(self.scalars, read=read)

    def _copy(self, slot: Slot, step: str) -> str:
        return step if self.slots.is_current(slot) else f"{step} + 1"

    def _send(self, stage: Stage, at: _Pass, step: str, write: Write, image: Image, cells: str) -> None:
        code, schedule, ctype = self.code, self.schedule, type_name(image.dtype)
        is_unit = f"{at.unit} <= {stage.unit.high}"
        if image.dtype is schedule.half and self.team.sends_chunks:
            with code.block():
                first = code.let("u32", f"{at.unit} / {CHUNK} * {CHUNK}")
                code.bind(stage.unit, f"least<u32>({first}, {stage.unit.high})")
                padded = code.values(
                    "f32", "padded", [f"{is_unit} ? f32({cells}[{n}]) : 0" for n in range(schedule.cells)]
                )
                chunk = code.let("Word", f"gather_units<{ctype}, {schedule.rows}>({padded})")
                offset = self.team.offset(image, f"worker % {schedule.rows}", code.index(write.unit))
                sharers = (WARP // schedule.rows, f"worker % {WARP} / {schedule.rows}")
                self.team.send(
                    stage,
                    at.tile,
                    step,
                    Message(image, offset, chunk, f"{first} <= {stage.unit.high}", *sharers),
                )
            return
        with self._each_cell(stage.unit, at) as cell:
            offset = self.team.offset(image, cell.row, code.index(write.unit))
            value = f"convert<{ctype}>({cells}[{cell.number}])"
            self.team.send(
                stage, at.tile, step, Message(image, offset, value, is_unit, schedule.sharers, "sharer")
            )

    def _store_finals(self) -> None:
        with self.code.loop("tile", self.schedule.tiles, unroll="all") as tile:
            self._receive(self.kernel.stages[-1], tile, f"({self.steps} - 1)")
        for stage in self.slots.finals:
            with self.code.when("part == 0"), self._all_cells(stage.unit) as (at, cell):
                self._reading(stage, at.tile, self.steps, cell).store(stage.stores, cell.should_store)


def _rounded(value: Scalar, slot: Slot) -> Scalar:
    return value if value.dtype is slot.dtype else Convert(value, slot.dtype)
