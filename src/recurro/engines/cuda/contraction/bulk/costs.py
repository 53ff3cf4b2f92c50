"""Estimates how long a bulk product takes in each blocking, and chooses the quickest."""

import functools
from dataclasses import dataclass

from recurro.engines.cuda.contraction.bulk.schedule import GROUP_ROWS, BulkBlocking, BulkShape, candidates
from recurro.engines.cuda.implicit.factors import LINE
from recurro.runtime.cuda.commands import GpuTarget


@dataclass(frozen=True)
class BulkCosts:
    """Clock cycles, fitted to the times of steps and of products in many blockings on an H100."""

    #: From the end of one kernel to the first products of the next, and what a cluster adds.
    launch: float = 5300.0
    cluster: float = 340.0
    #: In a stage: the tensor cores' work for each column of a group, the shared memory's for each line that
    #: is read or written, the wait of a group, and that for a copy, which the slots of the ring share.
    column: float = 2.6
    line: float = 0.89
    stage: float = 250.0
    copy: float = 1600.0
    #: Each line that a block receives, that all blocks together get from L2, and that they get from memory.
    received_line: float = 1.1
    cached_line: float = 0.021
    far_line: float = 0.12
    #: A tile's pointwise work: its wait, and each operation of a thread.
    tile: float = 130.0
    operation: float = 5.3
    #: Each byte that it moves: in one block, and in each of all.
    moved_byte: float = 0.015
    all_moved_byte: float = 0.00021
    #: What all blocks add for a byte that misses L2, and for a store that fills part of a sector.
    far_byte: float = 0.00038
    ragged_store: float = 0.0049
    #: The bytes that L2 keeps from one kernel to the next.
    cached_bytes: float = 33000000.0
    #: Adding the parts of a cluster: the wait, and each byte that a block is sent.
    parts: float = 730.0
    part_byte: float = 0.095
    #: Each sum of a thread, for the scales of a split product.
    scaling: float = 4.8


FITTED = BulkCosts()


@functools.lru_cache(256)
def choose_blocking(shape: BulkShape, target: GpuTarget) -> BulkBlocking:
    return min(candidates(shape, target), key=lambda x: expected_cycles(shape, x, target))


def least_cycles(shape: BulkShape, target: GpuTarget) -> float:
    return expected_cycles(shape, choose_blocking(shape, target), target)


def expected_cycles(
    shape: BulkShape, blocking: BulkBlocking, target: GpuTarget, costs: BulkCosts = FITTED
) -> float:
    """The clusters take their tiles in waves."""
    tiles, resident = blocking.tiles(shape), blocking.resident(target)
    blocks, waves = min(tiles, resident) * blocking.cluster, -(-tiles // resident)
    groups, rows = blocking.rows // GROUP_ROWS, min(blocking.rows, shape.rows)
    products, rest, rounds = 0.0, costs.tile, 1.5 if shape.split else 1
    for numbers, stages in shape.terms:
        columns = blocking.units * len(numbers)
        fetched = rows / (1 + (blocking.common == "operand")) + columns / (1 + (blocking.common == "weights"))
        products += -(-stages // blocking.parts) * _longest(
            rounds * groups * columns * costs.column,
            (rounds * groups * (GROUP_ROWS + columns) + rows + columns) * costs.line,
            rounds * costs.stage,
            costs.copy / (blocking.slots - 1),
            (rows + columns) * costs.received_line,
            blocks * fetched * costs.cached_line,
        )
        rest += shape.split * groups * columns / 2 * costs.scaling
    footprint = shape.weight_lines * LINE + shape.matrices * shape.rows * shape.units * shape.moved
    missed = max(1 - costs.cached_bytes / footprint, 0)
    shared = shape.moved * (costs.all_moved_byte + missed * costs.far_byte)
    shared += missed * shape.ragged * costs.ragged_store
    moved = rows * (shape.moved * costs.moved_byte + blocks * shared)
    rest += blocking.own_units * (shape.operations / 2 * costs.operation + moved)
    rest += (blocking.parts > 1) * (costs.parts + costs.part_byte * blocking.parts_bytes(shape))
    far = shape.weight_lines * costs.far_line * missed
    start = costs.launch + costs.cluster * (blocking.cluster > 1) * (waves if blocking.parts > 1 else 1)
    return start + _longest(waves * products, far) + waves * rest


def _longest(*cycles: float) -> float:
    """Work that overlaps takes a little more than its longest part."""
    return float(sum(x**6 for x in cycles) ** (1 / 6))
