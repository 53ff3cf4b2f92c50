"""Lays out the results of a loop in the order in which views hand them on, so that no copy has to."""

from collections.abc import Mapping, Sequence

from recurro.ir.graph import Node, Value
from recurro.lower.offsets import ravel, step_along, unravel
from recurro.lower.translate.block import Block, axes_of
from recurro.lower.views import Region
from recurro.ops import primitives as p


def place_for(block: Block, result: Value, users: Mapping[Value, Sequence[Node]]) -> Region:
    """Scratch in the order of the last of a chain of reshapes and transposes. Its last axis stays last."""
    own = index = block.index(result.shape)
    value = result
    while len(users[value]) == 1 and (node := users[value][0]).op in (p.Reshape.name, p.Transpose.name):
        if isinstance(op := p.primitive_of(node), p.Transpose):
            index = tuple(index[n] for n in op.order)
        else:
            index = tuple(unravel(ravel(index, value.shape), node.outputs[0].shape))
        value = node.outputs[0]
    offset = ravel(index, value.shape)
    steps = {n: abs(step_along(offset, axis)) for n, place in enumerate(own) for axis in axes_of([place])}
    order = sorted(steps, key=lambda n: -steps[n])
    return Region.scratch(result.dtype, result.shape, order if order[-1:] == [*steps][-1:] else None)
