"""Copies the source graph of a called model into the graph that calls it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from recurro.errors import ModelError, NeedsDataError, ShapeError, UnsupportedError
from recurro.frontends.graph.checks import label
from recurro.frontends.graph.sizes import Sizes
from recurro.frontends.graph.typed import TypedGraph
from recurro.ir import graph as ir
from recurro.ir.dtype import DType
from recurro.ir.graph import Value
from recurro.ir.source import TensorInfo, fits
from recurro.ops.composite import describe
from recurro.ops.descriptors import DescriptorNode


def call(
    graph: TypedGraph, sizes: Sizes, node: DescriptorNode, operands: Sequence[Value | None]
) -> Sequence[Value]:
    """Adds the nodes of a called model, which computes in its own dtypes, and gives its results."""
    model = node.model
    assert model is not None
    places = {x.name: (x, value) for x, value in zip(model.inputs, model.graph.inputs, strict=True)}
    for name, stored in model.graph.initializers().items():
        if name in model.defaults:
            places[name] = TensorInfo(name, model.defaults[name].dtype, None), stored.outputs[0]
    given = {}
    for name, operand in zip(node.feeds, operands, strict=True):
        assert operand is not None
        (info, place), type = places[name], graph.type(operand)
        if info.sequence:
            raise UnsupportedError(f"{label(node)}: its input {name!r} is a sequence, not a tensor")
        dtype, dims = DType.of(info.dtype), sizes.shown(type.shape)
        declared = dims if info.shape is None else info.shape
        converts = dtype is type.dtype or (dtype.is_float and type.dtype.is_float)
        if not (converts and fits(dims, declared)):
            expected = f"expected {dtype}{list(declared)}, got {type.dtype}{list(dims)}"
            raise ModelError(f"{label(node)}: input {name!r}: {expected}")
        given[place] = graph.cast(operand, dtype)
    try:
        return _inline(graph, model.graph, given, f"{node.name}/")
    except (ModelError, UnsupportedError) as error:
        advice = ". Give an input that sets sizes as a constant" * isinstance(error, NeedsDataError)
        error.args = (f"{label(node)}: {error}{advice}",)
        raise


def _inline(graph: TypedGraph, model: ir.IRGraph, given: Mapping[Value, Value], prefix: str) -> list[Value]:
    """Adds a copy of `model`, in which its inputs, and any other values, are `given`."""
    values = dict(given)
    for node in model.pruned().nodes:
        if given.keys().isdisjoint(node.outputs):
            own = node.copied(values)
            for inner in ir.IRGraph((), (own,), ()).walk():
                inner.name = inner.name and prefix + inner.name
            try:
                graph.add(own)
            except NeedsDataError:
                if node.op != "if" or (results := _only_arm(graph, own)) is None:
                    raise
                values.update(zip(node.outputs, results, strict=False))
    return [values[value] for value in model.outputs]


def _only_arm(graph: TypedGraph, branch: ir.Node) -> list[Value] | None:
    """The results of the one arm that suits these dims, as when a sample rate chooses between two networks.
    A call whose data chooses the other is at fault."""
    (condition, *captured), start, arms = branch.operands, len(graph.nodes), []
    for expected, arm in zip((True, False), branch.regions, strict=True):
        with suppress(ShapeError):
            results = _inline(graph, arm, dict(zip(arm.inputs, captured, strict=True)), "")
            arms.append((expected, graph.nodes[start:], results))
        del graph.nodes[start:]
    if len(arms) != 1:
        return None
    ((expected, nodes, results),) = arms
    graph.nodes += nodes
    what = f"the condition of the {describe(branch)}, whose other arm does not suit these dims"
    return [graph.helper("assuming", x, condition, expected=expected, what=what) for x in results]
