"""Writes how the blocks of a team fill each other's images, and wait for them.

The text uses the emitter's variables `shared`, `item`, `rank`, `thread`, `worker`, `sharer` and `patience`.
"""

from typing import NamedTuple

from recurro.engines.cuda.context import Context
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.maps import generate_map
from recurro.engines.cuda.packing import flat
from recurro.engines.cuda.recurrence.cells import Cells, Pass
from recurro.engines.cuda.recurrence.images import Images
from recurro.engines.cuda.recurrence.layout import BARRIER_PAIR_BYTES
from recurro.engines.cuda.recurrence.schedule import WARP, WORD_BYTES
from recurro.engines.cuda.recurrence.slots import CHUNK, Image, width_of
from recurro.engines.cuda.writer import type_name
from recurro.ir.dims import Dim, ceil_divide
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map, Stage, Store, Write
from recurro.lower.scalar import Buffer, Number, choose, extent, new_axis

#: `EMPTY` of exchange.cuh.
_EMPTY = 2**32 - 1
_LINE_BYTES = 128
#: How many steps ahead a mailbox is brought into L2.
_PREFETCH_STEPS = 3
#: A look into a mailbox that is not full costs a whole trip to L2, and slows the posts. So it is put off.
_PAUSE_CYCLES = 200


class _Message(NamedTuple):
    """A value for the place `offset` in a tile. `sharers` threads have it, and this is number `sharer`."""

    image: Image
    offset: str
    value: str
    sharers: int
    sharer: str


