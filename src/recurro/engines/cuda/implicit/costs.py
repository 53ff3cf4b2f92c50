"""Estimates how long an implicit product takes in each blocking, and chooses the quickest."""

import math
from dataclasses import dataclass

from recurro.engines.cuda.context import typical
from recurro.engines.cuda.implicit.factors import GateTerm, ImplicitProduct
from recurro.engines.cuda.implicit.schedule import Blocking, candidates
from recurro.lower.scalar import walk
from recurro.runtime.cuda.commands import GpuTarget


@dataclass(frozen=True)
class ImplicitCosts:
    """Clock cycles, fitted to the times of several convolutions in many blockings on an H200."""

    #: A processor's work for each sum in a stage: by threads, by warps, and by groups in 32 or 64 columns.
    by_threads: float = 0.25
    by_warps: float = 0.038
    by_narrow_groups: float = 0.048
    by_groups: float = 0.03
    #: Its work for each line that a warp reads from a tile, by threads and by warps.
    thread_line: float = 2.2
    warp_line: float = 0.97
    #: Its work for each line that is copied to a tile, and for each that is computed.
    copied_line: float = 2.4
    computed_line: float = 5.7
    #: A block's wait in a stage: once, for each of its warps, for each chunk that a thread computes, and
    #: for each row of a warp.
    stage: float = 34.0
    warp: float = 69.0
    computed_chunk: float = 140.0
    warp_row: float = 1.2
    #: A block's wait at its start and end, and for each operation of a thread's pointwise work.
    block: float = 620.0
    operation: float = 12.0
    #: The launches of the kernel and of the map that adds its parts, and the work for each sum of a part.
    launch: float = 3700.0
    adding: float = 1700.0
    part_sum: float = 0.29
    #: A processor's work for each operation of that map's pointwise work.
    map_operation: float = 0.069


_FITTED = ImplicitCosts()
#: The same for split products, which only groups multiply.
_SPLIT = ImplicitCosts(
    by_narrow_groups=0.072,
    by_groups=0.071,
    copied_line=5.6,
    computed_line=7.4,
    stage=650.0,
    warp=32.0,
    block=430.0,
    operation=11.0,
    launch=8600.0,
    adding=3800.0,
    part_sum=0.45,
    map_operation=0.0062,
)


def choose_blocking(product: ImplicitProduct, target: GpuTarget, may_cut: bool) -> Blocking:
    offered = (x for x in candidates(product, target) if may_cut or x.parts == 1)
    return min(offered, key=_Estimate(product, target).cycles)


def expected_cycles(product: ImplicitProduct, blocking: Blocking, target: GpuTarget) -> float:
    return _Estimate(product, target).cycles(blocking)


def least_cycles(product: ImplicitProduct, target: GpuTarget) -> float:
    return min(map(_Estimate(product, target).cycles, candidates(product, target)), default=math.inf)


class _Estimate:
    """The cost model of one product."""

    def __init__(self, product: ImplicitProduct, target: GpuTarget) -> None:
        self._product, self._processors = product, target.processors
        self._costs = _SPLIT if product.split else _FITTED
        self._stages = [typical(product.stages(term)) for term in product.terms]
        self._operations = len(walk(store.value for store in product.kernel.stores))

    def cycles(self, blocking: Blocking) -> float:
        """Each processor takes its blocks in waves of as many as are resident."""
        each, costs = -(-blocking.blocks(self._product) // self._processors), self._costs
        waves, rest = divmod(each, blocking.resident)
        time = costs.launch + waves * self._wave(blocking, blocking.resident, costs)
        time += self._wave(blocking, rest, costs) if rest else 0
        sums = each * blocking.tile_rows * blocking.tile_units * len(self._product.gates)
        pointwise = sums / len(self._product.gates) / blocking.parts * self._operations * costs.map_operation
        return time + (blocking.parts > 1) * (costs.adding + sums * costs.part_sum + pointwise)

    def _wave(self, blocking: Blocking, blocks: int, costs: ImplicitCosts) -> float:
        stages = (_stage(term, blocking, blocks, costs) for term in self._product.terms)
        time = sum(count * each for count, each in zip(self._stages, stages, strict=True)) / blocking.parts
        operations = len(self._product.gates) + (self._operations if blocking.parts == 1 else 0)
        units = blocking.rows * blocking.units / 32
        return time + costs.block + units * operations * costs.operation * math.sqrt(blocks)


def _stage(term: GateTerm, blocking: Blocking, blocks: int, costs: ImplicitCosts) -> float:
    """It takes a little more than the longest of: one block's chain of waits, all products, and all loads."""
    own, columns = len(term.gates) * blocking.units, len(term.gates) * blocking.tile_units
    by_groups = costs.by_narrow_groups if own % 64 else costs.by_groups
    for_sum, for_line = {
        "threads": (costs.by_threads, costs.thread_line),
        "warps": (costs.by_warps, costs.warp_line),
        "groups": (by_groups, 0),
    }[blocking.by]
    warps = blocking.down * blocking.across
    products = blocking.tile_rows * columns * for_sum + warps * (blocking.rows + own) * for_line
    loads, chain = 0.0, costs.stage + warps * costs.warp + blocking.rows * costs.warp_row
    for lines, factor in ((blocking.tile_rows, term.operand), (columns, term.weights)):
        loads += lines * (costs.copied_line if factor.copied else costs.computed_line)
        chain += 0 if factor.copied else 8 * lines / blocking.threads * costs.computed_chunk
    return float(((chain + products) ** 4 + (blocks * products) ** 4 + (blocks * loads) ** 4) ** 0.25)
