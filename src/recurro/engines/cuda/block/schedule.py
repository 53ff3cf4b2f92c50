"""Chooses a block's threads, how early it copies and computes, and where its buffers lie."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from recurro.engines.cuda.block.factors import with_stored_factors
from recurro.engines.cuda.block.folds import with_shared_folds
from recurro.engines.cuda.block.layouts import MatrixLayout
from recurro.engines.cuda.block.lean import Room, in_lean_phases
from recurro.engines.cuda.block.masks import with_masks_in_bits
from recurro.engines.cuda.block.memory import in_registers, in_shared_memory
from recurro.engines.cuda.block.phases import in_phases, with_early_copies
from recurro.engines.cuda.block.spread import COPYING_THREADS
from recurro.engines.cuda.block.steps import (
    expanded,
    in_one_stage,
    in_rows,
    is_chunk_loop,
    loads_in,
    most_points,
)
from recurro.engines.cuda.block.streaming import with_streamed_inputs
from recurro.engines.cuda.block.tasks import Part, Passes, Task, as_tasks, private_buffers
from recurro.engines.cuda.block.transfers import with_copies
from recurro.engines.cuda.block.vectors import with_inlined_vectors
from recurro.engines.cuda.context import HALVES, CudaContext
from recurro.ir.dims import bounds
from recurro.lower.kernels import Contraction, Kernel, Map, Recurrence, Step, all_kernels
from recurro.lower.scalar import Buffer, Load

_REGISTERS, _THREAD_REGISTERS = 1 << 16, 255
#: A thread's registers for addresses and for the values in passing.
_SPARE_REGISTERS = 40
#: The shared memory that the system takes for each block.
_RESERVED_BYTES = 1024
_MOST_RESIDENT = 4
_FEW_THREADS = 128
_ANY_GROWTH = 1 << 30


class _Order(NamedTuple):
    """The tiles in a ring, or 0 if nothing is copied early, and the bytes that a task may add to come early.

    `worth` is the speed of a block that is thought to follow.
    """

    stages: int
    hurry: int
    worth: float


_LATE = _Order(0, 0, 0.6)
_IN_LOOPS = (
    _Order(3, _ANY_GROWTH, 1),
    _Order(2, _ANY_GROWTH, 0.9),
    _Order(2, 0, 0.8),
    _LATE._replace(worth=0.3),
)
_IN_ONE_PASS = _Order(1, _ANY_GROWTH, 1), _Order(1, 0, 0.9), _LATE


@dataclass(frozen=True)
class BlockSchedule:
    """A buffer of the block that is neither in `registers` nor in `addresses` lies in global memory.

    If there are `rings`, couriers follow its `threads`, and each of their tiles is there so many times.
    `sizes` are in bytes.
    """

    threads: int
    rings: Mapping[Buffer, int]
    parts: tuple[Part, ...]
    layouts: Mapping[Buffer, MatrixLayout]
    sizes: Mapping[Buffer, int]
    #: The elements that each thread has.
    registers: Mapping[Buffer, int]
    addresses: Mapping[Buffer, int]
    shared_bytes: int
    #: How many blocks fit on a processor.
    resident: int

    def is_harmless(self, load: Load) -> bool:
        """Whether it stays within the block's memory in all threads and turns, even past its buffer's end."""
        buffer, (low, high) = load.buffer, bounds(load.offset)
        if buffer not in self.addresses:
            return buffer in self.registers or (low >= 0 and high < bounds(buffer.size)[0])
        start = self.addresses[buffer] + (self.rings.get(buffer, 1) - 1) * self.sizes[buffer]
        return low >= 0 and start + high * buffer.dtype.itemsize < self.shared_bytes

    @property
    def spilled(self) -> list[Buffer]:
        return [x for x in self.layouts if x not in self.registers and x not in self.addresses]


def choose_schedule(
    steps: Sequence[Step], outer: Collection[Buffer], blocks: int, context: CudaContext
) -> BlockSchedule:
    """The schedule for about so many blocks. The `outer` buffers are those that are not a block's own."""
    steps = with_stored_factors(list(expanded(steps, _plain)), context)
    steps, has_loop = with_streamed_inputs(steps, outer), any(map(is_chunk_loop, steps))
    wanted = min(-(-blocks // context.target.processors), _MOST_RESIDENT) if has_loop else _MOST_RESIDENT
    orders = _IN_LOOPS if has_loop else _IN_ONE_PASS
    options = sorted(itertools.product(orders, range(1, wanted + 1)), key=lambda x: -x[0].worth * x[1])
    for threads, least in threads_for(steps, has_loop):
        planner = _Planner(steps, outer, threads, context)
        for order, resident in options:
            if resident >= least and (schedule := planner.plan(order, resident)) and not schedule.spilled:
                return schedule
    schedule = planner.plan(_LATE, 1)
    assert schedule is not None
    return schedule


def threads_for(steps: Sequence[Step], has_loop: bool) -> list[tuple[int, int]]:
    """The numbers of threads to try, each with the fewest resident blocks at which it is good.

    One group of warps has the least overhead, and may keep left factors in registers.
    """
    products = [x for x in all_kernels(steps) if isinstance(x, Contraction)]
    factors = (x for kernel in products for product in kernel.products for x in loads_in(product.scalars))
    is_light = all(x.buffer.dtype in HALVES for x in factors) or not has_loop
    is_small = all(most_points((*x.batch, *x.rows, x.unit)) <= 32 * _FEW_THREADS for x in products)
    return [*[(_FEW_THREADS, 1 if has_loop else 3)] * (is_light and is_small), (2 * _FEW_THREADS, 1)]


def _plain(kernel: Kernel) -> list[Step]:
    if isinstance(kernel, Recurrence):
        return [in_one_stage(kernel)]
    return [in_rows(kernel) if isinstance(kernel, Map) else kernel]


class _Planner:
    def __init__(
        self, steps: Sequence[Step], outer: Collection[Buffer], threads: int, context: CudaContext
    ) -> None:
        self._threads, self._room = threads, context.target.shared_bytes
        steps = list(with_inlined_vectors(with_copies(steps, outer, threads), outer, threads))
        steps = with_shared_folds(steps, threads)
        tasks, self._layouts = as_tasks(steps, outer, threads, context)
        self._private, self._tasks = private_buffers(tasks, self._layouts), with_masks_in_bits(tasks)
        self._sizes = {buffer: layout.bytes for buffer, layout in self._layouts.items()}
        self._orders: dict[_Order, tuple[Part, ...]] = {}

    def plan(self, order: _Order, resident: int) -> BlockSchedule | None:
        """None if so many blocks have too few registers for a task, or too little room for the couriers."""
        sizes, private = self._sizes, self._private
        if order not in self._orders:
            tasks = with_early_copies(self._tasks, self._layouts) if order.stages else self._tasks
            self._orders[order] = in_phases(tasks, private, sizes, order.hurry)
        parts, room = self._orders[order], (self._room + _RESERVED_BYTES) // resident - _RESERVED_BYTES
        loops = (part for part in parts if isinstance(part, Passes))
        rings = {x: order.stages if is_filled else 2 for loop in loops for x, is_filled in loop.rings.items()}
        everyone = self._threads + COPYING_THREADS * bool(rings)
        limit = min(_REGISTERS // (everyone * resident) // 8 * 8, _THREAD_REGISTERS) - _SPARE_REGISTERS
        plain = [x for x in self._tasks if isinstance(x, Task)]
        if order is _LATE and len(plain) == len(self._tasks):
            parts = in_lean_phases(plain, private, sizes, Room(room, limit, self._threads))
        registers, needed = in_registers(parts, private, limit)
        if needed > limit and resident > 1:
            return None
        parts = in_phases(parts, registers, sizes, 0) if len(registers) < len(private) else parts
        whole = {x: size * rings.get(x, 1) for x, size in sizes.items() if x not in registers}
        addresses = in_shared_memory(parts, whole, room)
        if not rings.keys() <= addresses.keys():
            return None
        used = max((address + whole[x] for x, address in addresses.items()), default=0)
        return BlockSchedule(
            self._threads,
            rings,
            parts,
            self._layouts,
            sizes,
            registers,
            addresses,
            used,
            resident,
        )
