"""The small programs that `fit_cpu.py` times, each with what a record of costs predicts for it."""

import ctypes
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np

from recurro.bench import ceilings
from recurro.engines.cpu.contraction.matrix.schedule import best_tiling, matrix_tiling
from recurro.engines.cpu.contraction.rewrite.split_k import PartialProduct
from recurro.engines.cpu.contraction.schedule import Tiling, choose_tiling
from recurro.engines.cpu.engine import CpuEngine
from recurro.engines.cpu.kernel.costs import VectorCosts
from recurro.engines.cpu.kernel.map_schedule import MapSchedule, costed, schedule_map
from recurro.engines.cpu.llvm.assembler import assemble
from recurro.engines.cpu.llvm.types import INDEX, POINTER
from recurro.engines.cpu.llvm.writer import Module, Writer
from recurro.engines.cpu.machine.microarchitectures import Microarchitecture
from recurro.engines.cpu.machine.target import Target
from recurro.engines.cpu.program.team import write_team
from recurro.ir.dims import Dim
from recurro.ir.dtype import Array, DType
from recurro.ir.signature import Port, Signature
from recurro.lower.kernels import Contraction, Loop, Map, Product, Program, Store, loaded
from recurro.lower.offsets import nominal
from recurro.lower.scalar import Apply, Buffer, Fold, Load, Scalar, Sum, moving, new_axis, position
from recurro.lower.views import number
from recurro.runtime.abi import Context
from recurro.runtime.threads import Team
from recurro.runtime.weights import aligned_bytes

#: A call takes about this long, so that its own cost vanishes.
CYCLES_PER_CALL = 300_000
TRIPS = 50_000
#: Enough meetings to hide the starting of their threads.
MEETINGS = 5000


@dataclass(frozen=True)
class Probe:
    """`run` does some work `repeats` times. `predict` gives a record's estimate of the cycles for one."""

    name: str
    run: Callable[[], object]
    repeats: int
    predict: Callable[[Microarchitecture], float]


def clock(target: Target) -> Probe:
    """A chain of integer instructions, each of which takes one cycle on every processor."""
    code = Writer(Module(target))
    cells = code.parameter(POINTER)
    start, a, b = (code.load(code.at(cells, 8 * n), DType.I64) for n in range(3))
    with code.loop(0, TRIPS, carried=[start]) as each:
        for _ in range(8):
            each.values = [(each.values[0] ^ a) + b]
    code.store(each.values[0], cells)
    function, zeros = ceilings.linked(code), np.zeros(3, np.int64)
    return Probe("clock", lambda: function(zeros.ctypes.data), 16 * TRIPS, lambda _: 1)


def fma_chains(chains: int) -> Probe:
    """One chain of multiply-adds waits for each of them. Many keep the core busy."""
    run, trips = ceilings.fma_chains(chains), ceilings.FMA_TRIPS
    return Probe(f"{chains} chains", run, trips, lambda x: max(x.fma_latency, chains / x.fmas_per_cycle))


def reading(target: Target, size: int) -> Probe:
    """Reads about `size` bytes over and over, from whichever cache holds them. One repeat is one byte."""
    return Probe(
        f"{size} bytes", *ceilings.reading(size), lambda x: 1 / replace(target, costs=x).read_rate(size)
    )


