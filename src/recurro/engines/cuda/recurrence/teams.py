"""Writes how the blocks of a team fill each other's images, and wait for them.

The text uses the variables that the emitter declares: `memory`, `shared`, `item`, `rank` and `patience`.
"""

from dataclasses import dataclass

from recurro.engines.cuda.context import Context
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.maps import generate_map
from recurro.engines.cuda.packing import count, flat
from recurro.engines.cuda.recurrence.layout import BARRIER_PAIR_BYTES, Layout
from recurro.engines.cuda.recurrence.schedule import WARP, WORD_BYTES, Schedule
from recurro.engines.cuda.recurrence.slots import CHUNK, Image, Slots, width_of
from recurro.engines.cuda.writer import Code, type_name
from recurro.ir.dims import Dim, ceil_divide
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map, Stage, Store
from recurro.lower.scalar import Buffer, Number, choose, extent, new_axis

#: `EMPTY` of exchange.cuh.
_EMPTY = 2**32 - 1
_LINE_BYTES = 128


@dataclass(frozen=True)
class Message:
    """A value for the place `offset` in one tile of an image, if `is_wanted`. This thread is number `sharer` of
    the `sharers` that hold it."""

    image: Image
    offset: str
    value: str
    is_wanted: str
    sharers: int
    sharer: str


class Team:
    """A team whose blocks need nothing from each other."""

    #: Whether a 16-bit image is sent a chunk at a time.
    sends_chunks = False

    def __init__(self, code: Code, slots: Slots, schedule: Schedule, layout: Layout) -> None:
        self._code, self._slots, self._schedule, self._layout = code, slots, schedule, layout
        kernel = slots.kernel
        #: How many times a team's work has to be done.
        self.items = extent(kernel.group) * ceil_divide(extent(kernel.row), schedule.rows * schedule.tiles)

    def image(self, image: Image, tile: str, step: str) -> str:
        """The copy that `step` reads as a carry's current value, and that the step before it wrote."""
        size, copy = self._schedule.image_bytes(image), f"u32({step}) % {self._slots.images[image]}"
        return (
            f"(memory + {self._layout.images[image]} + ({copy} * {self._schedule.tiles} + {tile}) * {size})"
        )

    def offset(self, image: Image, row: str, unit: str) -> str:
        if image.dtype is self._schedule.half:
            return (
                f"(({unit} / {CHUNK} * {self._schedule.rows} + {row}) * {WORD_BYTES} + {unit} % {CHUNK} * 2)"
            )
        return f"({row} * {self._schedule.pitch(image)} + {unit}) * {image.dtype.itemsize}"

    def element(self, image: Image, tile: str, step: str, offset: str) -> str:
        return f"*({type_name(image.dtype)}*)({self.image(image, tile, step)} + {offset})"

    def jobs_before(self, context: Context) -> list[Job]:
        return []

    def start(self) -> None:
        """Follows the setting of the first images."""
        self._code.line("__syncthreads();")

    def send(self, stage: Stage, tile: str, step: str, message: Message) -> None:
        place = self.element(message.image, tile, f"{step} + 1", message.offset)
        self._code.line(f"if ({message.is_wanted}) {place} = {message.value};")

    def have_sent(self, stage: Stage, tile: str, step: str) -> None:
        """Follows all that a stage sends for a tile."""

    def receive(self, stage: Stage, tile: str, step: str) -> None:
        """Waits for what the whole team sent."""
        self._code.line("__syncthreads();")

    def finish(self) -> None:
        pass


