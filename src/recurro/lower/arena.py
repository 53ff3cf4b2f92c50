"""Places scratch buffers in one block of memory, so that those not needed at the same time overlap."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from recurro.ir.dims import Dim, ceil_divide, provably_nonnegative
from recurro.lower.scalar import Buffer

#: Suits a cache line, the widest vector, and cuBLAS.
ALIGNMENT = 256


@dataclass(frozen=True)
class Arena:
    """Bins lie one after another. Sizes are in bytes, and are multiples of `ALIGNMENT`."""

    bins: tuple[Dim, ...]
    bin_of: Mapping[Buffer, int]


def plan_arena(uses: Sequence[Iterable[Buffer]]) -> Arena:
    """`uses` lists the buffers that each step touches. A loop or a branch counts as one step."""
    touched = [[buffer for buffer in dict.fromkeys(step) if buffer.role == "scratch"] for step in uses]
    last = {buffer: n for n, step in enumerate(touched) for buffer in step}
    bins: list[Dim] = []
    bin_of: dict[Buffer, int] = {}
    free: list[int] = []
    for n, step in enumerate(touched):
        for buffer in step:
            if buffer in bin_of:
                continue
            size = ceil_divide(buffer.size * buffer.dtype.itemsize, ALIGNMENT) * ALIGNMENT
            # The bin freed last is the likeliest to be in the cache.
            fitting = (b for b in reversed(free) if provably_nonnegative(bins[b] - size))
            growing = (b for b in reversed(free) if provably_nonnegative(size - bins[b]))
            if (chosen := next(fitting, None)) is not None:
                free.remove(chosen)
            elif (chosen := next(growing, None)) is not None:
                free.remove(chosen)
                bins[chosen] = size
            else:
                chosen = len(bins)
                bins.append(size)
            bin_of[buffer] = chosen
        free += (bin_of[buffer] for buffer in step if last[buffer] == n)
    return Arena(tuple(bins), bin_of)
