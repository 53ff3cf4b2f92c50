"""Brings a model into a form whose weights can be found and replaced. It computes what it did before."""

import copy
from collections import Counter

import onnx
from onnx import helper, inliner, version_converter

from recurro.errors import UnsupportedError
from recurro.frontends.onnx.functions import opsets_of
from recurro.frontends.onnx.structure import captured_names, defined_names, in_order, subgraphs
from recurro.quantization.editing import (
    attribute,
    carry_offsets,
    graphs_of,
    keep_only,
    op_of,
    prune,
    replace_all,
)

#: The first opset with a scale for each channel, and the first IR version with metadata on a node.
OPSET, IR_VERSION = 13, 10
#: Before this IR version, a stored tensor had to be listed among the inputs.
_UNLISTED_SINCE = 4


def prepared(original: onnx.ModelProto) -> onnx.ModelProto:
    """Of a model that the importer has accepted."""
    model = copy.deepcopy(original)
    for graph in graphs_of(model.graph):
        _sort(graph)
    model = inliner.inline_local_functions(model) if model.functions else model
    if opsets_of(model.opset_import).get("", OPSET) < OPSET:
        model = _upgraded(model)
    for graph in graphs_of(model.graph):
        if model.ir_version < _UNLISTED_SINCE:
            stored = {x.name for x in graph.initializer}
            keep_only(graph.input, [x.name not in stored for x in graph.input])
        for node in list(graph.node):
            if op_of(node) in ("Loop", "Scan"):
                _capture_invariants(graph, node)
    model.ir_version = max(model.ir_version, IR_VERSION)
    prune(model.graph)
    return model


def _sort(graph: onnx.GraphProto) -> None:
    nodes = list(graph.node)
    ordered = in_order(nodes, lambda _: True)
    if any(a is not b for a, b in zip(nodes, ordered, strict=True)):
        replace_all(graph.node, ordered)


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    """The converter trusts declared shapes, which real files get wrong. So it is shown only the inputs'."""
    declared = onnx.GraphProto(input=model.graph.input, output=model.graph.output)
    for graph in graphs_of(model.graph):
        del graph.value_info[:]
    for output in model.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    for dim in (dim for x in model.graph.input for dim in x.type.tensor_type.shape.dim):
        if not dim.HasField("dim_value") or dim.dim_value < 0:
            dim.ClearField("value")
    try:
        model = version_converter.convert_version(model, OPSET)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedError(
            f"scales for each channel need opset {OPSET}, to which ONNX cannot convert this model: {error}"
        ) from None
    for graph in graphs_of(model.graph):
        del graph.value_info[:]
    replace_all(model.graph.input, declared.input)
    replace_all(model.graph.output, declared.output)
    return model


def _capture_invariants(graph: onnx.GraphProto, loop: onnx.NodeProto) -> None:
    """Exporters pass weights into a loop as carries that never change. The body reads those from outside."""
    (body,) = subgraphs(loop)
    skipped, flags = carry_offsets(loop)
    count = len(loop.input) - skipped - attribute(loop, "num_scan_inputs", 0)
    copies = {node.output[0]: node.input[0] for node in body.node if op_of(node) == "Identity"}
    used = Counter(y.name for y in graph.output)
    used.update(name for node in graph.node for name in (*node.input, *captured_names(node)))
    hidden = defined_names(body)
    for n in reversed(range(min(count, len(loop.output)))):
        outer, inner, last = (
            loop.input[skipped + n],
            body.input[skipped + n].name,
            body.output[flags + n].name,
        )
        while last in copies:
            last = copies[last]
        if last != inner or used[loop.output[n]] or (outer != inner and outer in hidden):
            continue
        del loop.input[skipped + n], loop.output[n], body.input[skipped + n], body.output[flags + n]
        if outer != inner:
            body.node.insert(0, helper.make_node("Identity", [outer], [inner]))
