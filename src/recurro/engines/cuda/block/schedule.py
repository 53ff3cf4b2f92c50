"""Chooses a block's threads, how early it copies and computes, and where its buffers lie."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from recurro.engines.cuda.block.factors import with_stored_factors
from recurro.engines.cuda.block.folds import with_shared_folds
from recurro.engines.cuda.block.layouts import MatrixLayout
from recurro.engines.cuda.block.masks import with_masks_in_bits
from recurro.engines.cuda.block.memory import in_registers, in_shared_memory
from recurro.engines.cuda.block.phases import in_phases, with_early_copies
from recurro.engines.cuda.block.spread import COPYING_THREADS
from recurro.engines.cuda.block.steps import expanded, in_one_stage, in_rows, kernels_in, most
from recurro.engines.cuda.block.tasks import Part, Passes, as_tasks, private_buffers
from recurro.engines.cuda.block.transfers import is_chunk_loop, with_copies
from recurro.engines.cuda.context import CudaContext
from recurro.lower.kernels import Kernel, Map, Recurrence, Step, stored
from recurro.lower.scalar import Buffer

_REGISTERS, _THREAD_REGISTERS = 1 << 16, 255
#: A thread's registers for addresses and for the values in passing.
_SPARE_REGISTERS = 48
#: The shared memory that the system takes for each block.
_RESERVED_BYTES = 1024
_ALIGNMENT = 128
_MOST_RESIDENT = 4
_ANY_GROWTH = 1 << 30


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

    @property
    def spilled(self) -> list[Buffer]:
        return [x for x in self.layouts if x not in self.registers and x not in self.addresses]


def choose_schedule(
    steps: Sequence[Step], outer: Collection[Buffer], blocks: int, context: CudaContext
) -> BlockSchedule:
    """The schedule for about so many blocks. The `outer` buffers are those that are not a block's own."""
    steps = with_stored_factors(list(expanded(steps, _plain)), context)
    wanted = min(-(-blocks // context.target.processors), _MOST_RESIDENT)
    wanted = wanted if any(map(is_chunk_loop, steps)) else _MOST_RESIDENT
    found = []
    for schedule in _candidates(steps, outer, threads_for(steps, outer, wanted), wanted, context):
        found.append(schedule)
        if schedule.resident == wanted and not schedule.spilled:
            break
    return min(found, key=lambda x: (sum(x.sizes[buffer] for buffer in x.spilled), -x.resident))


def threads_for(steps: Sequence[Step], outer: Collection[Buffer], wanted: int) -> int:
    largest = max(most(x.size) for kernel in kernels_in(steps) for x in stored(kernel) if x not in outer)
    return 128 if largest <= 1024 else 256


def _plain(kernel: Kernel) -> list[Step]:
    if isinstance(kernel, Recurrence):
        return [in_one_stage(kernel)]
    return [in_rows(kernel) if isinstance(kernel, Map) else kernel]


def _candidates(
    steps: Sequence[Step], outer: Collection[Buffer], threads: int, wanted: int, context: CudaContext
) -> Iterator[BlockSchedule]:
    """From the one that waits least to the one that needs the least memory."""
    steps = with_shared_folds(with_copies(steps, outer, threads), threads)
    tasks, layouts = as_tasks(steps, outer, threads, context)
    private, room = private_buffers(tasks, layouts), context.target.shared_bytes
    sizes = {
        x: -(-layout.elements * x.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for x, layout in layouts.items()
    }
    tasks = with_masks_in_bits(tasks)
    for stages, hurry in choices(any(map(is_chunk_loop, steps))):
        parts = in_phases(with_early_copies(tasks, layouts) if stages else tasks, private, sizes, hurry)
        loops = (part for part in parts if isinstance(part, Passes))
        rings = {x: stages if is_filled else 2 for loop in loops for x, is_filled in loop.rings.items()}
        everyone = threads + COPYING_THREADS * bool(rings)
        limit = min(_REGISTERS // everyone, _THREAD_REGISTERS) - _SPARE_REGISTERS
        registers, needed = in_registers(parts, private, limit)
        parts = in_phases(parts, registers, sizes, 0) if len(registers) < len(private) else parts
        whole = {x: size * rings.get(x, 1) for x, size in sizes.items() if x not in registers}
        addresses = in_shared_memory(parts, whole, room)
        if rings.keys() <= addresses.keys():
            used = max((address + whole[x] for x, address in addresses.items()), default=0)
            by_memory = (room + _RESERVED_BYTES) // (used + _RESERVED_BYTES)
            by_registers = max(_REGISTERS // (everyone * (needed + _SPARE_REGISTERS)), 1)
            resident = min(wanted, by_memory, by_registers)
            yield BlockSchedule(threads, rings, parts, layouts, sizes, registers, addresses, used, resident)


def choices(has_loop: bool) -> list[tuple[int, int]]:
    """The stages, or 0 if nothing is copied early, and the bytes that a task may add to be done early."""
    early = [(3, _ANY_GROWTH), (2, _ANY_GROWTH), (2, 0)] if has_loop else [(1, _ANY_GROWTH), (1, 0)]
    return [*early, (0, 0)]
