"""Loop fission: only the cycles of a body stay in scans, and the rest is batched over time."""

from collections.abc import Sequence

from recurro.ir.graph import IRGraph
from recurro.ops.builder import Builder, Tensor
from recurro.passes.chunking import Chunking, in_chunks
from recurro.passes.hoist.carries import split_carries
from recurro.passes.hoist.fission import fission


def hoist(
    builder: Builder,
    body: IRGraph,
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor],
    invariants: Sequence[Tensor],
    chunking: Chunking,
) -> tuple[list[Tensor], list[Tensor]]:
    """The last carries and the stacks of a forward scan of `body`, over at least one step."""
    body, packing = split_carries(body, len(carries), builder.guards)
    pieces = packing.unpack(carries)
    count, moving = len(pieces), len(pieces) + len(sequences)

    def chunk(inner: Builder, inputs: list[Tensor]) -> list[Tensor]:
        return fission(inner, body, inputs[:count], inputs[count:moving], inputs[moving:])

    results = in_chunks(builder, chunk, max(chunking.rows(body), 2), pieces, sequences, (), invariants)
    return packing.pack(results[:count]), results[count:]
