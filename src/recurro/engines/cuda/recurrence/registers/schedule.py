"""Chooses how the points and the steps of a register scan are divided among threads."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from recurro.engines.cuda.context import typical
from recurro.engines.cuda.gpus import costs_of
from recurro.engines.cuda.maps.runs import WIDEST, loads_along
from recurro.engines.cuda.recurrence.registers.form import RegisterScan, following_from
from recurro.engines.cuda.recurrence.registers.linear import ChunkSummary
from recurro.ir.dims import Dim, Symbol, substitute, symbols_of
from recurro.lower.kernels import Store
from recurro.lower.offsets import is_multiple, step_along
from recurro.lower.scalar import Apply, Fold, Load, Read, Scalar, extent, walk
from recurro.runtime.cuda.commands import GpuTarget

WARP = 32
_LARGEST_TEAM, _MOST_POINTS, _MOST_AXES, _MOST_BLOCKS = 256, 64, 3, 16
_PARTS, _BATCHES = (1, 4, 8), (16, 8, 4, 2, 1)
#: The most instructions in a batch of steps, which is unrolled.
_MOST_CODE = 1200
#: The instructions of the scalar functions that take more than one.
_INSTRUCTIONS = {"exp": 3, "sigmoid": 6, "div": 9, "sqrt": 9} | dict.fromkeys(
    ("tanh", "log", "log1p", "expm1", "pow", "erf", "erfc", "sin", "cos", "atan", "rem"), 18
)
_SECTOR, _LINE, _QUARTERS, _REGISTERS = 32, 128, 4, 1 << 16
#: A length that is not known is taken to be long, since short sequences take little time in any schedule.
_TYPICAL_STEPS = 1 << 16
#: What the kernels for chunks of time cost however short the sequence is, counted in launches.
CHUNKS_LAUNCHES = 4


class Spread(NamedTuple):
    """Neighbouring threads take `lanes` runs of `run` points of an axis, and do so `repeats` times."""

    run: int = 1
    lanes: int = 1
    repeats: int = 1

    @property
    def held(self) -> int:
        return self.run * self.repeats


@dataclass(frozen=True)
class ScanSchedule:
    """A team of threads takes one tile of points, which has all of each axis that is folded.

    `spreads` go from the axis of neighbouring lanes outwards. A block has `parts` teams, each of which takes
    the next `batch` steps of the same tile. A thread loads one batch while it computes the one before.
    """

    spreads: tuple[tuple[Symbol, Spread], ...]
    team: int
    parts: int
    batch: int
    #: How many blocks a processor must have registers for.
    resident: int

    @property
    def stride(self) -> int:
        """The steps that a block takes at a time."""
        return self.parts * self.batch


class Choice(NamedTuple):
    """A schedule, the number of chunks that time is cut into for other blocks, and the cycles of a step."""

    schedule: ScanSchedule
    chunks: int
    cycles: float


class _Access(NamedTuple):
    """A load or a store: its axes with their strides, from the finest, and how often a step makes it."""

    strides: tuple[tuple[Symbol, int], ...]
    itemsize: int
    share: float
    is_fetched: bool


def ranked_choices(scan: RegisterScan, summary: ChunkSummary | None, target: GpuTarget) -> list[Choice]:
    """All that fit, from the quickest. Only with a summary can they take several steps at the same time."""
    model = _CostModel(scan, summary, target)
    return sorted((x for spreads in model.layouts() for x in model.choices(spreads)), key=lambda x: x.cycles)


class _CostModel:
    def __init__(self, scan: RegisterScan, summary: ChunkSummary | None, target: GpuTarget) -> None:
        self._scan, self._target, self._gpu = scan, target, costs_of(target)
        long: dict[Symbol, Dim] = {x: typical(x.dim, _TYPICAL_STEPS) for x in symbols_of(extent(scan.step))}
        self._sizes = {axis: typical(substitute(extent(axis), long)) for axis in scan.axes}
        self._folds = [x for x in walk(scan.scalars) if isinstance(x, Fold) and scan.is_fold(x)]
        self._folded = {axis for fold in self._folds for axis in fold.axes}
        self._work = self._instructions(scan.scalars)
        self._held = Counter(self._axes(x.value) for x in scan.variables)
        self._summary = summary and (
            self._instructions([x.following for x in summary.variables]),
            Counter(self._axes(x.value) for x in summary.variables),
        )
        self._steps = typical(substitute(scan.end, dict.fromkeys(scan.outer, 0)), _TYPICAL_STEPS)
        once = 1 / self._steps
        loads = [x for x in walk(scan.scalars) if isinstance(x, Load)]
        self._steady = Counter(self._axes(x) for x in loads if scan.step not in x.symbols)
        ends: list[Load | Store] = [*scan.finals, *loads_along(x.initial for x in scan.variables)]
        self._accesses = [
            *(self._access(x, 1, True) for x in loads if scan.step in x.symbols),
            *(self._access(x, once, False) for x in loads if scan.step not in x.symbols),
            *(self._access(x, 1, False) for x in scan.stores),
            *(self._access(x, once, False) for x in ends),
        ]

    def layouts(self) -> Iterator[dict[Symbol, Spread]]:
        """The folded axes are spread, and those along which most bytes are neighbours."""
        nearness = Counter[Symbol]()
        for access in self._accesses:
            size = access.share * access.itemsize * math.prod(self._sizes[x] for x, _ in access.strides)
            nearness.update({axis: int(size) // stride for axis, stride in access.strides})
        order = sorted((x for x in self._scan.axes if x not in self._scan.outer), key=lambda x: -nearness[x])
        free = [x for x in order if x not in self._folded][: max(_MOST_AXES - len(self._folded), 1)]
        axes = [x for x in order if x in self._folded or x in free]
        folded = math.prod(self._sizes[x] for x in self._folded)
        most = _LARGEST_TEAM if folded > 4 * WARP else WARP
        least = min(WARP, math.prod(1 << (self._sizes[x].bit_length() - 1) for x in axes))
        pending: list[tuple[dict[Symbol, Spread], int, int]] = [({}, 1, 1)]
        for axis in axes:
            pending = [
                ({**spreads, axis: x}, lanes * x.lanes, held * x.held)
                for x in self._spreads(axis)
                for spreads, lanes, held in pending
                if lanes * x.lanes <= most and held * x.held <= _MOST_POINTS
            ]
        for spreads, lanes, _ in pending:
            if lanes >= least and (lanes <= WARP or all(spreads[x].lanes == 1 for x in free)):
                yield spreads | {x: Spread() for x in self._scan.axes if x not in spreads}

    def _spreads(self, axis: Symbol) -> Iterator[Spread]:
        size = self._sizes[axis]
        for run, power in itertools.product((1, 2, 4, 8), range(_LARGEST_TEAM.bit_length())):
            if is_multiple(extent(axis), run) and run << power < 2 * size:
                yield Spread(run, 1 << power, -(-size // (run << power)) if axis in self._folded else 1)

    def choices(self, spreads: Mapping[Symbol, Spread]) -> Iterator[Choice]:
        gpu, processors = self._gpu, self._target.processors

        def count(by_axes: Mapping[frozenset[Symbol], int]) -> int:
            return sum(n * math.prod(spreads[x].held for x in axes) for axes, n in by_axes.items())

        team = max(math.prod(x.lanes for x in spreads.values()), WARP)
        tiles = math.prod(-(-self._sizes[axis] // (x.held * x.lanes)) for axis, x in spreads.items())
        issued, lines, moved, fetched = self._traffic(spreads, team // WARP)
        work, waits = count(self._work) + issued, 0.0
        if team > WARP and self._overflows(count(Counter(map(self._axes, self._folds))), team):
            return
        for fold in self._folds:
            rounds = math.log2(math.prod(spreads[x].lanes for x in fold.axes))
            shuffles = rounds * count({self._axes(fold): 1})
            work, lines = work + 2 * shuffles, lines + shuffles
            waits += gpu.total_latency * rounds / 2 + gpu.block_latency * (team > WARP and rounds > 0)
        held = count(self._held)
        registers = gpu.base_registers + 2 * held + count(self._steady)
        summing, sums = map(count, self._summary) if self._summary else (0, 0)
        for parts in _PARTS if self._summary and team == WARP else (1,):
            spare = min(_REGISTERS // (team * parts), 255) - registers - (held + sums) * (parts > 1)
            fitting = (n for n in _BATCHES if 2 * n * fetched <= spare and (n == 1 or n * work <= _MOST_CODE))
            if (batch := next(fitting, 0)) == 0 or self._overflows(sums * (parts > 1), team * parts):
                continue
            exchange = (parts * (sums + 6 * held) + gpu.block_latency) / batch
            own = work + (summing + exchange) * (parts > 1)
            used = min((registers + 2 * batch * fetched + sums * (parts > 1)) * 5 // 4, 255)
            resident = min(_REGISTERS // (team * parts * used) or 1, _MOST_BLOCKS)
            alone = (gpu.lone_warp_factor * own + waits + gpu.memory_latency / batch) / parts
            more = (processors * n // tiles for n in (1, 2, 4, 8) if self._summary and n <= resident)
            for chunks in dict.fromkeys([1, *(n for n in more if n > 2)]):
                blocks = -(-tiles * chunks // processors)
                warps = blocks * parts * team // WARP
                bounds = (
                    alone * -(-blocks // resident),
                    own * -(-warps // _QUARTERS) / parts,
                    lines * warps / parts,
                    moved * blocks / gpu.l2_rate,
                    moved * tiles * chunks / processors / gpu.memory_rate,
                )
                # Limits that are close to each other add up in part. The first batch waits for its loads and
                # its instructions, and the last is seldom full.
                cycles = math.cbrt(sum(x**3 for x in bounds)) * (1 / chunks + parts * batch / self._steps)
                if chunks > 1:
                    passed = 8 * (sums + held) * team * tiles / processors / gpu.memory_rate
                    fixed = CHUNKS_LAUNCHES * gpu.launch + chunks * (gpu.chunk_summary + passed)
                    cycles = cycles * gpu.chunked_factor + fixed / self._steps
                schedule = ScanSchedule(tuple(spreads.items()), team, parts, batch, min(blocks, resident))
                yield Choice(schedule, chunks, cycles)

    def _overflows(self, values: int, threads: int) -> bool:
        """Whether threads that each pass on so many values might take too much of the shared memory."""
        return 8 * values * threads > self._target.shared_bytes // 2

    def _traffic(self, spreads: Mapping[Symbol, Spread], warps: int) -> tuple[float, float, float, int]:
        """For one step: a warp's loads and stores and the lines that they touch, the bytes that a team moves,
        and the registers that a thread's loads fill."""
        issued, lines, moved, fetched = 0.0, 0.0, 0.0, 0
        for strides, itemsize, share, is_fetched in self._accesses:
            held = lanes = run = span = 1
            for axis, stride in strides:
                x = spreads[axis]
                held, lanes = held * x.held, lanes * x.lanes
                run = min(x.run, WIDEST // itemsize) if stride == 1 else run
                span *= min(x.held * x.lanes, self._sizes[axis]) if stride == span else 1
            count, size = held // run, held * lanes * itemsize
            pieces = max(held * lanes / span, 1)
            issued += share * count
            lines += share * max(count * max(min(pieces, lanes / warps) / 2, 1), size / warps / _LINE)
            # What several tiles read comes from L2. Each piece costs memory a little more than its sectors.
            is_shared = math.prod(self._sizes[x] for x, _ in strides) * 4 <= math.prod(self._sizes.values())
            moved += share * (max(size, pieces * _SECTOR) + pieces * _SECTOR / 2) / (1 + 3 * is_shared)
            fetched += count * -(-run * itemsize // 4) * is_fetched
        return issued, lines, moved, fetched

    def _axes(self, scalar: Scalar) -> frozenset[Symbol]:
        return scalar.symbols.intersection(self._scan.axes)

    def _instructions(self, roots: list[Scalar]) -> Counter[frozenset[Symbol]]:
        """The instructions of a step for each point, by the axes that they run along."""
        found = Counter[frozenset[Symbol]]()
        for x in following_from(roots, lambda x: isinstance(x, Read) or self._scan.step in x.symbols):
            if isinstance(x, Fold):
                found[self._axes(x.body)] += 1
            elif isinstance(x, Apply):
                found[self._axes(x)] += _INSTRUCTIONS.get(x.function, 1)
            elif isinstance(x, Load):
                found[self._axes(x)] += x.buffer.dtype is not x.dtype
        return found

    def _access(self, access: Load | Store, share: float, is_fetched: bool) -> _Access:
        own = (axis for axis in self._scan.axes if axis in symbols_of(access.offset))
        strides = sorted(((x, abs(step_along(access.offset, x)) or 1) for x in own), key=lambda pair: pair[1])
        return _Access(tuple(strides), access.buffer.dtype.itemsize, share, is_fetched)
