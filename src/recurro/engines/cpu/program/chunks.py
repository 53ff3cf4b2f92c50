"""Decides when the threads of a loop over independent rows take whole chunks, rather than share each kernel.

Then they never wait for one another, and a chunk's values stay in the cache of the thread that made them.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from recurro.engines.cpu.kernel.frame import KernelCall
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import Dim, bounds, ceil_divide, maximum, minimum
from recurro.lower.kernels import Chunk
from recurro.lower.offsets import nominal

#: With several chunks for each thread, one that starts late holds up no other.
_CHUNKS_PER_THREAD = 2
#: A chunk is cut to no less than this part of its rows, which must pay for reading the weights.
_MOST_PARTS = 4


@dataclass(frozen=True)
class Sharing:
    """A sharing says how threads take the chunks of a loop: each has `rows`, and they are worth `threads`.

    With fewer than `least_threads`, the threads share each kernel instead. None of it depends on the threads
    that a call gets, so neither do its results.
    """

    rows: Dim
    threads: Dim
    least_threads: int
    cycles: Dim


def choose_sharing(
    chunk: Chunk | None, calls: Iterable[KernelCall], target: Target, max_threads: int
) -> Sharing | None:
    if chunk is None or not chunk.independent or max_threads == 1:
        return None
    costs = [(nominal(call.cycles), max(nominal(call.threads), 1)) for call in calls]
    whole = sum(cycles for cycles, _ in costs)
    cycles = chunk.total * math.ceil(whole / chunk.most)
    even = ceil_divide(chunk.total, _CHUNKS_PER_THREAD * max_threads)
    rows = minimum(maximum(even, math.ceil(chunk.most / _MOST_PARTS)), chunk.most)
    worth = cycles // target.costs.cycles_per_thread
    threads = minimum(minimum(ceil_divide(chunk.total, rows), max_threads), worth)
    # Threads that share each kernel gain about half of what its schedule allows.
    by_kernels = whole / (sum(cycles / threads for cycles, threads in costs) or 1) / 2
    least_threads = max(2, math.ceil(by_kernels))
    return Sharing(rows, threads, least_threads, cycles) if bounds(threads)[1] >= least_threads else None
