"""Leaves out the gradients that come only from outputs which have none.

A seed of zeros would not do: zero times an infinite derivative is NaN, and reaches the other gradients.
"""

from collections.abc import Collection, Iterable, Sequence

from recurro.ir.graph import Node, TensorType, Value
from recurro.ops import primitives as p
from recurro.ops.array import full
from recurro.ops.builder import Builder
from recurro.passes.batch import Batcher
from recurro.passes.batch_rules import Members
from recurro.passes.differentiate.tape import Joint


def unseeded_values(joint: Joint, seeded: Collection[int]) -> set[Value]:
    """Those, in regions too, that follow from seeds but from none at `seeded`. They are linear in their
    seeds, and so zero."""
    of_any, of_given = set(joint.seeds.values()), {joint.seeds[n] for n in seeded}
    for reached in (of_any, of_given):
        _spread(joint.nodes, reached)
    return of_any - of_given


class Zeroing(Batcher):
    """Builds a graph again with zeros in the place of some values."""

    def __init__(self, builder: Builder, zeros: Collection[Value]) -> None:
        super().__init__(builder, 1)
        self._zeros = zeros

    def nodes(self, nodes: Iterable[Node], known: dict[Value, Members]) -> None:
        for node in nodes:
            super().nodes([node], known)
            for x in filter(self._zeros.__contains__, node.outputs):
                known[x] = Members(full(self._builder, x.shape, 0, x.dtype))

    def _node(self, node: Node, operands: Sequence[Members]) -> list[Members]:
        if not isinstance(op := p.primitive_of(node), p.ChunkScan):
            return super()._node(node, operands)
        builder, (body,) = Builder(self._builder.guards), node.regions
        inputs = [Members(builder.input(TensorType(x.dtype, x.shape))) for x in body.inputs]
        zeroed = builder.finish([x.tensor for x in Zeroing(builder, self._zeros).graph(body, inputs)])
        return list(map(Members, self._builder.emit_many(op, [x.tensor for x in operands], [zeroed])))


def _spread(nodes: Iterable[Node], reached: set[Value]) -> None:
    def link(sources: Iterable[Value], targets: Iterable[Value]) -> bool:
        new = {y for x, y in zip(sources, targets, strict=False) if x in reached and y not in reached}
        reached.update(new)
        return bool(new)

    for node in nodes:
        if reached.isdisjoint(node.operands):
            continue
        match p.primitive_of(node):
            case p.Scan(carries=count) | p.ChunkScan(carries=count):
                (body,) = node.regions
                link(node.operands, body.inputs)
                _spread(body.nodes, reached)
                while link(body.outputs[:count], body.inputs):
                    _spread(body.nodes, reached)
                link(body.inputs[:count], node.outputs)
                link(body.outputs, node.outputs)
            case p.If():
                for arm in node.regions:
                    link(node.operands[1:], arm.inputs)
                    _spread(arm.nodes, reached)
                    link(arm.outputs, node.outputs)
            case _:
                reached.update(node.outputs)
