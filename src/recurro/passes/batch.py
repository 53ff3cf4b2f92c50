"""Builds a graph of primitives again, so that it does its work for every member of a batch."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial

from recurro.ir.dims import Dim
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ops import control
from recurro.ops import primitives as p
from recurro.ops.builder import Builder, Tensor
from recurro.ops.folding import known_value
from recurro.passes.batch_rules import RULES, Members


def batch(builder: Builder, graph: IRGraph, inputs: Sequence[Members], size: Dim) -> list[Tensor]:
    """The graph's outputs, each with a leading axis of `size` members. What they share is computed once.

    Nothing is assumed of `size`, which may be a symbol that is sometimes 1.
    """
    return [x.along(0, size) for x in Batcher(builder, size).graph(graph, inputs)]


def inline(builder: Builder, graph: IRGraph, inputs: Iterable[Tensor]) -> list[Tensor]:
    """The graph's outputs, built as they are."""
    return [x.tensor for x in Batcher(builder, 1).graph(graph, [Members(x) for x in inputs])]


class Batcher:
    """A scan of one step becomes the step itself, so that its products join those around it."""

    def __init__(self, builder: Builder, size: Dim) -> None:
        self._builder, self._size = builder, size

    def graph(self, graph: IRGraph, inputs: Sequence[Members]) -> list[Members]:
        known = dict(zip(graph.inputs, inputs, strict=True))
        self.nodes(graph.nodes, known)
        return [known[value] for value in graph.outputs]

    def nodes(self, nodes: Iterable[Node], known: dict[Value, Members]) -> None:
        """`known` has their operands, and gets their results."""
        outer = self._builder.sources
        for node in nodes:
            self._builder.sources = node.sources or outer
            known.update(zip(node.outputs, self._node(node, [known[x] for x in node.operands]), strict=True))
        self._builder.sources = outer

    def _node(self, node: Node, operands: Sequence[Members]) -> list[Members]:
        builder, is_shared = self._builder, all(x.axis is None for x in operands)
        match op := p.primitive_of(node):
            case p.Constant() | p.Dims():
                return [Members(builder.constant(known_value(node.outputs[0]), node.outputs[0].dtype))]
            case p.Scan(is_single_step=True):
                return op.single_step(partial(self.graph, node.regions[0]), operands, self._reshaped)
            case p.Scan() if is_shared or not op.is_packed:
                return self.scan(op, node.regions[0], operands)
            case p.ChunkScan():
                return self._chunk_scan(op, node.regions[0].copied(), operands)
            case p.CustomGradient():
                return self._custom_gradient(op, node.regions[0], operands)
            case p.If() if operands[0].axis is None:
                return self._branch(node, operands[0].tensor, operands[1:])
            case p.While(count) if is_shared:
                body, tensors = node.regions[0], [x.tensor for x in operands]
                last = control.while_loop(
                    lambda state: inline(builder, body, [*state, *tensors[count:]]), tensors[:count]
                )
                return list(map(Members, last))
        if is_shared:
            return list(map(Members, builder.emit_many(op, [x.tensor for x in operands], node.regions)))
        result = RULES[type(op)](op, self._size, *operands) if type(op) in RULES else None
        return self._one_at_a_time(node, operands) if result is None else [result]

    def _one_at_a_time(self, node: Node, operands: Sequence[Members]) -> list[Members]:
        """So no member runs a branch that it did not choose, or a loop past its own end."""

        def step(_: list[Tensor], own: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            each = iter(own)
            results = self._node(node, [x if x.axis is None else Members(next(each)) for x in operands])
            return [], [x.tensor for x in results]

        sequences = [x.along(0, self._size) for x in operands if x.axis is not None]
        return [Members(x, 0) for x in control.scan(self._builder, step, [], sequences, self._size)[1]]

    def _branch(self, node: Node, condition: Tensor, operands: Sequence[Members]) -> list[Members]:
        batched = [n for n, x in enumerate(operands) if x.axis is not None]
        varying = {n for region in node.regions for n in _reached_outputs(region, batched)}

        def arm(region: IRGraph) -> list[Tensor]:
            results = enumerate(self.graph(region, operands))
            return [x.along(0, self._size) if n in varying else x.tensor for n, x in results]

        results = control.branch(condition, lambda: arm(node.regions[0]), lambda: arm(node.regions[1]))
        return [Members(x, 0 if n in varying else None) for n, x in enumerate(results)]

    def _chunk_scan(self, op: p.ChunkScan, body: IRGraph, operands: Sequence[Members]) -> list[Members]:
        """The members become items."""
        if all(x.axis is None for x in operands):
            return list(map(Members, self._builder.emit_many(op, [x.tensor for x in operands], [body])))
        tensors = [x.along(int(n >= op.carries), self._size) for n, x in enumerate(operands)]
        results = self._builder.emit_many(replace(op, items=(self._size, *op.items)), tensors, [body])
        return [Members(x, int(n >= op.carries)) for n, x in enumerate(results)]

    def _custom_gradient(
        self, op: p.CustomGradient, region: IRGraph, operands: Sequence[Members]
    ) -> list[Members]:
        """The region runs for each member, also on an argument that they share."""
        if all(x.axis is None for x in operands):
            return list(
                map(Members, self._builder.emit_many(op, [x.tensor for x in operands], [region.copied()]))
            )
        results, arguments, rest = op.split(operands)
        given = [*(Members(x.along(0, self._size), 0) for x in (*results, *arguments)), *rest]
        own = Builder(self._builder.guards)
        inputs = [Members(own.input(x.tensor.type), x.axis) for x in (*given[: op.results], *given)]
        batched = own.finish(batch(own, region, inputs, self._size))
        return [Members(x, 0) for x in self._builder.emit_many(op, [x.tensor for x in given], [batched])]

    def _reshaped(self, x: Members, shape: tuple[Dim, ...]) -> Members:
        op = p.Reshape(shape)
        result = None if x.axis is None else RULES[p.Reshape](op, self._size, x)
        return result or Members(self._builder.emit(op, x.tensor))

    def scan(self, op: p.Scan, body: IRGraph, operands: Sequence[Members]) -> list[Members]:
        """The members become rows, which come after the group."""
        size, axis = self._size, int(len(op.reverse) > 1)
        carries, sequences, invariants, lengths = op.split(operands)
        varying = _varying_results(op, body, [n for n, x in enumerate(operands) if x.axis is not None])

        def placed(results: Iterable[Members]) -> list[Tensor]:
            return [x.along(axis, size) if n in varying else x.tensor for n, x in enumerate(results)]

        def step(state: list[Tensor], current: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            inputs = [Members(x, axis if n in varying else None) for n, x in enumerate(state)]
            inputs += (
                Members(x, None if y.axis is None else axis) for x, y in zip(current, sequences, strict=True)
            )
            results = placed(self.graph(body, [*inputs, *invariants]))
            return results[: op.carries], results[op.carries :]

        ends = None if lengths is None else lengths.tensor
        if lengths is not None and lengths.axis is None and len(lengths.shape) > axis and varying:
            ends = lengths.along(axis, size)
        elif lengths is not None and lengths.axis is not None:
            # A length that all groups share is repeated for each, as if they were a batch too.
            each = lengths.along(0, size)
            ends = (
                Members(each).along(0, len(op.reverse))
                if axis > len(lengths.shape)
                else lengths.along(axis, size)
            )
        last, stacks = control.scan(
            self._builder,
            step,
            placed(carries),
            [x.tensor if x.axis is None else x.along(axis + 1, size) for x in sequences],
            op.steps,
            reverse=op.reverse,
            lengths=ends,
            longest=op.longest,
        )
        return [
            Members(x, axis + (n >= op.carries) if n in varying else None)
            for n, x in enumerate([*last, *stacks])
        ]


def _varying_results(op: p.Scan, body: IRGraph, batched: Collection[int]) -> set[int]:
    """Those of a scan that differ among the members. Lengths must fit the leading axes of all alike."""
    if op.masked:
        return set(range(len(body.outputs) if batched else 0))
    inputs = set(batched)
    while True:
        results = _reached_outputs(body, inputs) | {n for n in inputs if n < op.carries}
        if (carries := {n for n in results if n < op.carries}) <= inputs:
            return results
        inputs |= carries


def _reached_outputs(graph: IRGraph, inputs: Iterable[int]) -> set[int]:
    reached = graph.following(graph.inputs[n] for n in inputs)
    return {n for n, value in enumerate(graph.outputs) if value in reached}
