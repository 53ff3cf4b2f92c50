"""Loop fission: only the cycles of a body stay in scans, and the rest is batched over time."""

from collections.abc import Sequence
from dataclasses import replace

from recurro.ir.graph import IRGraph
from recurro.ops import control
from recurro.ops.builder import Builder, Tensor
from recurro.passes.chunking import Chunking, in_chunks
from recurro.passes.hoist.carries import split_carries
from recurro.passes.hoist.fission import fission
from recurro.passes.hoist.linear import ChunkTarget, in_chunks_of_steps
from recurro.passes.linear.choice import first_linear_state

#: A multiple of the steps in any chunk of a linear state.
_STEPS_TOGETHER = 64


def hoist(
    builder: Builder,
    body: IRGraph,
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor],
    invariants: Sequence[Tensor],
    chunking: Chunking,
    device: str | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """The last carries and the stacks of a forward scan of `body`, over at least one step.

    Given a `device`, linear matrix states take a chunk of steps at a time, and are never stacked.
    """
    body, packing = split_carries(body, len(carries), builder.guards)
    pieces = packing.unpack(carries)
    count, moving = len(pieces), len(pieces) + len(sequences)
    op = control.scan_of(body, count, len(sequences), _STEPS_TOGETHER)
    linear = first_linear_state(op, body, device, builder.guards) if device else None

    def chunk(inner: Builder, inputs: list[Tensor]) -> list[Tensor]:
        own = replace(op, steps=inputs[count].shape[0])
        found = in_chunks_of_steps(own, body, inputs, ChunkTarget(device)) if device and linear else None
        return found or fission(inner, body, inputs[:count], inputs[count:moving], inputs[moving:])

    rows = max(chunking.rows(body, linear), 2)
    rows = max(rows // _STEPS_TOGETHER, 1) * _STEPS_TOGETHER if linear else rows
    results = in_chunks(builder, chunk, rows, pieces, sequences, (), invariants)
    return packing.pack(results[:count]), results[count:]