class Team:
    """A team whose blocks need nothing from each other."""

    #: Whether a 16-bit image is sent a chunk at a time.
    _sends_chunks = False

    def __init__(self, cells: Cells, images: Images) -> None:
        self._code, self._kernel, self._cells, self._images = cells.code, cells.kernel, cells, images
        self._slots, self._schedule, self._layout = images.slots, images.schedule, images.layout
        self._routes: dict[tuple[Write, Image], str] = {}
        rows = self._schedule.rows * self._schedule.tiles
        #: How many times a team's work has to be done.
        self.items = extent(self._kernel.group) * ceil_divide(extent(self._kernel.row), rows)

    def jobs_before(self, context: Context) -> list[Job]:
        return []

    def declare(self) -> None:
        if any(map(self._is_chunked, self._slots.images)):
            self._code.line(f"const Gatherer<{self._schedule.rows}> gatherer({self._layout.chunks});")

    def find_routes(self, stage: Stage) -> None:
        """Works out once where in a tile a thread's messages go. With no unit, that is past its end."""
        code, schedule = self._code, self._schedule
        for write, image in self._slots.sent[stage]:
            route = code.array("u32", "route", schedule.passes(width_of(stage.unit)), schedule.cells)
            self._routes[write, image] = route
            with self._cells.passes(stage.unit, "0") as at, self._cells.of_pass(stage.unit, at) as cell:
                unit, row = at.unit, cell.row
                if self._is_chunked(image):
                    unit, row = f"{unit} / {CHUNK} * {CHUNK}", f"worker % {schedule.rows}"
                with code.block():
                    code.bind(stage.unit, f"least<u32>({unit}, {stage.unit.high})")
                    offset = self._images.offset(image, row, code.index(write.unit))
                    chosen = f"{unit} <= {stage.unit.high} ? {offset} : {schedule.image_bytes(image)}"
                    code.line(f"{route}[{at.number}][{cell.number}] = kept({chosen});")

    def start(self) -> None:
        """Follows the setting of the first images."""
        self._code.line("__syncthreads();")

    def send(self, stage: Stage, at: Pass, step: str, write: Write, image: Image, values: str) -> None:
        """`values` is an array with an element for each cell."""
        schedule, ctype = self._schedule, type_name(image.dtype)
        routes, cells = f"{self._routes[write, image]}[{at.number}]", range(schedule.cells)
        if self._is_chunked(image):
            padded = [f"{at.unit} <= {stage.unit.high} ? f32({values}[{n}]) : 0" for n in cells]
            units = self._code.values("f32", "padded", padded)
            gathered = f"gatherer.gather<{ctype}>(shared, {units})"
            sharing = (WARP // schedule.rows, f"thread % {WARP} / {schedule.rows}")
            messages = [_Message(image, f"{routes}[0]", self._code.let("Word", gathered), *sharing)]
        else:
            sharing = (schedule.sharers, "sharer")
            messages = [
                _Message(image, f"{routes}[{n}]", f"convert<{ctype}>({values}[{n}])", *sharing) for n in cells
            ]
        for message in messages:
            self._deliver(stage, at.tile, step, message)

    def expect(self, stage: Stage, tile: str, step: str) -> None:
        """Comes once for all that a stage sends for a tile."""

    def receive(self, stage: Stage, tile: str, step: str) -> None:
        """Waits for what the whole team sent."""
        self._code.line("__syncthreads();")

    def finish(self) -> None:
        pass

    def _is_chunked(self, image: Image) -> bool:
        return self._sends_chunks and image.dtype.itemsize == 2

    def _deliver(self, stage: Stage, tile: str, step: str, message: _Message) -> None:
        place = self._images.element(message.image, tile, f"{step} + 1", message.offset)
        self._code.line(f"{place} = {message.value};")


class ClusterTeam(Team):
    """Blocks store into each other's shared memory, and a barrier in each counts the bytes.

    Threads with no unit send too, so a finished exchange means that every warp of the team has come that far.
    """

    _sends_chunks = True

    def start(self) -> None:
        barriers = 2 * len(self._kernel.stages) * self._schedule.tiles
        with self._code.loop("b", barriers, "threadIdx.x", self._schedule.threads) as n:
            self._code.line(f"barrier_init(shared_address(shared) + {self._layout.barriers} + {n} * 8);")
        self._code.line("meet_cluster();")

    def expect(self, stage: Stage, tile: str, step: str) -> None:
        schedule = self._schedule
        cells = schedule.passes(width_of(stage.unit)) * schedule.blocks * schedule.units * schedule.rows
        size = cells * sum(image.dtype.itemsize for _, image in self._slots.sent[stage])
        barrier = f"barrier_of({self._barriers(stage, tile)}, {step})"
        self._code.line(f"if (thread == 0) barrier_expect({barrier}, {size});")

    def receive(self, stage: Stage, tile: str, step: str) -> None:
        self._code.line(f"wait_for_cluster(patience, {self._barriers(stage, tile)}, {step});")

    def finish(self) -> None:
        self._code.line("meet_cluster();")

    def _deliver(self, stage: Stage, tile: str, step: str, message: _Message) -> None:
        place = f"shared + {self._images.start(message.image, tile, f'{step} + 1')} + {message.offset}"
        arguments = (
            f"{place}, {message.value}, barrier_of({self._barriers(stage, tile)}, {step}), {message.sharer}"
        )
        self._code.line(f"send_to_cluster<{self._schedule.blocks}, {message.sharers}>({arguments});")

    def _barriers(self, stage: Stage, tile: str) -> str:
        first = self._kernel.stages.index(stage) * self._schedule.tiles
        return f"shared + {self._layout.barriers} + ({first} + {tile}) * {BARRIER_PAIR_BYTES}"


class GridTeam(Team):
    """Blocks post to mailboxes in global memory, as [item][step][tile], and copy them to their images."""

    _sends_chunks = True

    def __init__(self, cells: Cells, images: Images) -> None:
        super().__init__(cells, images)
        self._count = self.items * extent(self._kernel.time) * self._schedule.tiles
        self._mailboxes = {
            image: Buffer(DType.U32, self._count * (self._schedule.image_bytes(image) // 4))
            for stage, sent in self._slots.sent.items()
            if stage not in self._slots.replicated
            for _, image in sent
        }

    def jobs_before(self, context: Context) -> list[Job]:
        """Empties the mailboxes, but for their padding, which no block will post."""
        jobs: list[Job] = []
        for image, buffer in self._mailboxes.items():
            box, rows, pitch = new_axis("box", self._count), self._schedule.rows, self._schedule.pitch(image)
            unit: Dim
            if image.dtype is self._schedule.cores:
                run = WORD_BYTES // image.dtype.itemsize
                axes = (box, new_axis("word", pitch // run), new_axis("part", rows * WORD_BYTES // 4))
                unit = axes[1].dim * run + (0 if self._is_chunked(image) else axes[2].dim % run)
            else:
                axes = (box, new_axis("row", rows), new_axis("unit", pitch))
                unit = axes[2].dim
            value = choose([image.slot.width - 1 - unit], Number(_EMPTY, DType.U32), Number(0, DType.U32))
            jobs.append(generate_map(Map(axes, (Store(buffer, flat(axes), value),)), context))
        return jobs

    def receive(self, stage: Stage, tile: str, step: str) -> None:
        code, threads = self._code, self._schedule.threads
        if self._schedule.tiles == 1:
            code.line("__syncthreads();")
            code.line(f"pause({_PAUSE_CYCLES});")
        for image in dict.fromkeys(image for _, image in self._slots.sent[stage]):
            size, later = self._schedule.image_bytes(image), f"{step} + {_PREFETCH_STEPS}"
            line = f"(thread * {self._schedule.blocks} + rank) * {_LINE_BYTES}"
            exists = f"{later} <= {code.index(self._kernel.time.high)} && {line} < {size}"
            code.line(f"if ({exists}) prefetch({self._mailbox(image, tile, later)} + {line});")
            mailbox = self._mailbox(image, tile, step)
            into = f"shared + {self._images.start(image, tile, f'{step} + 1')}"
            code.line(f"collect<{threads}, {size}>(patience, {into}, {mailbox}, thread);")
        code.line("__syncthreads();")

    def finish(self) -> None:
        """The block's next item starts by clearing the images."""
        self._code.line("__syncthreads();")

    def _deliver(self, stage: Stage, tile: str, step: str, message: _Message) -> None:
        is_due = f"{message.offset} < {self._schedule.image_bytes(message.image)} && {message.sharer} == 0"
        place = f"{self._mailbox(message.image, tile, step)} + {message.offset}"
        self._code.line(f"if ({is_due}) post({place}, {message.value});")

    def _mailbox(self, image: Image, tile: str, step: str) -> str:
        steps = self._code.index(extent(self._kernel.time))
        box = f"((i64(item) * {steps} + {step}) * {self._schedule.tiles} + {tile})"
        start = f"(char*){self._code.pointer(self._mailboxes[image], stored=True)}"
        return f"({start} + {box} * {self._schedule.image_bytes(image)})"


TEAMS = {"block": Team, "cluster": ClusterTeam, "grid": GridTeam}
