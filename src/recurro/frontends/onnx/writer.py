"""Writes a source graph as an ONNX model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from recurro.errors import UnsupportedError
from recurro.frontends.onnx.names import Names
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ir.source import Source, TensorInfo
from recurro.ops.composite import COMPOSITES, describe

#: Old enough for the runtimes in use, and with Gelu.
OPSET, IR_VERSION = 20, 9


def write_model(source: Source, name: str) -> onnx.ModelProto:
    writer = _Writer([info.name for info in (*source.inputs, *source.outputs)])
    inputs, outputs = (list(map(_declared, side)) for side in (source.inputs, source.outputs))
    nodes = writer.graph(source.graph, [x.name for x in inputs], [y.name for y in outputs])
    model = helper.make_model(
        helper.make_graph(nodes, name, inputs, outputs, writer.initializers),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="recurro",
    )
    helper.set_model_props(model, dict(source.metadata))
    return model


class _Writer:
    def __init__(self, taken: Sequence[str]) -> None:
        self.initializers: list[onnx.TensorProto] = []
        self._fresh = Names(taken).fresh
        self._nodes: list[onnx.NodeProto] = []

    def graph(self, graph: IRGraph, inputs: Sequence[str], outputs: Sequence[str]) -> list[onnx.NodeProto]:
        outer, self._nodes = self._nodes, []
        names: dict[Value | None, str] = {None: "", **dict(zip(graph.inputs, inputs, strict=True))}
        for node in graph.nodes:
            names.update(zip(node.outputs, self._node(node, [names[x] for x in node.inputs]), strict=True))
        for value, name in zip(graph.outputs, outputs, strict=True):
            self._nodes.append(helper.make_node("Identity", [names[value]], [name], self._fresh("output")))
        nodes, self._nodes = self._nodes, outer
        return nodes

    def _node(self, node: Node, operands: list[str]) -> list[str]:
        def add(op: str, *inputs: str, **attributes: Any) -> str:
            return self._add(op, node.name, inputs, 1, attributes)[0]

        def one() -> str:
            return add("CastLike", self._stored(np.ones((), np.float32), "one"), operands[0])

        match node.op:
            case "constant":
                return [self._stored(node.attributes["value"], node.outputs[0].name or "constant")]
            case "masked_scan":
                return self._scan(node, operands)
            case "stop_gradient":
                return operands
            case "custom_gradient":
                return operands[: node.attributes["results"]]
            case "range":  # Its first operand is its size, which ONNX works out.
                return [add("Range", *operands[1:])]
            case "wide_matmul":
                return [add("MatMul", *(add("Cast", x, to=onnx.TensorProto.FLOAT) for x in operands))]
            case "log1p":
                return [add("Log", add("Add", operands[0], one()))]
            case "erfc":
                return [add("Sub", one(), add("Erf", operands[0]))]
            case "expm1":
                return [add("Sub", add("Exp", operands[0]), one())]
        op = COMPOSITES[node.op].onnx
        if op is None or not onnx.defs.has(op, OPSET):
            raise UnsupportedError(f"{describe(node)}: opset {OPSET} of ONNX has no op for it")
        spelled = {name.lower().replace("_", ""): name for name in onnx.defs.get_schema(op, OPSET).attributes}
        attributes = {spelled[key.replace("_", "")]: _attribute(x) for key, x in node.attributes.items()}
        return self._add(op, node.name, operands, len(node.outputs), attributes)

    def _scan(self, node: Node, operands: list[str]) -> list[str]:
        (body,), (lengths, *own) = node.regions, operands[: len(operands) - node.captures]
        if lengths:
            raise UnsupportedError(f"{describe(node)}: ONNX's Scan takes no lengths")
        inputs, outputs = (
            [self._fresh(stem) for _ in side] for stem, side in (("step", own), ("next", body.outputs))
        )
        nodes = self.graph(body, [*inputs, *operands[1 + len(own) :]], outputs)
        taken, given = ([onnx.ValueInfoProto(name=name) for name in side] for side in (inputs, outputs))
        sequences = node.attributes["sequences"]
        attributes = {
            "body": helper.make_graph(nodes, self._fresh("cell"), taken, given),
            "num_scan_inputs": sequences,
        }
        if node.attributes.get("reverse"):
            attributes["scan_input_directions"] = [1] * sequences
            if yields := len(outputs) - len(own) + sequences:
                attributes["scan_output_directions"] = [1] * yields
        return self._add("Scan", node.name, own, len(outputs), attributes)

    def _add(
        self, op: str, name: str, inputs: Sequence[str], results: int, attributes: Mapping[str, Any]
    ) -> list[str]:
        outputs = [self._fresh(op.lower()) for _ in range(results)]
        self._nodes.append(helper.make_node(op, inputs, outputs, self._fresh(name or op), **attributes))
        return outputs

    def _stored(self, array: Any, name: str) -> str:
        self.initializers.append(numpy_helper.from_array(array, self._fresh(name)))
        return self.initializers[-1].name


def _attribute(value: Any) -> Any:
    if isinstance(value, DType):
        return helper.np_dtype_to_tensor_dtype(value.numpy)
    return int(value) if isinstance(value, bool) else value


def _declared(info: TensorInfo) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(info.name, helper.np_dtype_to_tensor_dtype(info.dtype), info.shape)
