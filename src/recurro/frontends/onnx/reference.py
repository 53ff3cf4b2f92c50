"""Gives one source node back as an ONNX model, for `onnx.reference` to run."""

from collections.abc import Iterable

import onnx
from onnx import helper

from recurro.errors import UnsupportedError
from recurro.frontends.onnx.functions import callee, parsed_functions, stored_form
from recurro.frontends.onnx.structure import subgraphs
from recurro.ir.graph import Node

#: `onnx.reference` gets these wrong.
RECURRENT = frozenset({"RNN", "LSTM", "GRU", "Loop", "Scan"})


def node_model(node: Node) -> tuple[onnx.ModelProto, tuple[str | None, ...]]:
    """The model, and for each input of the node, the model's input that it feeds, if any.

    The model's outputs are those of the node that have a name. A `constant` has no model.
    """
    origin = node.origin
    if origin is None or not origin.serialized:
        raise UnsupportedError("it is not a node that onnx.reference can run")
    proto = stored_form(node)
    library = parsed_functions(origin.functions)
    functions: dict[tuple[str, str, str], onnx.FunctionProto] = {}

    def visit(nodes: Iterable[onnx.NodeProto]) -> None:
        for inner in nodes:
            key = callee(inner)
            if key in library and key not in functions:
                functions[key] = library[key]
                visit(library[key].node)
                functions[key] = functions.pop(key)  # onnx.reference wants a function after those it calls.
            elif inner.op_type in RECURRENT:
                raise UnsupportedError(f"onnx.reference cannot be trusted with {inner.op_type}")
            for graph in subgraphs(inner):
                visit(graph.node)

    visit([proto])
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name]
        for names in (origin.names, proto.output)
    )
    opsets = [helper.make_opsetid(domain, version) for domain, version in origin.opsets.items()]
    graph = helper.make_graph([proto], "node", inputs, outputs)
    return helper.make_model(graph, opset_imports=opsets, functions=list(functions.values())), origin.names
