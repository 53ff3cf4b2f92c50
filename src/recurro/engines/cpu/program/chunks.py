"""Decides when the threads of a loop over independent rows take whole chunks, rather than share each kernel.

Then they never wait for one another, and a chunk's values stay in the cache of the thread that made them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from recurro.engines.cpu.kernel.frame import KernelCall
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import Dim, bounds, ceil_divide, maximum, minimum, total
from recurro.lower.kernels import Loop, Step, all_steps
from recurro.lower.offsets import nominal
from recurro.lower.scalar import extent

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
    loop: Loop, calls: Mapping[Step, Sequence[KernelCall]], target: Target, max_threads: int
) -> Sharing | None:
    if (chunk := loop.chunk) is None or not chunk.independent or max_threads == 1:
        return None
    runs = [(call, n) for step, n in _passes(loop) for call in calls.get(step, ())]
    costs = [(nominal(call.cycles * n), max(nominal(call.threads), 1)) for call, n in runs]
    whole = sum(cycles for cycles, _ in costs)
    cycles = chunk.total * ceil_divide(total(nominal(call.cycles) * n for call, n in runs), chunk.most)
    even = ceil_divide(chunk.total, _CHUNKS_PER_THREAD * max_threads)
    rows = minimum(maximum(even, math.ceil(chunk.most / _MOST_PARTS)), chunk.most)
    worth = cycles // target.costs.cycles_per_thread
    threads = minimum(minimum(ceil_divide(chunk.total, rows), max_threads), worth)
    # Threads that share each kernel gain about half of what its schedule allows.
    by_kernels = whole / (sum(cycles / threads for cycles, threads in costs) or 1) / 2
    least_threads = max(2, math.ceil(by_kernels))
    return Sharing(rows, threads, least_threads, cycles) if bounds(threads)[1] >= least_threads else None


def _passes(loop: Loop) -> Iterator[tuple[Step, Dim]]:
    """Each step inside a loop, with how often one pass runs it. Only an item's chunks of time count."""
    for step in loop.steps:
        count: Dim = 1
        if loop.kind == "items" and isinstance(step, Loop) and step.kind == "chunks":
            count = extent(step.counter)
        yield from ((inner, count) for inner in all_steps([step]))
