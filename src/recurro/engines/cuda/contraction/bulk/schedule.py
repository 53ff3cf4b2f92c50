"""Describes a bulk product, and lists the ways to share it among blocks."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from recurro.engines.cuda.contraction.bulk.tile_order import UNIT_GROUP
from recurro.engines.cuda.implicit.factors import LINE
from recurro.ir.dtype import DType
from recurro.runtime.cuda.commands import GpuTarget

GROUP_ROWS, GROUP_THREADS = 64, 128
#: The registers of a thread that multiplies, and those of them that its sums may take.
REGISTERS, _SUM_REGISTERS = 232, 192
#: As in bulk.cuh: the bytes of a line of a `PlainTile`, and the room for the barriers.
PLAIN_LINE, _BARRIER_BYTES = 80, 384
_FEWEST_SLOTS, _MOST_SLOTS, _MOST_COLUMNS = 3, 20, 256
_UNITS, _PARTS = (16, 32, 48, 64, 96, 128, 192, 256), (2, 3, 4, 6, 8)


@dataclass(frozen=True)
class BulkShape:
    """The typical sizes of a bulk product, and all else that its blocking depends on.

    Each of `terms` is a product: the numbers of its sums, and its stages. If it is `split`, its `dtype` is
    float32.
    """

    matrices: int
    rows: int
    units: int
    terms: tuple[tuple[tuple[int, ...], int], ...]
    dtype: DType
    split: bool
    #: The pointwise work for one unit: its operations, the bytes that it moves, and those of its stores whose
    #: rows do not begin with a sector of memory.
    operations: int
    moved: int
    ragged: int

    @cached_property
    def gates(self) -> list[tuple[int, ...]]:
        """The sums of each array of registers. Products with the same sums share one."""
        return list(dict.fromkeys(numbers for numbers, _ in self.terms))

    @property
    def weight_lines(self) -> int:
        return self.matrices * self.units * sum(len(numbers) * stages for numbers, stages in self.terms)

    @property
    def work(self) -> int:
        """The multiply-adds."""
        return self.rows * self.weight_lines * LINE // self.dtype.itemsize

    @property
    def widest(self) -> int:
        return max(map(len, self.gates))

    @property
    def sums(self) -> int:
        return sum(map(len, self.gates))


@dataclass(frozen=True)
class BulkBlocking:
    """A tile is `rows` by `units` units of every sum, and a block has room for `slots` stages of it.

    The blocks of a cluster either take `parts` of one tile's depth, or are a pair with a factor in `common`.
    """

    rows: int
    units: int
    slots: int = 0
    parts: int = 1
    common: Literal["none", "operand", "weights"] = "none"

    @property
    def threads(self) -> int:
        """Those that multiply."""
        return self.rows // GROUP_ROWS * GROUP_THREADS

    @property
    def cluster(self) -> int:
        return self.parts if self.common == "none" else 2

    @property
    def span(self) -> tuple[int, int]:
        """The rows and the units that a cluster takes at once."""
        return self.rows * (1 + (self.common == "weights")), self.units * (1 + (self.common == "operand"))

    @property
    def own_units(self) -> int:
        """Those whose pointwise work a block does. The last block of a cluster may have fewer."""
        return -(-self.units // (self.parts * UNIT_GROUP)) * UNIT_GROUP

    def tiles(self, shape: BulkShape) -> int:
        """Those of whole clusters."""
        return shape.matrices * -(-shape.rows // self.span[0]) * -(-shape.units // self.span[1])

    def resident(self, target: GpuTarget) -> int:
        """The clusters that run at once."""
        return dict(target.clusters).get(self.cluster, 0) if self.cluster > 1 else target.processors

    def stage_bytes(self, shape: BulkShape) -> int:
        return LINE * (self.rows + self.units * shape.widest)

    def plain_lines(self, shape: BulkShape) -> int:
        """The lines of each group's `PlainTile`."""
        return (GROUP_ROWS + self.units * shape.widest) * shape.split

    def parts_bytes(self, shape: BulkShape) -> int:
        """The bytes of sums that each block of a cluster is sent."""
        return 4 * self.rows * self.own_units * self.parts * shape.sums * (self.parts > 1)

    def plain_start(self, shape: BulkShape) -> int:
        return _BARRIER_BYTES + max(self.slots * self.stage_bytes(shape), self.parts_bytes(shape))

    def shared_bytes(self, shape: BulkShape) -> int:
        return self.plain_start(shape) + PLAIN_LINE * self.plain_lines(shape) * self.rows // GROUP_ROWS

    def sum_registers(self, shape: BulkShape) -> int:
        """A split product has three arrays while it multiplies. The first product's sums are one of them."""
        return self.units // 2 * (shape.sums + shape.split * (2 + (len(shape.terms) > 1)) * shape.widest)


def candidates(shape: BulkShape, target: GpuTarget) -> Iterator[BulkBlocking]:
    """The blockings that fit the GPU. There are none if a unit has too many sums."""
    stages = min(stages for _, stages in shape.terms)
    for rows, units in itertools.product((GROUP_ROWS, 2 * GROUP_ROWS), _UNITS):
        plain = BulkBlocking(rows, units)
        is_padding = rows >= 2 * max(shape.rows, GROUP_ROWS) or units >= 2 * max(shape.units, UNIT_GROUP)
        if is_padding or units * shape.widest > _MOST_COLUMNS or plain.sum_registers(shape) > _SUM_REGISTERS:
            continue
        slots = min(
            (target.shared_bytes - plain.shared_bytes(shape)) // plain.stage_bytes(shape), _MOST_SLOTS
        )
        plain = replace(plain, slots=slots)
        cut = [replace(plain, parts=n) for n in _PARTS if 2 * n <= stages]
        pairs = [replace(plain, common="weights")] * (shape.rows > rows)
        pairs += [replace(plain, common="operand")] * (shape.units > units)
        for x in (plain, *(x for x in cut if (x.parts - 1) * x.own_units < units), *pairs):
            if slots >= _FEWEST_SLOTS and x.resident(target) and x.shared_bytes(shape) <= target.shared_bytes:
                yield x