class ClusterTeam(Team):
    """Blocks store into each other's shared memory, and a barrier in each counts the bytes."""

    sends_chunks = True

    def start(self) -> None:
        barriers = 2 * len(self._slots.kernel.stages) * self._schedule.tiles
        with self._code.loop("b", barriers, "threadIdx.x", self._schedule.threads) as barrier:
            self._code.line(
                f"barrier_init(shared_address(shared) + {self._layout.barriers} + {barrier} * 8);"
            )
        self._code.line("meet_cluster();")

    def send(self, stage: Stage, tile: str, step: str, message: Message) -> None:
        place = f"{self.image(message.image, tile, f'{step} + 1')} + {message.offset}"
        waste = f"shared + {self._layout.waste} + threadIdx.x % {WARP} * {WORD_BYTES}"
        self._code.line(
            f"send_to_cluster<{self._schedule.blocks}, {message.sharers}>({message.is_wanted} ? {place} : {waste}, "
            f"{message.value}, barrier_of({self._barriers(stage, tile)}, {step}), {message.sharer});"
        )

    def have_sent(self, stage: Stage, tile: str, step: str) -> None:
        schedule = self._schedule
        cells = schedule.passes(width_of(stage.unit)) * schedule.blocks * schedule.units * schedule.rows
        size = cells * sum(image.dtype.itemsize for _, image in self._slots.sent[stage])
        barrier = f"barrier_of({self._barriers(stage, tile)}, {step})"
        self._code.line(f"if (threadIdx.x == 0) barrier_expect({barrier}, {size});")

    def receive(self, stage: Stage, tile: str, step: str) -> None:
        self._code.line(f"wait_for_cluster(patience, {self._barriers(stage, tile)}, {step});")

    def finish(self) -> None:
        self._code.line("meet_cluster();")

    def _barriers(self, stage: Stage, tile: str) -> str:
        first = self._slots.kernel.stages.index(stage) * self._schedule.tiles
        return f"shared + {self._layout.barriers} + ({first} + {tile}) * {BARRIER_PAIR_BYTES}"


class GridTeam(Team):
    """Blocks post to mailboxes in global memory, as [item][step][tile], and each copies those to its images."""

    sends_chunks = True

    def __init__(self, code: Code, slots: Slots, schedule: Schedule, layout: Layout) -> None:
        super().__init__(code, slots, schedule, layout)
        self._count = self.items * extent(slots.kernel.time) * schedule.tiles
        self._mailboxes = {
            image: Buffer(DType.U32, self._count * (schedule.image_bytes(image) // 4))
            for stage, sent in slots.sent.items()
            if stage not in slots.replicated
            for _, image in sent
        }

    def jobs_before(self, context: Context) -> list[Job]:
        """Empties the mailboxes, but for their padding, which no block will post."""
        jobs: list[Job] = []
        for image, buffer in self._mailboxes.items():
            box, rows, pitch = new_axis("box", self._count), self._schedule.rows, self._schedule.pitch(image)
            unit: Dim
            if image.dtype is self._schedule.half:
                axes = (box, new_axis("chunk", pitch // CHUNK), new_axis("word", rows * WORD_BYTES // 4))
                unit = axes[1].dim * CHUNK
            else:
                axes = (box, new_axis("row", rows), new_axis("unit", pitch))
                unit = axes[2].dim
            assert count(axes) == buffer.size
            value = choose([image.slot.width - 1 - unit], Number(_EMPTY, DType.U32), Number(0, DType.U32))
            jobs.append(generate_map(Map(axes, (Store(buffer, flat(axes), value),)), context))
        return jobs

    def send(self, stage: Stage, tile: str, step: str, message: Message) -> None:
        place = f"{self._mailbox(message.image, tile, step)} + {message.offset}"
        self._code.line(f"if ({message.is_wanted} && {message.sharer} == 0) post({place}, {message.value});")

    def receive(self, stage: Stage, tile: str, step: str) -> None:
        code, threads = self._code, self._schedule.threads
        for image in dict.fromkeys(image for _, image in self._slots.sent[stage]):
            size, steps = self._schedule.image_bytes(image), code.index(extent(self._slots.kernel.time))
            line = f"(threadIdx.x * {self._schedule.blocks} + rank) * {_LINE_BYTES}"
            later = self._mailbox(image, tile, f"{step} + 3")
            code.line(f"if ({step} + 3 < {steps} && {line} < {size}) prefetch({later} + {line});")
            into = self.image(image, tile, f"{step} + 1")
            code.line(f"collect<{threads}, {size}>(patience, {into}, {self._mailbox(image, tile, step)});")
        code.line("__syncthreads();")

    def finish(self) -> None:
        """The block's next item starts by clearing the images."""
        self._code.line("__syncthreads();")

    def _mailbox(self, image: Image, tile: str, step: str) -> str:
        steps = self._code.index(extent(self._slots.kernel.time))
        box = f"((i64(item) * {steps} + {step}) * {self._schedule.tiles} + {tile})"
        start = f"(char*){self._code.pointer(self._mailboxes[image], stored=True)}"
        return f"({start} + {box} * {self._schedule.image_bytes(image)})"


TEAMS = {"block": Team, "cluster": ClusterTeam, "grid": GridTeam}
