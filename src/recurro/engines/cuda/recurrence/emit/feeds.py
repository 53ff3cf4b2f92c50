"""Writes how a block copies the rows of its input to shared memory, some steps ahead of their products.

The text uses the emitter's variables `shared`, `thread`, `rank` and `patience`.
"""

from recurro.engines.cuda.recurrence.emit.cells import Cells
from recurro.engines.cuda.recurrence.emit.replicas import Replicas
from recurro.engines.cuda.recurrence.schedule.phases import phases_of
from recurro.engines.cuda.recurrence.schedule.schedule import WORD_BYTES
from recurro.engines.cuda.recurrence.schedule.slots import Feed, Replica, width_of
from recurro.engines.cuda.writer import type_name
from recurro.ir.dims import stride_of
from recurro.lower.kernels import Stage

#: In a grid, the input is brought into L2 this many steps ahead of its copy.
_PREFETCH_STEPS = 6


class Feeders:
    """Writes the uses of a `Feeder` of feeds.cuh for each replica of a `Feed`.

    The last phase that reads a feed is followed by the next copy, into the place of the step before. An
    exchange has ended since that step, so no warp still reads it.
    """

    def __init__(self, cells: Cells, replicas: Replicas) -> None:
        self._cells, self._code, self._replicas = cells, cells.code, replicas
        self._slots, self._schedule, self._layout = replicas.slots, replicas.schedule, replicas.layout
        self._names: dict[Replica, str] = {}
        self._sources: dict[Replica, str] = {}

    def declare(self) -> None:
        """Writes what must come before a barrier of the block."""
        code, schedule, layout = self._code, self._schedule, self._layout
        for replica in self._slots.feeds:
            feed = replica.slot
            assert isinstance(feed, Feed)
            words, ctype = -(-width_of(feed) * feed.dtype.itemsize // WORD_BYTES), type_name(feed.dtype)
            sizes = (
                schedule.threads,
                schedule.rows,
                schedule.word_pitch(replica),
                words,
                schedule.tiles,
                layout.copies[replica],
            )
            self._names[replica] = name = code.name("feeder")
            barriers = f"shared_address(shared) + {layout.feed_barriers[replica]}"
            code.line(f"const Feeder<{', '.join(map(str, sizes))}> {name}({barriers}, thread);")
            self._sources[replica] = sources = code.array(f"const {ctype}*", "source", schedule.tiles)
            with self._cells.tiles() as tile:
                self._cells.bind_row(tile, f"{name}.row")
                code.bind(self._cells.kernel.time, "0")
                first = f"{code.index(feed.start)} + {name}.word * {WORD_BYTES // feed.dtype.itemsize}"
                code.line(f"{sources}[{tile}] = {code.pointer(feed.buffer)} + {first};")

    def start(self) -> None:
        for replica in self._slots.feeds:
            with (
                self._code.loop("ahead", self._layout.copies[replica] - 1) as step,
                self._cells.tiles() as tile,
            ):
                self._copy(replica, tile, step)

    def wait(self, stage: Stage, tile: str, step: str) -> None:
        for replica in (x for x, stages in self._slots.feeds.items() if stage is stages[0]):
            self._code.line(f"{self._names[replica]}.wait(patience, {tile}, {step});")

    def copy_next(self, phase: list[Stage], tile: str, step: str) -> None:
        """Writes the copies that follow a phase. Those of the last step's tail follow the first."""
        phases, tail = phases_of(self._slots, self._schedule)
        for replica, (*_, reader) in self._slots.feeds.items():
            ahead = self._layout.copies[replica] - 1
            if reader in phase:
                self._copy(replica, tile, f"({step} + {ahead})")
            elif reader in tail and phase == phases[0]:
                with self._code.when(f"{step} > 0"):
                    self._copy(replica, tile, f"({step} + {ahead - 1})")

    def finish(self) -> None:
        """Writes what must come after a barrier of the block, if it has more items."""
        for name in self._names.values():
            self._code.line(f"{name}.finish(thread);")

    def _copy(self, replica: Replica, tile: str, step: str) -> None:
        code, cells, name, feed = self._code, self._cells, self._names[replica], replica.slot
        assert isinstance(feed, Feed)
        last, stride = code.index(cells.last.dim), stride_of(feed.start, cells.kernel.time)
        assert stride is not None
        with code.block():
            cells.bind_time(step)
            along, time = f"i64({code.index(stride)})", code.index(cells.kernel.time.dim)
            source = code.let("auto", f"{self._sources[replica]}[{tile}] + {time} * {along}")
            unit = f"({name}.word * {WORD_BYTES // feed.dtype.itemsize})"
            offset = self._replicas.offset(replica, f"{name}.row", unit)
            place = f"shared + {self._replicas.start(replica, tile, step)} + {offset}"
            is_aligned = code.is_aligned(feed.buffer, WORD_BYTES)
            code.line(f"{name}.copy({step} <= {last}, {place}, {source}, {is_aligned}, {tile}, {step});")
            if self._schedule.exchange == "grid":
                ahead = f"{source} + ({cells.runs_backwards()} ? -{along} : {along}) * {_PREFETCH_STEPS}"
                code.line(f"{name}.bring({step} + {_PREFETCH_STEPS} <= {last}, {ahead}, rank);")
