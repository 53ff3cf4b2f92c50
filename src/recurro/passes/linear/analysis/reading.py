"""Reads the values of a scan's body as formulas in one of its carries."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from recurro.ir.dims import Dim, product
from recurro.ir.dtype import Array
from recurro.ir.graph import Node, Value
from recurro.ops import primitives as p
from recurro.ops.folding import known_value
from recurro.ops.primitives.pointwise import widened
from recurro.ops.primitives.sources import without_repeats
from recurro.passes.linear.analysis.expressions import (
    Applied,
    FixedNumber,
    Formula,
    Leaf,
    Obstacle,
    Same,
    StateItself,
    Summed,
    applied,
    converted,
    is_spread,
    leaves_over,
)
from recurro.passes.linear.analysis.labels import Label, Labels, atoms, by_axis, fresh, joined

#: A sum of up to this many outer products is taken apart.
MAX_RANK = 8
#: Formulas have at most this many nodes and levels. Pointwise work of more nodes than the last is done ahead.
_MAX_COUNT, _MAX_DEPTH, _MAX_REPEATED = 4096, 100, 32
#: So many square matrices may be multiplied together before they meet the state.
_MAX_NESTED = 4
_REARRANGING = (p.Reshape.name, p.Transpose.name, p.Cast.name)
_VERBS = {
    p.Slice.name: "sliced",
    p.Concat.name: "joined from parts",
    p.Pad.name: "padded",
    p.Conv.name: "convolved",
    p.Gather.name: "read by index",
    p.Scatter.name: "written by index",
    p.CustomGradient.name: "given a gradient of its own",
    p.Reduce.name: "reduced by something other than a sum",
}


@dataclass(frozen=True)
class Surroundings:
    """The values around a scan that its sequences and invariants stand for."""

    time: Label
    sequences: Mapping[Value, Value]
    invariants: Mapping[Value, Value]


class Reader:
    """`dependent` are the values that the step computes from the `carry`, and `later` those that it computes
    from other carries that need this one. Reading stops at the next state, if that is given as `following`.
    """

    def __init__(
        self,
        carry: Value,
        dependent: Collection[Value],
        later: Collection[Value],
        around: Surroundings,
        following: Value | None = None,
    ) -> None:
        self._carry, self._dependent, self._later = carry, dependent, later
        #: The next state, and then the values that it only rearranges or rounds, the nearest first.
        self._rearranged = [following] if following else []
        while self._rearranged and (node := self._rearranged[-1].producer) and node.op in _REARRANGING:
            self._rearranged += node.operands
        self._around, self._depth, self._products = around, 0, 0
        self._known: dict[tuple[Value, Labels], Formula] = {}

    def formula(self, value: Value, labels: Labels) -> Formula:
        if (key := (value, atoms(labels))) not in self._known:
            self._depth += 1
            self._known[key] = self._read(*key)
            self._depth -= 1
        return self._known[key]

    def _read(self, value: Value, labels: Labels) -> Formula:
        node, around, leaf = value.producer, self._around, Leaf(value.dtype, labels, value=value)
        if value is self._carry:
            return StateItself(value.dtype, labels, after=False)
        if value in self._rearranged and (own := self._labels_of_following(value, labels)) is not None:
            return StateItself(value.dtype, own, after=True)
        if value in self._dependent:
            assert node is not None
            found = self._made_by(node, labels) if self._depth < _MAX_DEPTH else None
            if self._depth >= _MAX_DEPTH or (found and found.count > _MAX_COUNT):
                raise Obstacle("its step has too many operations on the state")
            if found is None:
                raise Obstacle(f"the state is {_VERBS.get(node.op, f'changed by a {node.op}')}")
            return found
        if value in self._later:
            raise Obstacle("the state comes back through another state")
        if value in around.sequences:
            return self.formula(around.sequences[value], (*atoms([around.time]), *labels))
        if value in around.invariants:
            return self.formula(around.invariants[value], labels)
        if (known := known_value(value)) is not None:
            return _constant(known, leaf)
        found = self._made_by(node, labels) if node and self._depth < _MAX_DEPTH else None
        return found if found and _is_worth_repeating(found) else leaf

    def _labels_of_following(self, value: Value, labels: Labels) -> Labels | None:
        for view in reversed(self._rearranged[: self._rearranged.index(value)]):
            assert view.producer is not None
            if isinstance(op := p.primitive_of(view.producer), p.Transpose):
                if (axes := by_axis(labels, view.producer.operands[0].shape)) is None:
                    return None
                labels = joined([axes[n] for n in op.order])
        return labels

    def _made_by(self, node: Node, labels: Labels) -> Formula | None:
        result, op = node.outputs[0], p.primitive_of(node)
        if isinstance(op, p.Reshape):
            return self.formula(node.operands[0], labels)
        if isinstance(op, p.Pointwise | p.Cast):
            return Applied(result.dtype, (), tuple(self.formula(x, labels) for x in node.operands), op=op)
        if not isinstance(op, p.Transpose | p.Broadcast | p.Reduce | p.Matmul):
            return None
        if (axes := by_axis(labels, result.shape)) is None:
            return None
        x = node.operands[0]
        if isinstance(op, p.Transpose):
            return self.formula(x, joined([axes[op.order.index(n)] for n in range(len(axes))]))
        if isinstance(op, p.Broadcast):
            return self.formula(x, joined([own for own, n in zip(axes, x.shape, strict=True) if n != 1]))
        return self._product(node, axes) if isinstance(op, p.Matmul) else self._sum(node, op, axes)

    def _sum(self, node: Node, op: p.Reduce, axes: Sequence[Labels]) -> Formula | None:
        (x,), is_dependent = node.operands, node.outputs[0] in self._dependent
        if op.function != "add" or not (is_dependent or _is_shallow(product(x.shape[n] for n in op.axes))):
            return None
        own = {n: fresh([x.shape[n]]) for n in op.axes}
        body = self.formula(x, joined([own.get(n, axis) for n, axis in enumerate(axes)]))
        return Summed(x.dtype, joined([*own.values()]), (body,)) if is_dependent or is_spread(body) else None

    def _product(self, node: Node, axes: Sequence[Labels]) -> Formula | None:
        (a, b), (result,), (*batch, rows, columns) = node.operands, node.outputs, axes
        depth, is_dependent = fresh(a.shape[-1:]), result in self._dependent
        is_outer = not depth or (_is_shallow(a.shape[-1]) and bool(rows and columns))
        is_square = a.shape[-2] == a.shape[-1] == b.shape[-1] and self._products < _MAX_NESTED
        if not (is_dependent or is_outer or is_square):
            return None
        self._products += not is_dependent
        left = self.formula(a, joined([*batch, rows, depth]))
        right = self.formula(b, joined([*batch, depth, columns]))
        self._products -= not is_dependent
        body = applied("mul", converted(left, result.dtype), converted(right, result.dtype))
        found = Summed(result.dtype, depth, (body,)) if depth else body
        if is_dependent or is_outer:
            return found if is_dependent or not depth or is_spread(found) else None
        return None if leaves_over(left, rows + depth) or leaves_over(right, depth + columns) else found


def _is_shallow(depth: Dim) -> bool:
    return isinstance(depth, int) and depth <= MAX_RANK


def _is_worth_repeating(x: Formula) -> bool:
    """Whether each chunk should compute it. Then it needs no memory, nor does its gradient."""
    if x.count > _MAX_COUNT:
        return False
    whole = leaves_over(x, x.varies)
    return not whole or (len(whole) == 1 and x.count <= _MAX_REPEATED)


def _constant(array: Array, leaf: Leaf) -> Formula:
    if array.dtype == object or array.size == 0:
        return leaf
    stored = without_repeats(array)
    if np.all(stored == stored.flat[0]):
        return FixedNumber(leaf.dtype, value=widened(stored).item(0))
    square, axes = stored.squeeze(), by_axis(leaf.labels, array.shape)
    if axes is None:
        return leaf
    labels = joined([own for own, size in zip(axes, stored.shape, strict=True) if size != 1])
    if len(labels) == square.ndim == 2 and np.array_equal(square, np.eye(len(square))):
        return Same(leaf.dtype, labels, value=leaf.value)
    return Leaf(leaf.dtype, labels, value=leaf.value)
