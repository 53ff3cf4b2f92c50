"""Adds an output to a model that holds the range of each product's operand, inside loops and branches too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from recurro.frontends.onnx.structure import subgraphs
from recurro.quantization.calibration import Outputs
from recurro.quantization.editing import Editor, Place, carry_offsets, declaration, op_of
from recurro.quantization.products import INITIAL_H, WeightedNode, grouped

#: The least and the greatest value of each product's operand.
Ranges = Mapping[WeightedNode, tuple[float, float]]
#: The names of some vectors in a graph, and the products whose ranges they hold, end to end.
_Found = tuple[list[str], list[WeightedNode]]


@dataclass(frozen=True)
class Probed:
    """The `output` has -min and max for each of the `products`. They are -inf for one that did not run."""

    model: onnx.ModelProto
    output: str
    products: Sequence[WeightedNode]

    def ranges(self, outputs: Outputs) -> Ranges:
        ends = np.max([x.reshape(-1, len(self.products), 2).max(0) for x in outputs[self.output]], 0)
        found = zip(self.products, ends.tolist(), strict=True)
        return {product: (-below, high) for product, (below, high) in found if not below == high == -np.inf}


def probed(model: onnx.ModelProto, products: Sequence[WeightedNode]) -> Probed:
    """There is at least one product."""
    prober = _Prober(model, products)
    graph = prober.editor.model.graph
    vectors, order = prober.visit(graph, ())
    graph.output.append(prober.joined(graph, vectors, order))
    return Probed(prober.editor.model, graph.output[-1].name, order)


class _Prober:
    def __init__(self, model: onnx.ModelProto, products: Sequence[WeightedNode]) -> None:
        self.editor, self._by_place = Editor(model), grouped(products)
        self._flat = self.editor.stored("flat", np.array([-1]))

    def visit(self, graph: onnx.GraphProto, place: Place) -> _Found:
        """Adds the nodes that find the ranges of the products in a graph, and in those inside it."""
        vectors: list[str] = []
        order: list[WeightedNode] = []
        added = []
        for position, node in enumerate(graph.node):
            inner = [self.visit(x, (*place, position, n)) for n, x in enumerate(subgraphs(node))]
            if inside := [product for _, products in inner for product in products]:
                carry = self._branched if op_of(node) == "If" else self._carried
                vectors.append(carry(node, inner, inside))
                order += inside
            for product in self._by_place.get((*place, position), ()):
                vectors.append(self._range(self._operands(node, product)))
                order.append(product)
            added += self.editor.take()
        graph.node.extend(added)
        return vectors, order

    def joined(
        self, graph: onnx.GraphProto, vectors: Sequence[str], products: Sequence[WeightedNode], *floor: str
    ) -> onnx.ValueInfoProto:
        name = self.editor.node("Concat", vectors, "ranges", axis=0)
        name = self.editor.node("Max", [name, *floor], "ranges")
        graph.node.extend(self.editor.take())
        return declaration(name, np.float32, [2 * len(products)])

    def _operands(self, node: onnx.NodeProto, product: WeightedNode) -> list[str]:
        if product.operand is not None:
            return [node.input[product.operand]]
        node.output[0] = node.output[0] or self.editor.name("states")
        return [node.output[0], *filter(None, node.input[INITIAL_H : INITIAL_H + 1])]

    def _range(self, values: Sequence[str]) -> str:
        node, ranges = self.editor.node, []
        for x in values:
            low, high = (node(op, [x], "end", keepdims=0) for op in ("ReduceMin", "ReduceMax"))
            ends = [node("Reshape", [end, self._flat], "end") for end in (node("Neg", [low], "end"), high)]
            ranges.append(node("Concat", ends, "range", axis=0))
        return node("Max", ranges, "range")

    def _unseen(self, count: int) -> str:
        return self.editor.stored("unseen", np.full(2 * count, -np.inf, np.float32))

    def _branched(self, node: onnx.NodeProto, inner: Sequence[_Found], inside: list[WeightedNode]) -> str:
        (first, own), (second, other) = inner
        arms = [[*first, self._unseen(len(other))], [self._unseen(len(own)), *second]]
        for arm, vectors in zip(subgraphs(node), arms, strict=True):
            arm.output.append(self.joined(arm, vectors, inside))
        node.output.append(name := self.editor.name("ranges"))
        return name

    def _carried(self, node: onnx.NodeProto, inner: Sequence[_Found], inside: list[WeightedNode]) -> str:
        """The ranges are the loop's first carry."""
        (body,), ((vectors, _),) = subgraphs(node), inner
        skipped, flags = carry_offsets(node)
        so_far = declaration(self.editor.name("ranges"), np.float32, [2 * len(inside)])
        body.input.insert(skipped, so_far)
        body.output.insert(flags, self.joined(body, vectors, inside, so_far.name))
        node.input.extend([""] * (skipped - len(node.input)))
        node.input.insert(skipped, self._unseen(len(inside)))
        node.output.insert(0, name := self.editor.name("ranges"))
        return name
