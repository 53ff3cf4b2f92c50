"""Says which nodes of a source graph do the same work, for the search for repeats."""

import copy
from collections import Counter
from collections.abc import Container, Hashable

import numpy as np

from recurro.ir.dtype import Array
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ops.composite import DEFINED, FOREIGN

#: A larger array is compared in full only with one that starts with the same so many elements.
_SAMPLE = 64
#: The ops by which a step takes its entry of a tensor.
PICKING = frozenset({"gather", "slice", "split"})


class SourceLabels:
    """Exporters give each step its own constants, and often its own copies of the weights.

    So the values that follow from no input go by what they hold. Their nodes stay out of all repeats, and are
    folded. A label names the weights that a node reads, which keeps layers with weights of their own from
    being a repeat. Any other constant may change from step to step, as an index does.
    """

    def __init__(self, graph: IRGraph) -> None:
        #: For each value that follows from no input, the first one that is known to equal it.
        self.firsts: dict[Value | None, Value | None] = {None: None}
        self._weights: dict[Value | None, Value] = {}
        self._arrays: dict[Hashable, Array] = {}
        self._labels: dict[Node, tuple[Hashable, ...]] = {}
        firsts, weights, alike = self.firsts, self._weights, dict[Hashable, Node]()
        for node in graph.nodes:
            if (work := self._work(node)) is None:
                continue
            if not all(map(firsts.__contains__, node.inputs)):
                self._labels[node] = (work, *map(weights.get, node.inputs))
                continue
            operands = tuple(map(firsts.__getitem__, node.inputs))
            first = alike.setdefault((work, len(node.outputs), operands), node)
            equals = operands if node.op == "identity" and len(node.outputs) == 1 else first.outputs
            firsts.update(zip(node.outputs, equals, strict=True))
            if _is_matrix(node) or (node.op not in PICKING and any(map(weights.__contains__, operands))):
                weights.update(zip(node.outputs, filter(None, equals), strict=True))

    def label(self, node: Node) -> Hashable | None:
        return self._labels.get(node)

    def may_repeat(self, least: int) -> bool:
        """Whether so many nodes do the same work behind the same weights, as in no deep network.

        Of the weights that a node's operands come from, it goes by those that are read most often.
        """
        readers = Counter(label for label in self._labels.values() if any(label[1:]))
        behind: dict[Value | None, tuple[int, int]] = {}
        numbers, counts = {label: n for n, label in enumerate(readers)}, Counter[Hashable]()
        for node, label in self._labels.items():
            if label in readers:
                latest = readers[label], numbers[label]
            else:
                latest = max([behind.get(x, (0, 0)) for x in node.inputs])
            behind.update(dict.fromkeys(node.outputs, latest))
            counts[label, latest] += 1
            if counts[label, latest] >= least:
                return True
        return False

    def without(self, barred: Container[Node]) -> "SourceLabels":
        """A copy that keeps these nodes out of all repeats too."""
        other = copy.copy(self)
        other._labels = {node: label for node, label in self._labels.items() if node not in barred}
        return other

    def _work(self, node: Node) -> Hashable | None:
        """What it does with its operands. An op without a spec does not show its attributes."""
        if node.op in (DEFINED, FOREIGN):
            return None
        if not (node.attributes or node.regions):
            return node.op, node.captures
        # The text tells 0.0 from -0.0.
        attributes = [
            (name, self._contents(x) if isinstance(x, np.ndarray) else repr(x))
            for name, x in sorted(node.attributes.items())
        ]
        return node.op, node.captures, *attributes, *map(self._region, node.regions)

    def _region(self, graph: IRGraph) -> Hashable:
        numbers: dict[Value | None, int] = {x: n for n, x in enumerate(graph.values())}
        nodes = [(self._work(x) or x, len(x.outputs), *map(numbers.get, x.inputs)) for x in graph.nodes]
        return len(graph.inputs), *nodes, *map(numbers.get, graph.outputs)

    def _contents(self, array: Array) -> Hashable:
        if array.size <= _SAMPLE:
            return array.dtype, array.shape, array.tobytes()
        key = array.dtype, array.shape, array.flat[:_SAMPLE].tobytes()
        first = self._arrays.setdefault(key, array)
        return key if first is array or first.tobytes() == array.tobytes() else id(array)


def _is_matrix(node: Node) -> bool:
    """Whether it is a stored tensor with two long axes, and is not indices, a mask or a state of zeros."""
    if node.op != "constant" or (array := node.attributes["value"]).ndim < 2:
        return False
    is_index = array.dtype.kind == "b" or (array.dtype.kind == "i" and array.itemsize >= 4)
    return not is_index and array.ndim - array.shape.count(1) >= 2 and any(array.flat[:_SAMPLE])
