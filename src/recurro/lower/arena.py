"""Places scratch buffers in one block of memory, so that those not needed at the same time overlap."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from recurro.ir.dims import Dim, Symbol, ceil_divide, provably_nonnegative, substitute
from recurro.ir.extremes import greatest
from recurro.lower.kernels import Loop, Step, all_steps
from recurro.lower.offsets import nominal
from recurro.lower.scalar import Buffer

#: Suits a cache line, the widest vector, and cuBLAS.
ALIGNMENT = 256
#: Addresses that lie a multiple of this apart fall in at most four sets of a processor's L1.
CROWDING = 1024


@dataclass(frozen=True)
class Arena:
    """Bins lie one after another. Sizes are in bytes, and are multiples of `ALIGNMENT`."""

    bins: tuple[Dim, ...]
    bin_of: Mapping[Buffer, int]

    def staggered(self, buffers: Iterable[Buffer]) -> "Arena":
        """Pads the bins of these buffers, so that their like elements fall in different sets of a cache."""
        chosen = {self.bin_of.get(x) for x in buffers}
        is_even = (n in chosen and size % CROWDING == 0 for n, size in enumerate(self.bins))
        return replace(
            self, bins=tuple(x + ALIGNMENT * even for x, even in zip(self.bins, is_even, strict=True))
        )


def plan_steps(
    steps: Sequence[Step], touched: Callable[[Step], Iterable[Buffer]], lasting: Iterable[Buffer] = ()
) -> Arena:
    """`touched` gives the buffers of a step and of those inside it. `lasting` ones outlive a pass."""
    loops = (step for step in all_steps(steps) if isinstance(step, Loop))
    longest = {symbol: symbol.high for loop in loops for symbol, _ in loop.sizes}
    return plan_arena(_uses(steps, touched, frozenset(lasting)), longest, measured_in(steps))


def measured_in(steps: Sequence[Step]) -> set[Symbol]:
    """The symbols that the steps read from their own data."""
    return {step.measured for step in all_steps(steps) if isinstance(step, Loop) and step.measured}


def _uses(
    steps: Sequence[Step], touched: Callable[[Step], Iterable[Buffer]], around: frozenset[Buffer]
) -> list[list[Buffer]]:
    """A buffer that no step outside a loop touches holds nothing from one pass to the next."""
    own = [list(dict.fromkeys(touched(step))) for step in steps]
    users = Counter(buffer for buffers in own for buffer in buffers)
    uses: list[list[Buffer]] = []
    for step, buffers in zip(steps, own, strict=True):
        if isinstance(step, Loop):
            lasting = [x for x in buffers if users[x] > 1 or x in around or x is step.condition]
            uses += [lasting, *_uses(step.steps, touched, frozenset(lasting)), lasting]
        else:
            uses.append(buffers)
    return uses


def plan_arena(
    uses: Sequence[Iterable[Buffer]],
    longest: Mapping[Symbol, Dim] | None = None,
    measured: Collection[Symbol] = (),
) -> Arena:
    """`uses` lists the buffers that each step touches. `longest` bounds the sizes that loops set.

    A buffer has room for any value of the `measured` symbols.
    """
    touched = [[buffer for buffer in dict.fromkeys(step) if buffer.role == "scratch"] for step in uses]
    last = {buffer: n for n, step in enumerate(touched) for buffer in step}
    bins: list[Dim] = []
    bin_of: dict[Buffer, int] = {}
    free: list[int] = []
    for n, step in enumerate(touched):
        for buffer in step:
            if buffer in bin_of:
                continue
            most = greatest(substitute(buffer.size, longest or {}), measured)
            size = ceil_divide(most * buffer.dtype.itemsize, ALIGNMENT) * ALIGNMENT
            # The bin freed last is the likeliest to be in the cache.
            fitting = (b for b in reversed(free) if provably_nonnegative(bins[b] - size))
            growing = (b for b in reversed(free) if provably_nonnegative(size - bins[b]))
            if (chosen := next(fitting, None)) is not None:
                free.remove(chosen)
            elif (chosen := max(growing, key=lambda b: nominal(bins[b]), default=None)) is not None:
                free.remove(chosen)
                bins[chosen] = size
            else:
                chosen = len(bins)
                bins.append(size)
            bin_of[buffer] = chosen
        free += (bin_of[buffer] for buffer in step if last[buffer] == n)
    return Arena(tuple(bins), bin_of)
