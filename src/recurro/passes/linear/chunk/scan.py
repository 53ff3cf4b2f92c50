"""Builds the `ChunkScan` of a linear carry, from the tensors that its leaves stand for."""

from collections.abc import Mapping, Sequence

from recurro.ir.graph import Value
from recurro.ops import primitives as p
from recurro.ops.array import cast, narrow
from recurro.ops.builder import Tensor, reshape
from recurro.ops.primitives.sources import without_repeats
from recurro.passes.linear.analysis.expressions import Leaf
from recurro.passes.linear.analysis.form import LinearCarry
from recurro.passes.linear.analysis.labels import Label, Labels, size_of
from recurro.passes.linear.chunk.body import ChunkBody, LabelledTensor, labelled
from recurro.passes.linear.chunk.steps import Steps, steps_of


def chunked(
    op: p.Scan,
    carry: LinearCarry,
    size: int,
    first: Tensor,
    lengths: Tensor | None,
    stacks: Mapping[Value, Tensor],
    around: Mapping[Value, Tensor],
) -> tuple[Tensor, list[Tensor]]:
    """The last state, and the stack of each of the carry's results.

    A leaf is among the `stacks` of the body's values, or among the tensors from `around` the scan.
    """
    steps = steps_of(first.builder, op, lengths, size)
    time, items, rows = Label(steps.count), carry.items, (Label(first.shape[0]),) * op.is_packed
    sequences: dict[object, Tensor] = {}
    keys: dict[Leaf, object] = {}
    for leaf in carry.leaves:
        own = carry.own_labels(leaf)
        # One tensor may be read with several labels, as a key is when it also gives feedback.
        keys[leaf] = key = (leaf.value, *(x.size if x in own else x for x in leaf.labels))
        if key not in sequences:
            labels = (*carry.time, *leaf.labels) if leaf.value in stacks else leaf.labels
            tensor = stacks[leaf.value] if leaf.value in stacks else around[leaf.value]
            sequences[key] = _in_order(_picked(tensor, labels), carry.time, steps, time).over(
                (time, *items, *own)
            )
    results = [(x, tuple(label for label in x.labels if label not in items)) for x in carry.results]

    def body(state: Tensor, inputs: Sequence[Tensor], live: Tensor) -> tuple[Tensor, list[Tensor]]:
        by_key = dict(zip(sequences, inputs, strict=True))
        given = {leaf: by_key[key] for leaf, key in keys.items()}
        chunk = ChunkBody(carry, state, given, live, masked=lengths is not None)
        return chunk.following(), [chunk.result(x.formula, own) for x, own in results]

    order, shape = (*rows, *items, *carry.keys, *carry.values), tuple(x.size for x in items)
    state = labelled(cast(first, first.dtype.computed_as), (*rows, *carry.labels)).along(order)
    state = reshape(state, (*(x.size for x in rows), *shape, size_of(carry.keys), size_of(carry.values)))
    live = labelled(steps.live, (time, *carry.rows)).over((time, *items))
    last, yields = steps.run(body, state, list(sequences.values()), live, shape)
    last = reshape(labelled(last, order).along((*rows, *carry.labels)), first.shape)
    whole = Label(op.steps)
    return cast(last, first.dtype), [
        reshape(
            LabelledTensor(y, (whole, *items, *own)).along((whole, *x.labels)), (op.steps, *x.value.shape)
        )
        for y, (x, own) in zip(yields, results, strict=True)
    ]


def _picked(x: Tensor, labels: Labels) -> LabelledTensor:
    """The elements at the fixed labels."""
    if x.known is not None and x.type.size != size_of(labels):
        x = x.builder.constant(without_repeats(x.known))
    x = labelled(x, labels).tensor
    for axis, label in enumerate(labels):
        x = x if label.fixed is None else narrow(x, axis, label.fixed, 1)
    return labelled(x, tuple(label for label in labels if label.fixed is None))


def _in_order(x: LabelledTensor, times: Labels, steps: Steps, time: Label) -> LabelledTensor:
    """With the label `time` of the chunks' steps in place of the scan's `times`, if it has any of those."""
    rest = tuple(label for label in x.labels if label not in times)
    if rest == x.labels:
        return x
    sequence = reshape(x.over((*times, *rest)), (size_of(times), *(label.size for label in rest)))
    return LabelledTensor(steps.ordered(sequence), (time, *rest))
