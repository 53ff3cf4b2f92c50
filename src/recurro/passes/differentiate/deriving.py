"""Replaces each `Differential` by primitives, which can be differentiated in their turn.

Gradients are the forward and the backward pass in one graph. That graph is linear in its seeds, so tangents
are its gradients for those seeds.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from recurro.errors import UnsupportedError
from recurro.ir.graph import IRGraph, Node, TensorType
from recurro.ir.guards import Guards
from recurro.ops import primitives as p
from recurro.ops.array import cast, full
from recurro.ops.builder import Builder, Tensor
from recurro.passes.batch import Batcher
from recurro.passes.batch_rules import Members
from recurro.passes.dead_code import remove_dead_code
from recurro.passes.differentiate.gradient import wide, zeros_for
from recurro.passes.differentiate.halves import PREPARE
from recurro.passes.differentiate.scans import scan_rule
from recurro.passes.differentiate.tape import Tape
from recurro.passes.rules.simplify import SIMPLIFY

#: What a GPU's forward pass would bundle, the next derivative would have to save a second time.
_RULE = partial(scan_rule, recompute=False, for_gpu=False, again=True)


def has_derivatives(graph: IRGraph) -> bool:
    """They stand only in the outermost graph, and in each other's regions."""
    return any(node.op == p.Differential.name for node in graph.nodes)


def derive(graph: IRGraph, guards: Guards) -> IRGraph:
    builder = SIMPLIFY.builder(guards)
    inputs = [Members(builder.input(TensorType(x.dtype, x.shape), x.name)) for x in graph.inputs]
    return builder.finish([x.tensor for x in _Deriving(builder, 1).graph(graph, inputs)])


class _Deriving(Batcher):
    def _node(self, node: Node, operands: Sequence[Members]) -> list[Members]:
        if not isinstance(op := p.primitive_of(node), p.Differential):
            return super()._node(node, operands)
        (region,), tensors = node.regions, [x.tensor for x in operands]
        # A seed of zeros for the other outputs could meet an infinite derivative.
        chosen = replace(region, outputs=tuple(region.outputs[n] for n in op.outputs))
        function, count = derive(chosen, self._builder.guards), len(region.inputs)
        build = _tangents if op.forward else _gradients
        return list(map(Members, build(self._builder, function, op.inputs, tensors[:count], tensors[count:])))


def _gradients(
    builder: Builder, function: IRGraph, wrt: Sequence[int], inputs: Sequence[Tensor], seeds: Sequence[Tensor]
) -> list[Tensor]:
    """Those of the inputs at `wrt`, from a seed for each output."""
    guards = builder.guards
    lean = PREPARE.apply(remove_dead_code(SIMPLIFY.apply(function, guards), guards), guards)
    found = Tape(builder, lean, inputs, wrt, _RULE).back(list(map(wide, seeds)))
    return [cast(zeros_for(inputs[n]) if (g := found[n]) is None else g, inputs[n].dtype) for n in wrt]


def _tangents(
    builder: Builder, function: IRGraph, wrt: Sequence[int], inputs: Sequence[Tensor], given: Sequence[Tensor]
) -> list[Tensor]:
    """Those of the outputs, from a tangent for each input at `wrt`."""
    if any(node.op == p.CustomGradient.name and not node.attributes["linear"] for node in function.walk()):
        raise UnsupportedError(
            "a custom backward pass that is not linear in its gradient has no forward mode"
        )
    own = SIMPLIFY.builder(builder.guards)
    points = [own.input(x.type) for x in inputs]
    seeds = [own.input(TensorType(y.dtype, y.shape)) for y in function.outputs]
    backward = own.finish(_gradients(own, function, wrt, points, seeds))
    zeros = [full(builder, y.shape, 0, y.dtype) for y in seeds]
    return _gradients(builder, backward, range(len(inputs), len(backward.inputs)), [*inputs, *zeros], given)
