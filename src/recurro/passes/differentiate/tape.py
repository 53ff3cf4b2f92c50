"""Builds a graph's forward pass while noting each node, and then its backward pass from the notes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from recurro.errors import UnsupportedError
from recurro.ir.graph import IRGraph, Node, TensorType, Value
from recurro.ir.guards import Guards
from recurro.ops import control
from recurro.ops import primitives as p
from recurro.ops.builder import Builder, Tensor
from recurro.passes.batch import inline
from recurro.passes.differentiate.gradient import Share, added, wide, zeros_for
from recurro.passes.differentiate.rules import RULES
from recurro.passes.rules.simplify import SIMPLIFY

#: From the gradients of a node's results to those of its operands. None is zero.
Pullback: TypeAlias = Callable[[Sequence[Tensor | None]], Sequence[Share | None]]
#: Builds a scan of steps or chunks, or a custom gradient, on its operands. Those at some positions need
#: gradients.
ScanRule: TypeAlias = Callable[[Node, Sequence[Tensor], Collection[int]], tuple[list[Tensor], Pullback]]


@dataclass(eq=False)
class Joint(IRGraph):
    """A graph's forward and backward passes as one. Its inputs and outputs are those of the forward pass.

    `seeds` and `gradients` go by position in that graph.
    """

    seeds: dict[int, Value]
    gradients: dict[int, Value]
    #: What the forward pass computes. The rest may be computed only where it is needed.
    forward: frozenset[Value]

    def build(self, builder: Builder, wanted: Sequence[Value], given: dict[Value, Tensor]) -> list[Tensor]:
        part = IRGraph(tuple(given), tuple(self.nodes_for(wanted, given)), tuple(wanted))
        return inline(builder, part, given.values())


def joint(graph: IRGraph, guards: Guards, active: Collection[int], scan: ScanRule, carries: int = 0) -> Joint:
    """Each float output has a seed. That of one of the first `carries` is as wide as gradients are."""
    builder = SIMPLIFY.builder(guards)
    with builder.region(hoists=False) as scope:
        inputs = [builder.input(TensorType(x.dtype, x.shape)) for x in graph.inputs]
        tape = Tape(builder, graph, inputs, active, scan)
        forward = {*scope.inputs, *(value for node in scope.nodes for value in node.outputs)}
        seeds = {
            n: builder.input(TensorType(y.dtype.computed_as if n < carries else y.dtype, y.shape))
            for n, y in enumerate(tape.outputs)
            if y.dtype.is_float
        }
        found = tape.back([wide(seeds[n]) if n in seeds else None for n in range(len(tape.outputs))])
        gradients = {n: g for n, g in enumerate(found) if g is not None}
        whole = builder.finish([*tape.outputs, *gradients.values()])
    count = len(tape.outputs)
    return Joint(
        whole.inputs[: len(inputs)],
        whole.nodes,
        whole.outputs[:count],
        {n: seed.value for n, seed in seeds.items()},
        dict(zip(gradients, whole.outputs[count:], strict=True)),
        frozenset(forward),
    )


class Tape:
    """Making one builds the forward pass. `active` are the positions of the inputs that need gradients."""

    def __init__(
        self,
        builder: Builder,
        graph: IRGraph,
        inputs: Sequence[Tensor],
        active: Collection[int],
        scan: ScanRule,
    ) -> None:
        self._builder, self._graph, self._scan = builder, graph, scan
        self._notes: list[tuple[Node, Pullback]] = []
        self._active = {graph.inputs[n] for n in active if _may_have_gradient(graph.inputs[n])}
        tensors, outer = dict(zip(graph.inputs, inputs, strict=True)), builder.sources
        for node in graph.nodes:
            builder.sources = node.sources or outer
            tensors.update(
                zip(node.outputs, self._note(node, [tensors[x] for x in node.operands]), strict=True)
            )
        builder.sources = outer
        self.outputs = [tensors[x] for x in graph.outputs]

    def back(self, seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradient of each input, from that of each output. None is zero."""
        shares: dict[Value, list[Share]] = {}

        def give(values: Sequence[Value], gradients: Sequence[Share | None]) -> None:
            for value, share in zip(values, gradients, strict=True):
                if share is not None and value in self._active:
                    shares.setdefault(value, []).append(share)

        def take(values: Sequence[Value]) -> list[Tensor | None]:
            return [added(shares.pop(x), x.shape) if x in shares else None for x in values]

        outer = self._builder.sources
        give(self._graph.outputs, seeds)
        for node, pullback in reversed(self._notes):
            self._builder.sources = node.sources or outer
            if not shares.keys().isdisjoint(node.outputs):
                give(node.operands, pullback(take(node.outputs)))
        self._builder.sources = outer
        return take(self._graph.inputs)

    def _note(self, node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
        op, active = p.primitive_of(node), [n for n, x in enumerate(node.operands) if x in self._active]
        results = list(filter(_may_have_gradient, node.outputs)) if active else []
        scan = self._scan  # A pullback that held the tape would form a reference cycle with it.
        if isinstance(op, p.CustomGradient) or (results and isinstance(op, p.Scan | p.ChunkScan)):
            outputs, pullback = scan(node, operands, active)
        else:
            own = dict(zip(node.operands, operands, strict=True))
            # What only carries a gradient must not seem to be needed, or it might be saved.
            given = (
                node.operands[:1] if op in (p.Pointwise("rescale"), p.Pointwise("instead")) else node.outputs
            )
            outputs = inline(self._builder, IRGraph(tuple(own), (node,), given), own.values())

            def pullback(gradients: Sequence[Tensor | None]) -> Sequence[Share | None]:
                if isinstance(op, p.If):
                    return _back_through_branch(node, operands, active, gradients, scan)
                if type(op) not in RULES:
                    raise UnsupportedError("a loop whose end depends on the data has no gradient")
                arguments = (gradients[0], outputs[0], *operands)
                return [
                    RULES[type(op)](op, n, *arguments) if n in active else None for n in range(len(operands))
                ]

        if results:
            self._active.update(results)
            self._notes.append((node, pullback))
        return outputs


def _back_through_branch(
    node: Node,
    operands: Sequence[Tensor],
    active: Sequence[int],
    seeds: Sequence[Tensor | None],
    scan: ScanRule,
) -> list[Tensor | None]:
    """The arm that was taken runs again."""

    def arm(region: IRGraph) -> list[Tensor]:
        found = Tape(operands[0].builder, region, operands[1:], [n - 1 for n in active], scan).back(seeds)
        return [zeros_for(operands[n]) if (g := found[n - 1]) is None else g for n in active]

    results = control.branch(operands[0], lambda: arm(node.regions[0]), lambda: arm(node.regions[1]))
    by_position = dict(zip(active, results, strict=True))
    return [by_position.get(n) for n in range(len(operands))]


def _may_have_gradient(value: Value) -> bool:
    return value.dtype.is_float and 0 not in value.shape
