"""Holds the values of many steps as one tensor, so that no op is built for each step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recurro.ir.dims import Shape
from recurro.ir.graph import Node, Value
from recurro.ops import primitives as p
from recurro.ops.array import axis_of, concat, is_view_of_slices, join, narrow, stacked_slices, unsqueeze
from recurro.ops.builder import Tensor, reshape
from recurro.ops.expansion import working_on
from recurro.ops.items import Item


class _Part(NamedTuple):
    """The tensor of this `shape` that has `size` entries of the `whole` along an axis, from `start` on."""

    whole: Tensor
    axis: int
    start: int
    size: int
    shape: Shape

    def is_like(self, other: "_Part") -> bool:
        same_cut = (self.axis, self.size, self.shape) == (other.axis, other.size, other.shape)
        return self.whole.value is other.whole.value and same_cut


class StackedItems(dict[Value, Item]):
    """What each source value has become in a walk.

    An entry of a scan's stack, and a concatenation of such entries, is built only when it is looked up.
    """

    def __init__(self) -> None:
        super().__init__()
        self._parts: dict[Value, _Part] = {}
        self._joins: dict[Value, Node] = {}

    def __contains__(self, value: object) -> bool:
        return super().__contains__(value) or value in self._parts or value in self._joins

    def __missing__(self, value: Value) -> Item:
        if part := self._parts.get(value):
            self[value] = reshape(narrow(part.whole, part.axis, part.start, part.size), part.shape)
        else:
            self[value] = self._joined(self._joins[value])
            del self._joins[value]
        return self[value]

    def add_stack(self, values: Sequence[Value], stack: Tensor) -> None:
        shape = stack.shape[1:]
        self._parts.update((x, _Part(stack, 0, n, 1, shape)) for n, x in enumerate(values))

    def add_join(self, node: Node) -> bool:
        """Takes a node if it concatenates entries of stacks, or adds to such a concatenation."""
        operands = node.operands
        if node.op != "concat" or len(node.outputs) != 1 or not all(map(self.__contains__, operands)):
            return False
        others = [x for x in operands if x not in self._parts and not self._continues(x, node)]
        if len(others) == len(operands) or not all(isinstance(self[x], Tensor) for x in others):
            return False
        self._joins[node.outputs[0]] = node
        return True

    def built(self, values: Sequence[Value]) -> list[Item] | None:
        """Their items, unless one is an entry of a stack."""
        return [self[x] for x in values] if self._parts.keys().isdisjoint(values) else None

    def runs(self, values: Sequence[Value]) -> Iterator[Tensor]:
        """Tensors whose entries are these values, in order. Evenly spaced slices of one tensor share one."""
        parts, start = list(map(self._part, values)), 0
        while start < len(values):
            first, (count, stride) = parts[start], _progression(parts, start)
            if first and count > 1 and is_view_of_slices(first.size, stride):
                run = stacked_slices(first.whole, first.axis, first.start, first.size, stride, count)
                yield reshape(run, (count, *first.shape))
            else:
                yield from (unsqueeze(self._tensor(x), 0) for x in values[start : start + count])
            start += count

    def _tensor(self, value: Value) -> Tensor:
        item = self[value]
        assert isinstance(item, Tensor)
        return item

    def _part(self, value: Value) -> _Part | None:
        return self._parts.get(value) or _as_part(self._tensor(value))

    def _continues(self, value: Value, join: Node) -> bool:
        return value in self._joins and self._joins[value].attributes == join.attributes

    def _joined(self, node: Node) -> Tensor:
        values, pending = [], list(node.operands)
        while pending:
            if self._continues(value := pending.pop(), node):
                pending += self._joins[value].operands
            else:
                values.append(value)
        values.reverse()
        first, axis = self._part(values[0]), node.attributes["axis"]
        like = first.whole if first else self._tensor(values[0])
        with working_on(like.builder, node):
            return concat([join(x, axis_of(axis, x.rank - 1)) for x in self.runs(values)], axis)


def _as_part(x: Tensor) -> _Part | None:
    """Finds the slice along one axis that `x` is, in any shape."""
    node = x.value.producer
    while node is not None and node.op == p.Reshape.name:
        node = node.operands[0].producer
    if node is None or node.op != p.Slice.name:
        return None
    whole, starts, shape = node.operands[0], node.attributes["starts"], node.attributes["shape"]
    cut = [axis for axis, size in enumerate(shape) if size != whole.shape[axis]]
    if len(cut) != 1 or set(node.attributes["steps"]) != {1}:
        return None
    start, size = starts[cut[0]], shape[cut[0]]
    is_fixed = isinstance(start, int) and isinstance(size, int)
    return _Part(Tensor(x.builder, whole, x.scope), cut[0], start, size, x.shape) if is_fixed else None


def _progression(parts: Sequence[_Part | None], start: int) -> tuple[int, int]:
    """How many parts from `start` on lie evenly spaced in one tensor, and their distance."""
    count, stride, last = 1, 0, parts[start]
    while last and start + count < len(parts) and (part := parts[start + count]) and part.is_like(last):
        if part.start == last.start or (count > 1 and part.start - last.start != stride):
            break
        count, stride, last = count + 1, part.start - last.start, part
    return count, stride