def tiles(target: Target) -> Iterator[Probe]:
    """Products in register tiles of each shape: short ones, deep ones, and one row of tiles that streams."""
    lanes = target.lanes(DType.F32)
    for height, width in itertools.product((1, 2, 3, 4, 6, 8), (1, 2, 3, 4, 6)):
        if height * width + min(height, width) + 1 > target.registers:
            continue
        panel = width * lanes
        streamed = max(1, target.l2_bytes // 3 // (4 * 256 * panel)) * panel
        sizes = [(16 * height, 2 * panel, depths) for depths in ([16], [8, 8], [64])]
        for rows, units, depths in (*sizes, (height, streamed, [256])):
            kernel = _product(rows, units, depths, DType.F32)
            tiling = _tiling(kernel, target, height, width, target.costs)
            assert (tiling.height, tiling.width) == (height, width)
            forced = PartialProduct(*(getattr(kernel, field.name) for field in fields(kernel)), tiling=tiling)
            name = f"{rows} x {units} x {depths} in tiles of {height} x {width}"
            yield _repeated(name, forced, target, partial(_tile_cycles, kernel, target, height, width))


def matrix_tiles(target: Target) -> Iterator[Probe]:
    """Products of bfloat16 on the matrix unit, if there is one: shallow and deep, with few sums and many."""

    def cycles(kernel: Contraction, costs: Microarchitecture) -> float:
        return best_tiling(kernel, replace(target, costs=costs)).product_cycles

    for rows, units, depth in itertools.product((16, 96), (64, 512), (32, 128, 512)):
        if matrix_tiling(kernel := _product(rows, units, [depth], DType.BF16, DType.BF16), target):
            yield _repeated(f"{rows} x {units} x {depth}", kernel, target, partial(cycles, kernel))


def float16_product(target: Target, lanes: int) -> Probe:
    """A product of one row with float16 weights in L2, in vectors of so many lanes."""
    kernel = _product(1, 256, [target.l2_bytes // 2048], DType.F16)
    target = replace(target, costs=replace(target.costs, float16_lanes=lanes))
    cycles = choose_tiling(kernel, target).product_cycles
    return _repeated(f"{lanes} lanes", kernel, target, lambda _: cycles)


def bfloat16_product(target: Target, *, paired: bool) -> Probe:
    """A product in L1, in float32 or `paired` in bfloat16, with the instruction for that if there is one."""
    dtype = DType.BF16 if paired else DType.F32
    kernel = _product(24, 64, [64], dtype, dtype)
    target = replace(target.without_matrix_unit(), costs=replace(target.costs, has_quick_bfloat16=True))
    cycles = choose_tiling(kernel, target).product_cycles
    return _repeated(f"{dtype} product", kernel, target, lambda _: cycles)


def maps(target: Target) -> Iterator[Probe]:
    """Maps in L1, each of which spends most of its time on one kind of work."""
    count, side = 512, 64
    i, row, column = new_axis("i", count), new_axis("row", side), new_axis("column", side)
    x, y = Buffer(DType.F32, 12 * count, "input", 0), Buffer(DType.F32, side * side, "output", 1)

    def at(offset: Dim) -> Scalar:
        return Load(x, offset)

    functions = ("exp", "tanh", "sigmoid", "erf", "log1p")
    values: dict[str, Scalar] = {name: Apply(name, (at(i.dim),)) for name in functions}
    values |= {f"stride {n}": at(n * i.dim) for n in (2, 3, 4, 7, 11)}
    # A gather alone would be done one element at a time.
    values |= {f"gather by {n}": Apply("exp", (at(i.dim * 5 // n),)) for n in (3, 7)}
    kernels = {name: Map((i,), (Store(y, i.dim, value),)) for name, value in values.items()}
    across = Store(y, row.dim * side + column.dim, at(column.dim * side + row.dim))
    kernels["transposition"] = Map((row, column), (across,))
    for vectors in (1, 2, 4):
        k = new_axis("k", length := vectors * target.lanes(DType.F32))
        sums = Store(y, row.dim, Fold("add", (k,), at(row.dim * length + k.dim)))
        kernels[f"sums of {length}"] = Map((row,), (sums,))
    for name, kernel in kernels.items():
        yield _repeated(name, kernel, target, partial(_map_cycles, schedule_map(kernel, target), target))


def meetings(target: Target, cores: Sequence[int]) -> Iterator[Probe]:
    """Threads that each write a part of a state, pass the team's barrier, and read the whole of it.

    They are spread evenly over `cores`, so that they cross between dies if there are several.
    """
    team_code = assemble(write_team(target), target)
    for members in sorted({n for n in (2, 4, 8, len(cores)) if 2 <= n <= len(cores)}):
        spread = [cores[n * (len(cores) - 1) // (members - 1)] for n in range(members)]
        for lines in (0, 8, 32, 128):
            elements, run = 16 * lines * members, _meeting(target, Team(team_code), spread, 64 * lines)
            predict = partial(Microarchitecture.meeting_cycles, members=members, elements=elements)
            yield Probe(f"{members} threads, {elements} elements", run, MEETINGS, predict)


def _meeting(target: Target, team: Team, cores: Sequence[int], own_bytes: int) -> Callable[[], object]:
    code, whole = Writer(Module(target)), own_bytes * len(cores)
    context, barrier, states, member = (code.parameter(x) for x in (POINTER, POINTER, POINTER, INDEX))
    with code.loop(0, MEETINGS) as turn:
        state = code.at(states, (turn.index & 1) * whole)
        with code.loop(0, own_bytes, 64) as line:
            code.store_atomic(turn.index, code.at(state, member * own_bytes + line.index), "monotonic")
        code.call_void(barrier, context, 0, member, len(cores))
        with code.loop(0, whole, 64) as line:
            code.load_atomic(code.at(state, line.index), "monotonic")
    function, record, memory = ceilings.linked(code), Context(team=team.address), aligned_bytes(2 * whole)
    memory.fill(0)

    def take_part(member: int) -> None:
        os.sched_setaffinity(0, [cores[member]])
        function(ctypes.addressof(record), team.barrier, memory.ctypes.data, member)

    def run() -> None:
        with ThreadPoolExecutor(len(cores)) as threads:
            list(threads.map(take_part, range(len(cores))))

    return run


def _product(
    rows: int, units: int, depths: Sequence[int], weights: DType, operands: DType = DType.F32
) -> Contraction:
    """A sum of matrix products, one for each of `depths`."""
    row, unit, products = new_axis("row", rows), new_axis("unit", units), []
    x, y = Buffer(operands, rows * sum(depths), "input", 0), Buffer(DType.F32, rows * units, "output", 1)
    for n, depth in enumerate(depths):
        k, data = new_axis("k", depth), np.full(depth * units, n + 1, weights.numpy)
        operand = Load(x, position(row) * sum(depths) + sum(depths[:n]) + k.dim)
        weight = Load(Buffer(weights, data.size, "constant", data=data), k.dim * units + unit.dim)
        products.append(Product((k,), operand, {0: weight}))
    store = Store(y, position(row) * units + unit.dim, Sum(0, number(0, DType.F32)))
    return Contraction((), moving(row), unit, tuple(products), (store,))


def _tiling(kernel: Contraction, target: Target, height: int, width: int, costs: Microarchitecture) -> Tiling:
    return choose_tiling(kernel, replace(target, costs=costs), widths=[width], heights=[height])


def _tile_cycles(
    kernel: Contraction, target: Target, height: int, width: int, costs: Microarchitecture
) -> float:
    return _tiling(kernel, target, height, width, costs).product_cycles


def _map_cycles(schedule: MapSchedule, target: Target, costs: Microarchitecture) -> float:
    vector_costs = VectorCosts(schedule.kernel.scalars, replace(target, costs=costs))
    return costed(schedule, vector_costs).likely_cost / costs.instructions_per_cycle


def _repeated(
    name: str, kernel: Map | Contraction, target: Target, predict: Callable[[Microarchitecture], float]
) -> Probe:
    """Compiles a loop around a kernel that has one input and one float32 output."""
    repeats = max(2, int(CYCLES_PER_CALL / predict(target.costs)))
    (x,), y = (x for x in loaded(kernel) if x.role == "input"), kernel.stores[0].buffer
    program = Program((x,), (y,), (Loop(new_axis("repeat", repeats), None, (kernel,), "each", ""),))
    signature = Signature((Port("x", x.dtype, (x.size,)),), (Port("y", DType.F32, (y.size,)),), ())
    executable = CpuEngine(1, target).compile(program, signature).executable
    inputs, outputs = ([_aligned(nominal(buffer.size))] for buffer in (x, y))
    return Probe(name, partial(executable.run, inputs, {}, outputs, None), repeats, predict)


def _aligned(count: int) -> Array:
    block = aligned_bytes(4 * count).view(np.float32)
    block.fill(0.5)
    return block
