"""What the lengths and directions of a scan mean for its backward pass."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from recurro.ir.graph import Node, TensorType, Value
from recurro.ops import primitives as p
from recurro.ops.array import cast, concat, iota, narrow, split, squeeze, transpose, unsqueeze, where
from recurro.ops.builder import Builder, Tensor, broadcast_to, pointwise, reshape
from recurro.passes.batch import inline
from recurro.passes.differentiate.gradient import Share
from recurro.passes.differentiate.rows import follow_axis
from recurro.passes.differentiate.tape import Joint, Pullback, ScanRule

_SINGULAR_AT_ZERO = tuple(map(p.Pointwise, ("div", "rem", "pow", "log", "sqrt")))


class Rows:
    """Where a body's values have the leading axes that the scan keeps apart: its groups, and those of its
    lengths."""

    def __init__(self, op: p.Scan, body: Joint, lengths: Tensor | None, again: bool) -> None:
        lengths = None if op.is_packed else lengths  # It has no padding, and its body has one row.
        self._op, self._lengths, self._again = op, lengths, again
        self._shape = () if lengths is None else lengths.shape
        if not self._shape and len(op.reverse) > 1:
            self._shape = (len(op.reverse),)
        moving = [*body.inputs[: op.carries + op.sequences], *body.seeds.values()]
        led = [x for x in moving if x.shape[: len(self._shape)] == self._shape]
        self._axes = {
            axis: follow_axis(body.nodes, dict.fromkeys(led, axis))
            for axis, size in enumerate(self._shape)
            if size != 1
        }

    def lead(self, value: Value) -> bool:
        """Whether the value can be a carry or a yield."""
        has_shape = value.shape[: len(self._shape)] == self._shape
        return has_shape and all(found.get(value, axis) == axis for axis, found in self._axes.items())

    def have_met(self, value: Value) -> bool:
        return self._lengths is not None and any(found.get(value, 0) is None for found in self._axes.values())

    def needs_filling(self, node: Node) -> bool:
        """Whether the node must not see the padding's zeros. Clearing its NaN later is enough for a first
        derivative, but the next one would multiply that NaN."""
        return self._again and self._lengths is not None and p.primitive_of(node) in _SINGULAR_AT_ZERO

    def cleared(self, value: Value, stack: Tensor, fill: float = 0) -> Tensor:
        """The stack of a value, with `fill` past each row's length."""
        places = [axis for found in self._axes.values() if (axis := found.get(value)) is not None]
        if self._lengths is None or len(places) < len(self._axes):
            return stack
        live = _running(self._op, reshape(self._lengths, [self._shape[axis] for axis in self._axes]))
        live = transpose(live, (0, *(1 + places.index(axis) for axis in sorted(places))))
        shape = (size if axis in places else 1 for axis, size in enumerate(value.shape))
        return where(reshape(live, (self._op.steps, *shape)), stack, fill)


def previous_states(op: p.Scan, initial: Tensor, states: Tensor, lengths: Tensor | None) -> Tensor:
    """The state that each step began with, from the stack of those that the steps ended with."""
    if len(op.reverse) > 1:
        is_shared = lengths is None or op.is_packed or not lengths.rank
        groups = [
            previous_states(
                replace(op, reverse=(reverse,)),
                narrow(initial, int(op.is_packed), n, 1),
                narrow(states, 1, n, 1),
                lengths if lengths is None or is_shared else narrow(lengths, 0, n, 1),
            )
            for n, reverse in enumerate(op.reverse)
        ]
        return concat(groups, 1)
    if lengths is not None and op.is_packed:
        return _previous_entries(op, cast(initial, states.dtype), states, lengths)
    first = unsqueeze(cast(initial, states.dtype), 0)
    if not op.reverse[0]:
        return concat([first, narrow(states, 0, 0, op.steps - 1)], 0)
    shifted = concat([narrow(states, 0, 1, op.steps - 1), first], 0)
    return (
        shifted
        if lengths is None
        else where(_leading(_running(op, lengths - 1), states.rank), shifted, first)
    )


def _previous_entries(op: p.Scan, initial: Tensor, states: Tensor, spans: Tensor) -> Tensor:
    """Shifts all the entries by one, and puts each row's initial state at the entry that it begins with."""
    shifted = previous_states(replace(op, longest=0), squeeze(narrow(initial, 0, 0, 1), 0), states, None)
    starts, lengths = (squeeze(part, 0) for part in split(spans, 2, 0))
    first = starts + lengths - 1 if op.reverse[0] else starts
    return states.builder.emit(p.Scatter(0, "set"), shifted, initial, first)


def unmasked(
    node: Node, operands: Sequence[Tensor], active: Collection[int], build: ScanRule
) -> tuple[list[Tensor], Pullback]:
    """Differentiates a scan with lengths as one whose body does the masking. That is right whatever the body
    does with its rows, but they no longer stop early. The padding reads as zeros, so the caller must clear
    it if ended rows can reach others."""
    op, (body,), outer = p.Scan(**node.attributes), node.regions, operands[0].builder
    carries, sequences, invariants, lengths = op.split(operands)
    assert lengths is not None
    builder = Builder(outer.guards)
    inputs = [builder.input(TensorType(x.dtype, x.shape)) for x in body.inputs[: op.carries + op.sequences]]
    live = builder.input(TensorType(pointwise("lt", lengths, 0).dtype, lengths.shape))
    fixed = [builder.input(x.type) for x in invariants]

    def masked(x: Tensor, otherwise: Tensor | int) -> Tensor:
        return where(_leading(live, x.rank), x, otherwise) if x.shape[: live.rank] == live.shape else x

    state = inputs[: op.carries]
    results = inline(builder, body, [*state, *(masked(x, 0) for x in inputs[op.carries :]), *fixed])
    graph = builder.finish([masked(x, state[n] if n < op.carries else 0) for n, x in enumerate(results)])
    attributes = replace(op, sequences=op.sequences + 1, masked=False).attributes
    moving = op.carries + op.sequences
    outputs, pullback = build(
        Node(op.name, (), (), attributes, (graph,)),
        [*carries, *sequences, _running(op, lengths), *invariants],
        [n + (n >= moving) for n in active],
    )

    def without_mask(seeds: Sequence[Tensor | None]) -> list[Share | None]:
        gradients = pullback(seeds)
        return [*gradients[:moving], *gradients[moving + 1 :], None]

    return outputs, without_mask


def _running(op: p.Scan, lengths: Tensor) -> Tensor:
    """[steps, ...]: whether each step lies within each length."""
    times = _leading(iota(lengths.builder, op.steps), lengths.rank + 1)
    return broadcast_to(times, (op.steps, *lengths.shape)) < unsqueeze(lengths, 0)


def _leading(x: Tensor, rank: int) -> Tensor:
    return reshape(x, x.shape + (1,) * (rank - x.rank))
