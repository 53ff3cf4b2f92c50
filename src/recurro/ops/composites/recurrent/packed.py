"""The scan of a user's cell over rows that lie end to end."""

from recurro.ir.dims import Dim
from recurro.ops.array import bounded, concat, split, squeeze, unsqueeze
from recurro.ops.builder import Tensor
from recurro.ops.composite import composite
from recurro.ops.composites.control.regions import tensors
from recurro.ops.control import scan
from recurro.ops.items import Subgraph


@composite("packed_scan", method=None)
def packed_scan(
    spans: Tensor, longest: Tensor, *operands: Tensor, body: Subgraph, sequences: int, reverse: bool = False
) -> list[Tensor]:
    """A packed scan, whose operands are the first carries [B, ...] and then that many sequences [N, 1, ...].

    The body takes a batch of one row. `longest` is as long as the longest row.
    """
    carries, xs = [unsqueeze(x, 1) for x in operands[:-sequences]], operands[-sequences:]

    def step(state: list[Tensor], current: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = tensors(body(*state, *current))
        return results[: len(state)], results[len(state) :]

    steps, most = xs[0].shape[0], longest.shape[0]
    spans = checked_spans(spans, steps, most)
    finals, stacks = scan(
        spans.builder, step, carries, xs, steps, reverse=(reverse,), lengths=spans, longest=most
    )
    return [*(squeeze(x, 1) for x in finals), *stacks]


def checked_spans(spans: Tensor, steps: Dim, longest: Dim) -> Tensor:
    """The spans of a packed scan. A call fails if one of them could reach past the entries."""
    starts, lengths = split(spans, 2, 0)
    return concat([bounded(starts, 0, steps - longest, "starts"), bounded(lengths, 1, longest, "lengths")], 0)
