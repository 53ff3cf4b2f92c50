"""A block's tasks are ordered so that their buffers fit, and otherwise come as early as they can."""

import pytest

from recurro.engines.cuda.block.lean import Room, in_lean_phases
from recurro.engines.cuda.block.memory import in_shared_memory
from recurro.engines.cuda.block.spread import spread_of
from recurro.engines.cuda.block.tasks import Barrier, Task
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map, Store
from recurro.lower.scalar import Buffer, Load, new_axis

THREADS, BYTES = 128, 1024


def copy(target, source):
    axis = new_axis("i", BYTES // 4)
    kernel = Map((axis,), (Store(target, axis.dim, Load(source, axis.dim)),))
    return Task(kernel, spread_of(kernel, THREADS))


@pytest.mark.parametrize(("tiles", "barriers"), [(4, 1), (2, 3), (1, 7)])
def test_copies_wait_until_there_is_room_for_them(tiles, barriers):
    inputs, own, outputs = ([Buffer(DType.F32, BYTES // 4) for _ in range(4)] for _ in range(3))
    entering, leaving = list(map(copy, own, inputs)), list(map(copy, outputs, own))
    sizes = dict.fromkeys(own, BYTES)
    parts = in_lean_phases([*entering, *leaving], {}, sizes, Room(tiles * BYTES, 64, THREADS))
    assert in_shared_memory(parts, sizes, tiles * BYTES).keys() == sizes.keys()
    assert parts.count(Barrier()) == barriers
    for first, second in zip(entering, leaving, strict=True):
        assert Barrier() in parts[parts.index(first) : parts.index(second)]
