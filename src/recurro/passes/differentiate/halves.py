"""Turns a graph into a forward graph that saves values, and a backward graph that reads them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, TensorType, Value
from recurro.ir.guards import Guards
from recurro.ops import primitives as p
from recurro.ops.array import cast, full
from recurro.ops.builder import Builder, Tensor
from recurro.passes.batch_rules import Members
from recurro.passes.convolved import conv_for_each_part
from recurro.passes.differentiate.rules import RULES
from recurro.passes.differentiate.saving import lost_values, saved_values
from recurro.passes.differentiate.scans import scan_rule
from recurro.passes.differentiate.tape import Joint, joint
from recurro.passes.differentiate.unseeded import Zeroing, unseeded_values
from recurro.passes.rules.driver import Rules
from recurro.passes.rules.parted import product_for_each_part

PREPARE = Rules()
PREPARE.on(p.Conv)(conv_for_each_part)
PREPARE.on(p.Matmul)(product_for_each_part)


@dataclass(frozen=True)
class Halves:
    """`saved` is what the forward graph gives after the outputs, and the backward graph takes after them."""

    joint: Joint
    wrt: tuple[int, ...]
    saved: tuple[Value, ...]

    def forward(self, guards: Guards) -> IRGraph:
        builder, joint = Builder(guards), self.joint
        return builder.finish(
            joint.build(builder, [*joint.outputs, *self.saved], _inputs(builder, joint.inputs))
        )

    def backward(self, guards: Guards, seeded: Collection[int], *, wide: bool = False) -> IRGraph:
        """From the inputs, the outputs, the saved values and the gradients of the outputs at the positions
        `seeded`, to the gradients of the inputs at `wrt`. If `wide`, no gradient among them has 16 bits."""
        builder, joint = Builder(guards), self.joint
        inputs = _inputs(builder, joint.inputs)
        given: dict[Value, Tensor] = {}

        def dtype(value: Value) -> DType:
            return value.dtype.computed_as if wide else value.dtype

        for output in joint.outputs:
            given |= _behind(output, builder.input(TensorType(output.dtype, output.shape)))
        given |= inputs | _inputs(builder, self.saved)
        given |= {seed: full(builder, seed.shape, 0, seed.dtype) for seed in joint.seeds.values()}
        for seed in map(joint.seeds.__getitem__, seeded):
            given[seed] = cast(builder.input(TensorType(dtype(seed), seed.shape)), seed.dtype)
        known = {value: Members(x) for value, x in given.items()}
        nodes = joint.nodes_for(joint.gradients.values(), given)
        Zeroing(builder, unseeded_values(joint, seeded)).nodes(nodes, known)
        found = {n: known[gradient].tensor for n, gradient in joint.gradients.items()}
        results = ((n, joint.inputs[n]) for n in self.wrt)
        return builder.finish(
            [
                cast(found[n], dtype(x)) if n in found else full(builder, x.shape, 0, dtype(x))
                for n, x in results
            ]
        )

    def unreached(self, seeded: Collection[int]) -> frozenset[int]:
        """The positions of the inputs that would get gradients only from other outputs than these."""
        zeros = unseeded_values(self.joint, seeded)
        return frozenset(n for n, gradient in self.joint.gradients.items() if gradient in zeros)


def differentiate(
    graph: IRGraph, guards: Guards, wrt: Sequence[int], *, recompute: bool = False, for_gpu: bool = False
) -> Halves:
    """`wrt` are the positions of float inputs. With `recompute`, scans save only their states.

    If `for_gpu`, what they save of one unit lies together, and large stacks of states are not copied.
    """
    rule = partial(scan_rule, recompute=recompute, for_gpu=for_gpu)
    whole = joint(PREPARE.apply(graph, guards), guards, wrt, rule)
    free = {*whole.inputs, *(value for output in whole.outputs for value in _viewed(output))}

    def cost(value: Value) -> int:
        return guards.hint(TensorType(value.dtype, value.shape).size) * value.dtype.itemsize

    return Halves(whole, tuple(wrt), tuple(saved_values(whole, lost_values(whole), free, cost)))


def _inputs(builder: Builder, values: Sequence[Value]) -> dict[Value, Tensor]:
    return {value: builder.input(TensorType(value.dtype, value.shape)) for value in values}


def _viewed(value: Value) -> list[Value]:
    """It, and the values that it only rearranges, the nearest first."""
    chain = [value]
    while (node := chain[-1].producer) is not None and node.op in (p.Reshape.name, p.Transpose.name):
        chain.append(node.operands[0])
    return chain


def _behind(output: Value, tensor: Tensor) -> dict[Value, Tensor]:
    """The values that an output rearranges, read back from it. Such a view's gradient rule is its inverse."""
    found = {output: tensor}
    for value in _viewed(output)[:-1]:
        assert value.producer is not None
        op, (source,) = p.primitive_of(value.producer), value.producer.operands
        inverse = RULES[type(op)](op, 0, found[value], found[value], Tensor(tensor.builder, source, None))
        assert isinstance(inverse, Tensor)
        found[source] = inverse
    return found
