"""The op whose gradient is a subgraph, and the op that is a subgraph's derivative."""

from collections.abc import Container, Sequence
from dataclasses import replace

from recurro.errors import ModelError, ShapeError
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ops import primitives as p
from recurro.ops.array import cast, reduce
from recurro.ops.builder import Tensor, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.control.regions import tensors
from recurro.ops.folding import is_zero
from recurro.ops.items import Subgraph
from recurro.ops.primitives.views import VIEWS


@composite("custom_gradient", method=None)
def custom_gradient(*operands: Tensor, backward: Subgraph, results: int) -> list[Tensor]:
    """Gives its first `results` operands, which get no gradient. The others are its arguments.

    `backward` maps a gradient for each result to one for each argument, which is cast to that argument's
    dtype and summed to its shape. If it captures a result, it sees this op's output, and so a second
    derivative comes back through `backward`.
    """
    values, arguments = operands[:results], operands[results:]
    if not 1 <= results <= len(operands):
        raise ModelError(f"results: expected from 1 to {len(operands)}, got {results}")
    if len(backward.graph.outputs) != len(arguments):
        raise ModelError(f"backward: expected {len(arguments)} gradients, got {len(backward.graph.outputs)}")
    builder = values[0].builder
    with builder.region(hoists=False) as scope:
        gradients, outputs = ([builder.input(y.type) for y in values] for _ in range(2))
        own = [builder.input(x.type) for x in arguments]
        inner = dict(zip((*values, *arguments), (*outputs, *own), strict=True))
        captured = tuple(inner.get(x, x) if isinstance(x, Tensor) else x for x in backward.captured)
        found = tensors(replace(backward, captured=captured)(*gradients))
        region = builder.finish(list(map(_as_gradient_of, found, arguments)))
    op = p.CustomGradient(results, len(arguments), _is_linear(region, region.inputs[:results]))
    # What reads an input of a loop's body stays in the loop, whatever pass comes.
    loops = [x for x in builder.scopes[:-1] if x.inputs and not op.linear][:1]
    anchors = [Tensor(builder, x.inputs[-1], x) for x in loops]
    region = replace(region, inputs=(*region.inputs, *(Value(x.type) for x in anchors)))
    return builder.emit_many(op, [*operands, *scope.captures, *anchors], [region])


@composite("derivative", method=None)
def derivative(
    *operands: Tensor, function: Subgraph, inputs: tuple[int, ...], outputs: tuple[int, ...], forward: bool
) -> list[Tensor]:
    """Gradients of the function's `inputs`, or if `forward`, tangents of its `outputs`.

    The operands are all its inputs, and then a vector for each tensor on the other side. It captures nothing.
    """
    builder = operands[0].builder
    with builder.region(hoists=False):
        own = [builder.input(x.type) for x in operands[: function.arity]]
        region = builder.finish(tensors(function(*own)))
    return builder.emit_many(p.Differential(inputs, outputs, forward), operands, [region])


def _as_gradient_of(gradient: Tensor, x: Tensor) -> Tensor:
    guards, shape = x.guards, (1,) * (gradient.rank - x.rank) + x.shape
    axes = [n for n, pair in enumerate(zip(shape, gradient.shape, strict=False)) if not guards.equal(*pair)]
    if gradient.rank < x.rank or not all(guards.equal(shape[n], 1) for n in axes):
        expected, got = guards.show(x.shape), guards.show(gradient.shape)
        raise ShapeError(f"backward: expected a gradient of shape {expected}, got {got}")
    return cast(reshape(reduce("add", gradient, axes) if axes else gradient, x.shape), x.dtype)


def _is_linear(graph: IRGraph, inputs: Sequence[Value]) -> bool:
    reached = graph.following(inputs)
    nodes = (node for node in graph.nodes if node.outputs[0] in reached)
    return all(_keeps_linear(node, reached) for node in nodes) and _are_terms(graph.outputs, reached)


def _keeps_linear(node: Node, reached: Container[Value]) -> bool:
    varying = [x in reached for x in node.operands]
    match p.primitive_of(node):
        case p.Pointwise("add" | "sub" | "neg") | p.Concat() | p.Reduce("add") | p.Pad(value=0):
            return _are_terms(node.operands, reached)
        case p.Pointwise("select"):
            return not varying[0] and _are_terms(node.operands[1:], reached)
        case p.Pointwise("mul") | p.Matmul() | p.Conv():
            return not all(varying)
        case p.Pointwise("div"):
            return not varying[1]
        case p.Cast(dtype):
            return dtype.is_float
    return node.op in VIEWS


def _are_terms(values: Sequence[Value], reached: Container[Value]) -> bool:
    return all(x in reached or is_zero(x) for x in values)
