"""Lists the ways to share an implicit product among blocks: their tiles, and the parts of the depth."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from recurro.engines.cuda.context import typical
from recurro.engines.cuda.implicit.factors import LINE, Gathered, ImplicitProduct
from recurro.runtime.cuda.commands import GpuTarget

#: Tiles start at a multiple of the first, and the driver keeps the second of each block's shared memory.
_ALIGNMENT = _RESERVED_BYTES = 1024
#: The registers of a processor and of a thread, and those that a thread needs for counters and addresses.
_REGISTERS, _THREAD_REGISTERS, _OTHER_REGISTERS = 1 << 16, 255, 24
#: Warps down and across.
_WARPS = ((4, 1), (2, 2), (4, 2), (8, 1), (2, 4))
_MOST_RESIDENT = 4
#: No part of the depth is shorter.
_FEWEST_STAGES = 4


@dataclass(frozen=True)
class Blocking:
    """A block is `down` by `across` warps, each of which sums `rows` rows by `units` units of every gate.

    `by` says what multiplies: each thread, each warp's tensor cores, or those of each group of four warps.
    There is room for `stages` stages, and for `resident` blocks on a processor.
    """

    by: Literal["threads", "warps", "groups"]
    down: int
    across: int
    rows: int
    units: int
    stages: int = 3
    resident: int = 1
    parts: int = 1

    @property
    def threads(self) -> int:
        return 32 * self.down * self.across

    @property
    def tile_rows(self) -> int:
        return self.down * self.rows

    @property
    def tile_units(self) -> int:
        return self.across * self.units

    def lines(self, product: ImplicitProduct, factor: Gathered, rows: int) -> int:
        """The room for the tile of a factor, in lines."""
        multiple = product.stage_depth if factor.transposed else 16
        return -(-rows // multiple) * multiple

    def stage_lines(self, product: ImplicitProduct) -> tuple[int, int]:
        """The room for the operand of any term, and for its weights."""
        terms = product.terms
        # A warp whose columns are an odd multiple of 8 loads 8 more than it uses.
        spare = 8 * any(len(x.gates) * self.units % 16 for x in terms)
        return (
            max(self.lines(product, x.operand, self.tile_rows) for x in terms),
            max(self.lines(product, x.weights, len(x.gates) * self.tile_units + spare) for x in terms),
        )

    def pitch(self, product: ImplicitProduct) -> int:
        """How far apart the rows of the block's sums lie, so that a warp stores them in different banks."""
        return len(product.gates) * self.tile_units | 8

    def low_lines(self, product: ImplicitProduct) -> int:
        """The room for the low parts of one stage's weights, which groups can read only from a tile."""
        return self.stage_lines(product)[1] if product.split else 0

    def shared_bytes(self, product: ImplicitProduct) -> int:
        stages = LINE * (self.stages * sum(self.stage_lines(product)) + 2 * self.low_lines(product))
        return _ALIGNMENT + max(stages, 4 * self.tile_rows * self.pitch(product))

    def blocks(self, product: ImplicitProduct) -> int:
        batch, rows, units = product.sizes
        return batch * -(-rows // self.tile_rows) * -(-units // self.tile_units) * self.parts

    def registers(self, product: ImplicitProduct) -> int:
        """About as many as a thread needs: for its sums, its fragments, its loads, and all else."""
        sums = self.rows * self.units * len(product.gates) // 32
        factors = (
            ((self.tile_rows, x.operand), (len(x.gates) * self.tile_units, x.weights)) for x in product.terms
        )
        loads = (
            max(sum(lines * (16 if x.copied else 32) for lines, x in pair) for pair in factors)
            // self.threads
        )
        if product.split:
            sums += self.rows * self.units * max(len(x.gates) for x in product.terms) // 32 + 2 * self.rows
        return sums + self.rows + loads + _OTHER_REGISTERS


def candidates(product: ImplicitProduct, target: GpuTarget) -> Iterator[Blocking]:
    """The blockings that fit the GPU. A cut depth gives the processors whole waves of blocks."""
    stages = sum(typical(product.stages(term)) for term in product.terms)
    most = stages // _FEWEST_STAGES
    for shape in _shapes(product, target):
        blocks = shape.blocks(product)
        counts = (min(waves * target.processors // blocks, most) for waves in (1, 2, 3, 4, 6))
        for parts in sorted({1, *(count for count in counts if count > 1)}):
            wanted = -(-blocks * parts // target.processors)
            if fitted := _fitted(product, replace(shape, parts=parts), wanted, -(-stages // parts), target):
                yield fitted


def _fitted(
    product: ImplicitProduct, shape: Blocking, wanted: int, stages: int, target: GpuTarget
) -> Blocking | None:
    """The shape with as many of the `wanted` blocks resident as fit, and then with the most stages."""
    most = min(wanted, _MOST_RESIDENT, _REGISTERS // (shape.registers(product) * shape.threads))
    for resident, count in itertools.product(range(most, 0, -1), (4, 3)):
        fitted = replace(shape, stages=min(count, stages + 1), resident=resident)
        each = fitted.shared_bytes(product) + _RESERVED_BYTES
        if each * resident <= target.shared_bytes + _RESERVED_BYTES:
            return fitted
    return None


def _shapes(product: ImplicitProduct, target: GpuTarget) -> Iterator[Blocking]:
    """The smallest is always among them, and always fits."""
    by: Literal["threads", "warps"] = "warps" if product.is_on_cores else "threads"
    for (down, across), rows, units in itertools.product(_WARPS, (16, 32, 64), (8, 16, 32, 64, 128, 256)):
        is_wide = all(len(term.gates) * units % 32 == 0 for term in product.terms)
        by_groups = by == "warps" and target.capability == 90 and across == 1 and rows < 64 and is_wide
        shape = Blocking("groups" if by_groups else by, down, across, rows, units)
        if product.split and not (by_groups and rows == 16):
            continue
        is_padding = units > (32 if product.split else 8) and shape.tile_units >= 2 * product.sizes[2]
        is_lopsided = not by_groups and units > 8 and units * len(product.gates) > 64
        if not (is_padding or is_lopsided or shape.registers(product) > _THREAD_REGISTERS):
            yield shape
