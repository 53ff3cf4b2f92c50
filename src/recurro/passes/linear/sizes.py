"""Chooses whether a linear matrix state is worth chunking on a device, and how many steps a chunk has."""

from recurro.ir.dims import Dim, bounds
from recurro.ir.dtype import DType
from recurro.ir.guards import Guards
from recurro.passes.linear.analysis.expressions import Obstacle
from recurro.passes.linear.analysis.form import LinearCarry
from recurro.passes.linear.analysis.labels import size_of
from recurro.passes.linear.chunk.body import product_dtype

#: With fewer steps, or fewer channels on a side, it is quicker to read and write the state at each step.
LEAST_STEPS, LEAST_CHANNELS = 16, 4


def chunk_size(carry: LinearCarry, steps: Dim, device: str, guards: Guards) -> int:
    """A power of two, or it raises an `Obstacle`."""
    keys, values = (guards.fix(size_of(x)) for x in (carry.keys, carry.values))
    if min(keys, values) < LEAST_CHANNELS:
        raise Obstacle(f"its matrix of {keys} by {values} is too small to gain")
    if bounds(steps)[1] < LEAST_STEPS:
        raise Obstacle(f"it has fewer than {LEAST_STEPS} steps")
    looped = [x for x in carry.updates if x.feedback]
    if carry.has_column_systems:
        return 8 if len(looped) == 1 else 4
    size = _gpu_size(carry) if device == "cuda" else 16
    return max(size >> max(len(looped) - 1, 0).bit_length(), 8)


def _gpu_size(carry: LinearCarry) -> int:
    """A gate for each channel needs a scaled copy of the keys for each doubling of the chunk.

    Those, and matrices wider than bfloat16, would leave too few blocks on a processor.
    """
    has_channel_gates = any(x and carry.own_labels(x) for x in (carry.key_gate, carry.value_gate))
    return 32 if has_channel_gates or product_dtype(carry, DType.F32) is not DType.BF16 else 64
