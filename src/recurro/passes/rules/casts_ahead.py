"""Moves the casts that a scan's products read out of its step, where each would be a kernel of its own."""

from collections.abc import Callable, Iterable

from recurro.ir.graph import IRGraph, Node, TensorType, Value
from recurro.ir.guards import Guards
from recurro.ops import control
from recurro.ops import primitives as p
from recurro.ops.array import cast
from recurro.ops.builder import Builder, Tensor
from recurro.passes.batch import Batcher
from recurro.passes.batch_rules import Members
from recurro.passes.rules.driver import Rules
from recurro.passes.rules.simplify import cast_of_exact_cast, cast_to_the_same

#: A first state that was widened from 16 bits needs no rounding.
_SHORTER = Rules()
_SHORTER.on(p.Cast)(cast_to_the_same)
_SHORTER.on(p.Cast)(cast_of_exact_cast)


def with_casts_ahead(graph: IRGraph, guards: Guards, factors: Callable[[Node], Iterable[Value]]) -> IRGraph:
    """Where one of a node's `factors` is a cast of a carry or a sequence, it becomes one of its own."""
    builder = _SHORTER.builder(guards)
    inputs = [Members(builder.input(TensorType(x.dtype, x.shape), x.name)) for x in graph.inputs]
    return builder.finish([x.tensor for x in _CastingAhead(builder, factors).graph(graph, inputs)])


class _CastingAhead(Batcher):
    """Builds a graph again, as it is but for its scans."""

    def __init__(self, builder: Builder, factors: Callable[[Node], Iterable[Value]]) -> None:
        super().__init__(builder, 1)
        self._factors = factors

    def nodes(self, nodes: Iterable[Node], known: dict[Value, Members]) -> None:
        outer = self._builder.sources
        for node in nodes:
            if node.op == p.Scan.name:
                self._builder.sources = node.sources or outer
                results = self._with_casts(node, [known[x].tensor for x in node.operands])
                known.update(zip(node.outputs, map(Members, results), strict=True))
                self._builder.sources = outer
            else:
                super().nodes([node], known)

    def _with_casts(self, node: Node, operands: list[Tensor]) -> list[Tensor]:
        op, (body,) = p.Scan(**node.attributes), node.regions
        carries, sequences, invariants, lengths = op.split(operands)
        of_carries = self._casts(body, body.inputs[: op.carries])
        of_sequences = self._casts(body, body.inputs[op.carries : op.carries + op.sequences])
        moving = (*body.inputs[: op.carries], *of_carries, *body.inputs[op.carries :][: op.sequences])
        given = (*moving, *of_sequences, *body.inputs[op.carries + op.sequences :])
        rest = IRGraph(given, tuple(body.nodes_for(body.outputs, set(given))), body.outputs)

        def with_casts(values: Iterable[Tensor], casts: dict[Value, int]) -> list[Tensor]:
            plain = list(values)
            return [*plain, *(cast(plain[n], value.dtype) for value, n in casts.items())]

        def step(state: list[Tensor], current: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            results = [x.tensor for x in self.graph(rest, [*map(Members, (*state, *current, *invariants))])]
            return with_casts(results[: op.carries], of_carries), results[op.carries :]

        first, fed = with_casts(carries, of_carries), with_casts(sequences, of_sequences)
        last, stacks = control.scan(
            self._builder, step, first, fed, op.steps, reverse=op.reverse, lengths=lengths, longest=op.longest
        )
        return [*last[: op.carries], *stacks]

    def _casts(self, body: IRGraph, inputs: tuple[Value, ...]) -> dict[Value, int]:
        """The factors that are casts of `inputs`, each with the position of its source."""
        producers = (x.producer for node in body.nodes for x in self._factors(node))
        casts = (x for x in producers if x and x.op == p.Cast.name)
        return {x.outputs[0]: inputs.index(x.operands[0]) for x in casts if x.operands[0] in inputs}
