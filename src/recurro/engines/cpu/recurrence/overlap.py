"""Chooses whether a recurrence of one row hides its product with the input inside the one with the state.

The latter waits for its weights and leaves the multipliers idle. The former reuses its weights over steps.
"""

from dataclasses import dataclass

from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import Dim
from recurro.ir.dtype import DType
from recurro.lower.kernels import Recurrence, sums_of
from recurro.lower.recurrences.projections import needs_state
from recurro.lower.scalar import extent
from recurro.lower.storage import storage_of

#: Each chunk reads the input's weights once, and up to two chunks at the start are not hidden.
_SHORT_CHUNK, _LONG_CHUNK, _LONG_STEPS = 12, 24, 96
#: For each size of vector. Smaller tiles make so many loads for their products that the loads become the
#: limit. Larger ones leave the cache idle for all of a longer epilogue.
_LEAST_SUMS = {16: 6, 32: 6, 64: 4}


@dataclass(frozen=True)
class Overlap:
    """With each panel of `state_width` vectors goes one tile of the next chunk's product with the input, of
    `height` steps by `width` vectors. The two have as many sums, so they keep pace."""

    chunk: int
    state_width: int
    height: int
    width: int
    chains: int


def choose_overlap(kernel: Recurrence, rows: Dim, target: Target) -> Overlap | None:
    steps, (stage, *others) = extent(kernel.time), kernel.stages
    chunk = _SHORT_CHUNK if isinstance(steps, int) and steps < _LONG_STEPS else _LONG_CHUNK
    products = {needs_state(term): term for term in stage.products}
    if rows != 1 or others or len(stage.products) != 2 or len(products) != 2:
        return None
    if (isinstance(steps, int) and steps < 2 * chunk) or any(
        x.dtype is not DType.F32 for x in sums_of(stage.scalars)
    ):
        return None
    if any(storage_of(term.weights.values(), DType.F32) is not DType.F32 for term in stage.products):
        return None  # Widening the weights leaves no time idle.
    gates, sums = len(products[False].weights), len(products[True].weights)
    units, early, late = extent(stage.unit), *(extent(products[state].axes[0]) for state in (False, True))
    assert isinstance(units, int) and isinstance(early, int) and isinstance(late, int)
    if 4 * units * sums * late <= target.l1_bytes or not late <= 4 * early <= 12 * late:
        return None
    held, both = (4 * units * size for size in (sums * late, sums * late + gates * early))
    if held <= target.l2_bytes < 1.2 * both and not target.costs.has_quick_l3:
        return None  # The input's weights would push the state's out of the cache.
    vectors = -(-units // target.lanes(DType.F32))
    state_width = -(-_LEAST_SUMS[target.vector_bytes] // sums)
    if state_width > vectors:
        return None

    def cycles(choice: Overlap) -> float:
        """For one step of the state's product, in one panel."""
        state, tile, pace = sums * choice.state_width, choice.height * choice.width, early / late
        loads = state + 1 + pace * (choice.height + choice.width)
        costs = target.costs
        waits = costs.fma_latency, costs.fma_latency * pace / choice.chains
        limits = (loads / costs.loads_per_cycle, (state + pace * tile) / costs.fmas_per_cycle, *waits)
        return max(limits) + 0.1 * sum(limits)

    choices = [
        Overlap(chunk, state_width, height, width, chains)
        for height in (2, 3, 4, 6)
        for width in range(1, min(vectors, 4) + 1)
        for chains in (1, 2)
        if height * -(-vectors // state_width) >= gates * -(-vectors // width)
        and sums * state_width + height * width * chains + min(height, width) + 2 <= target.registers
    ]
    return min(choices, key=cycles, default=None)
