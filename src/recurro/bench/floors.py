"""Estimates the least time that a CPU kernel can take on this machine, and the limit that sets it."""

import functools
from dataclasses import dataclass

from recurro.bench import ceilings
from recurro.engines.cpu.machine.target import host_target
from recurro.engines.engine import Work

#: Memory is as slow for any size beyond this.
_MOST_PROBED = 256 << 20
_LEAST_PROBED = 4 << 10


@dataclass(frozen=True)
class Floor:
    """A lower bound on a kernel's time, and in words the limit that sets it."""

    seconds: float
    limit: str


def floor(work: Work, peak: float, threads: int) -> Floor:
    """`peak` is all the threads' FLOPs a second. Data is taken to be in the nearest cache that it fits."""
    limits = [Floor(work.flops / peak, "arithmetic")]
    for size, times in ((work.bytes_read, 1), (work.bytes_per_step, work.steps)):
        if size and times:
            share = size / threads
            limits.append(Floor(times * _reading(share), _holder(share)))
    return max(limits, key=lambda limit: limit.seconds)


def _reading(size: float) -> float:
    """Of what overflows L2, a cache's worth may still be there from the time before."""
    near = min(size, host_target().l2_bytes)
    return near / _read_rate(_probed(near * 3 / 4)) + (size - near) / _read_rate(_probed(size))


def _probed(size: float) -> int:
    """The power of two below, so that a model needs few probes and the floor errs low."""
    return min(1 << max(int(size), _LEAST_PROBED).bit_length() - 1, _MOST_PROBED)


_read_rate = functools.cache(ceilings.read_rate)


def _holder(size: float) -> str:
    target = host_target()
    cache = "L1" if size <= target.l1_bytes else "L2" if size <= target.l2_bytes else "L3 or memory"
    return f"reading from {cache}"
