"""Writes a packed scan as one whose rows are padded to the longest."""

from collections.abc import Sequence
from dataclasses import replace

from recurro.ir.graph import IRGraph
from recurro.ops import primitives as p
from recurro.ops.array import full, iota, narrow, split, squeeze, unsqueeze, where
from recurro.ops.builder import Tensor
from recurro.passes.batch import Batcher
from recurro.passes.batch_rules import Members


def as_padded(op: p.Scan, body: IRGraph, operands: Sequence[Tensor]) -> list[Tensor]:
    """The results of the packed scan `op`, from a scan with lengths."""
    carries, sequences, invariants, spans = op.split(operands)
    assert spans is not None
    builder, rows = spans.builder, spans.shape[1]
    starts, lengths = split(spans, 2, 0)
    times = unsqueeze(iota(builder, op.longest), 1)
    entries = starts + times
    own = [
        *(Members(x, 0) for x in carries),
        *(Members(builder.emit(p.Gather(0), x, entries), 1) for x in sequences),
        *map(Members, invariants),
        Members(squeeze(lengths, 0), 0),
    ]
    results = Batcher(builder, rows).scan(replace(op, steps=op.longest, longest=0), body, own)
    places = where(times < lengths, entries, op.steps)  # The padding goes to a spare entry.

    def packed(stack: Tensor) -> Tensor:
        table = full(builder, (op.steps + 1, *stack.shape[2:]), 0, stack.dtype)
        return narrow(builder.emit(p.Scatter(0, "set"), table, stack, places), 0, 0, op.steps)

    finals, stacks = results[: op.carries], results[op.carries :]
    return [*(x.along(0, rows) for x in finals), *(packed(y.along(1, rows)) for y in stacks)]
