"""Builds the body of a linear carry's `ChunkScan`, by working out its formulas for a chunk of steps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from recurro.ir.dtype import DType
from recurro.ops import primitives as p
from recurro.ops.array import move_axis, reduce, transpose, where
from recurro.ops.builder import Tensor, reshape
from recurro.passes.linear.analysis.expressions import Applied, FixedNumber, Formula, Leaf, StateRead, Summed
from recurro.passes.linear.analysis.form import LinearCarry
from recurro.passes.linear.analysis.labels import Label, Labels, size_of
from recurro.passes.linear.chunk.formulas import ChunkOfSteps, Feedback, Update


class LabelledTensor(NamedTuple):
    """A tensor with one axis for each label."""

    tensor: Tensor
    labels: Labels

    def along(self, order: Sequence[Label]) -> Tensor:
        """With an axis for each label of `order`, whose size is 1 if it does not have that label."""
        own = [self.labels.index(x) for x in order if x in self.labels]
        assert len(own) == len(self.labels)
        return reshape(transpose(self.tensor, own), [x.size if x in self.labels else 1 for x in order])

    def over(self, order: Sequence[Label]) -> Tensor:
        """The same, repeated along the labels that it does not have."""
        x, shape = self.along(order), tuple(label.size for label in order)
        return x if x.shape == shape else x.builder.emit(p.Broadcast(shape), x)


def labelled(x: Tensor, labels: Labels) -> LabelledTensor:
    return LabelledTensor(reshape(x, [label.size for label in labels]), labels)


class ChunkBody:
    """`inputs` has the chunk's steps of each leaf. Those that are not `live` must leave the state alone.

    Their entries are zero, if not in `inputs` then once they have been `cleared`.
    """

    def __init__(
        self, carry: LinearCarry, state: Tensor, inputs: Mapping[Leaf, Tensor], live: Tensor, *, masked: bool
    ) -> None:
        self._carry, self._builder, self._masked = carry, state.builder, masked
        self._time = time = Label(live.shape[0])
        self._live = labelled(live, (time,))
        self._known: dict[Formula, LabelledTensor] = {
            leaf: labelled(x, (time, *carry.own_labels(leaf))) for leaf, x in inputs.items()
        }
        if masked:
            self._known = {leaf: self._cleared(x) for leaf, x in self._known.items()}
        updates = [
            Update(
                self._vector(key, carry.keys),
                None if value is None else self._vector(value, carry.values),
                [Feedback(self._vector(w, carry.keys), self._scale(c, carry.values, 0)) for w, c in fed],
            )
            for key, value, fed in carry.updates
        ]
        gates = zip((carry.key_gate, carry.value_gate), (carry.keys, carry.values), strict=True)
        key_gates, value_gates = (self._scale(x, side, 1) for x, side in gates)
        self._chunk = ChunkOfSteps(state, key_gates, value_gates, updates, product_dtype(carry, state.dtype))

    def following(self) -> Tensor:
        return self._chunk.following()

    def result(self, formula: Formula, labels: Labels) -> Tensor:
        """[size, *labels]. With lengths, it is zero in the steps that are not live."""
        reads = dict.fromkeys(x for x in formula.nodes() if isinstance(x, StateRead))
        # The gradient of any other work might be NaN in those steps, and must not reach the state.
        if not isinstance(_uncast(formula), StateRead):
            self._known.update({x: self._cleared(self._value(x)) for x in reads})
        found = self._value(formula)
        return (self._cleared(found) if self._masked else found).over((self._time, *labels))

    def _vector(self, x: Formula, side: Labels, lead: Labels = ()) -> Tensor:
        """[*lead, size, channels], with zeros in the steps that are not live."""
        found = self._value(x) if isinstance(_uncast(x), Leaf) else self._cleared(self._value(x))
        shape = (*[size_of(lead)] * bool(lead), self._time.size, size_of(side))
        return reshape(found.over((*lead, self._time, *side)), shape)

    def _scale(self, x: Formula | None, side: Labels, otherwise: float) -> Tensor | None:
        """[size, channels], or [size, 1] if all the channels share it."""
        if x is None:
            return None
        side = side if x.meets(side) else ()
        found = self._cleared(self._value(x), otherwise)
        return reshape(found.over((self._time, *side)), (self._time.size, size_of(side)))

    def _cleared(self, x: LabelledTensor, otherwise: float = 0) -> LabelledTensor:
        order = tuple(dict.fromkeys((self._time, *x.labels)))
        return LabelledTensor(where(self._live.along(order), x.along(order), otherwise), order)

    def _value(self, x: Formula) -> LabelledTensor:
        if x not in self._known:
            self._known[x] = self._computed(x)
        return self._known[x]

    def _computed(self, x: Formula) -> LabelledTensor:
        if isinstance(x, FixedNumber):
            return LabelledTensor(self._builder.constant(x.value, x.dtype), ())
        if isinstance(x, StateRead):
            return self._read(x)
        operands = list(map(self._value, x.operands))
        order = tuple(dict.fromkeys(label for y in operands for label in y.labels))
        order = tuple(sorted(order, key=lambda label: label is not self._time))
        if isinstance(x, Summed):
            kept = tuple(label for label in order if label not in x.labels)
            whole = operands[0].over((*kept, *x.labels))
            return LabelledTensor(reduce("add", whole, range(len(kept), whole.rank), keep=False), kept)
        assert isinstance(x, Applied)
        return LabelledTensor(self._builder.emit(x.op, *(y.over(order) for y in operands)), order)

    def _read(self, x: StateRead) -> LabelledTensor:
        (vector,), carry = x.operands, self._carry
        lead = tuple(label for label in carry.own_labels(vector) if label not in x.summed)
        read = self._chunk.read if x.summed == carry.keys else self._chunk.read_rows
        found = read(self._vector(vector, x.summed, lead), after=x.after)
        return labelled(move_axis(found, -2, 0), (self._time, *lead, *x.labels))


def product_dtype(carry: LinearCarry, dtype: DType) -> DType:
    """Factors are rounded to bfloat16 if the cell rounds its state so, or if its keys and results all are."""
    keys = (x for update in carry.updates for x in update.key.nodes() if isinstance(x, Leaf))
    dtypes = {x.dtype for x in keys if x.dtype.is_float} | {x.value.dtype for x in carry.results}
    return DType.BF16 if dtype is DType.F32 and (carry.rounds_state or dtypes == {DType.BF16}) else dtype


def _uncast(x: Formula) -> Formula:
    while isinstance(x, Applied) and isinstance(x.op, p.Cast):
        (x,) = x.operands
    return x
