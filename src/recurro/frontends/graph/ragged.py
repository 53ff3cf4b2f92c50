"""Where a ragged tensor has its batch and its time, and how its steps lie in its buffer."""

from collections.abc import Sequence

from recurro.errors import ModelError, UnsupportedError
from recurro.frontends.graph.boundary import Terminal
from recurro.ir.dims import evaluate
from recurro.ir.dtype import DType
from recurro.ir.strides import dense_strides, span, stride_order
from recurro.ops.descriptors import SCAN, Description, Descriptor, DescriptorNode

LAYERS = frozenset({"rnn", "lstm", "gru"})
#: The places of the batch and of the time among a tensor's axes.
Axes = tuple[int, int]
BATCH_FIRST, TIME_FIRST = (0, 1), (1, 0)


def sequence_slots(node: DescriptorNode) -> tuple[range, int, Axes] | None:
    """Which operands of a recurrent node are sequences, which is their lengths, and their axes."""
    if node.op == SCAN:
        return range(len(node.inputs) - node.attributes.sequences, len(node.inputs)), 0, TIME_FIRST
    if node.op in LAYERS:
        return range(1), 4, BATCH_FIRST if node.attributes.layout else TIME_FIRST
    return None


def sequence_results(node: DescriptorNode) -> tuple[Sequence[Descriptor], Axes]:
    if node.op == SCAN:
        return node.outputs[len(node.inputs) - 1 - node.attributes.sequences :], TIME_FIRST
    return node.outputs[:1], BATCH_FIRST if node.attributes.layout else (2, 0)


def axes_by_use(graph: Description) -> dict[Descriptor, Axes]:
    """The axes of each ragged input's batch and time, as the first recurrent node that takes it has them."""
    found: dict[Descriptor, Axes] = {}
    for node in graph.main.nodes:
        if slots := sequence_slots(node):
            for x in (node.inputs[n] for n in slots[0]):
                if x is not None and x.ragged_offsets is not None:
                    found.setdefault(x, slots[2])
    return found


def packed_terminal(tensor: Descriptor, dtype: DType, shape: Sequence[int | str], axes: Axes) -> Terminal:
    """The terminal of a ragged tensor. The offsets take the place of its batch's stride."""
    if len(shape) <= max(axes):
        raise ModelError(f"{tensor}: a ragged tensor needs a batch and a time among its dims")
    features = tuple(dim for n, dim in enumerate(shape) if n not in axes)
    fixed = tuple(dim for dim in features if isinstance(dim, int) and dim)
    if fixed != features:
        raise UnsupportedError(f"{tensor}: only the batch and the time of a ragged tensor may be named, or 0")
    declared = tensor.declared.strides
    strides = _numbers(dense_strides((1, *fixed), range(1 + len(fixed))))
    if declared is not None:
        strides = _numbers([declared[axes[1]], *(by for n, by in enumerate(declared) if n not in axes)])
        if strides[0] < evaluate(span(fixed, strides[1:]), {}):
            raise ModelError(f"{tensor}: with the strides {declared}, a step does not end before the next")
    order, extents = stride_order((2, *fixed), strides), tuple(shape[n] for n in axes)
    return Terminal(tensor, dtype, (None, *fixed), order, strides, extents)


def ragged_order(rank: int, axes: Axes) -> tuple[int, ...]:
    return (*axes, *(n for n in range(rank) if n not in axes))


def _numbers(strides: Sequence[object]) -> tuple[int, ...]:
    numbers = tuple(by for by in strides if isinstance(by, int))
    assert len(numbers) == len(strides)
    return numbers
