"""Writes the quantized model, and a trial model in which each choice can be switched without compiling."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import onnx
from onnx import helper

from recurro.frontends.onnx.graphs import STATE_SCALE, STATE_ZERO_POINT
from recurro.frontends.onnx.tensors import text
from recurro.ir.dtype import Array
from recurro.quantization.codes import ActivationCode, rounded_weights, weight_codes
from recurro.quantization.editing import Editor, Place, common_graph, declaration, graph_at, keep_only, prune
from recurro.quantization.products import WeightedNode, rewrite


class Level(IntEnum):
    """How much of a product is in int8."""

    FLOAT = 0
    WEIGHTS = 1
    INTEGER = 2


Levels = Mapping[WeightedNode, Level]


def quantized_model(
    model: onnx.ModelProto, levels: Levels, codes: Mapping[WeightedNode, ActivationCode]
) -> onnx.ModelProto:
    editor, chosen = Editor(model), [product for product, level in levels.items() if level]
    floats: dict[WeightedNode, str] = {}
    leading: dict[Place, list[onnx.NodeProto]] = {}
    # ONNX Runtime fails on a DequantizeLinear whose codes are stored in another graph than its own.
    for users in _sharing_weights(chosen):
        place = common_graph([product.place for product in users])
        floats |= dict.fromkeys(users, _dequantized(editor, graph_at(editor.model.graph, place), users[0]))
        leading.setdefault(min(x.place[: len(place) + 1] for x in users), []).extend(editor.take())

    def edit(node: onnx.NodeProto, products: list[WeightedNode]) -> None:
        for product in products:
            node.input[product.slot] = floats[product]
            if levels[product] is Level.INTEGER and product.operand is None:
                _quantize_state(node, codes[product])
            elif levels[product] is Level.INTEGER and product.operand is not None:
                node.input[product.operand] = _rounded(editor, node.input[product.operand], codes[product])
        editor.keep(node)

    rewrite(editor, chosen, edit, leading)
    prune(editor.model.graph)
    return editor.model


@dataclass(frozen=True)
class Trial:
    """A model in floats that rounds as the quantized one would. It is fed its weights, and switches."""

    model: onnx.ModelProto
    #: For each product, the name of its weights, and those weights rounded.
    weights: Mapping[WeightedNode, tuple[str, Array]]
    switches: Mapping[WeightedNode, str]

    def feeds(self, levels: Levels) -> dict[str, Array]:
        feeds = {name: w if levels.get(p) else p.weights for p, (name, w) in self.weights.items()}
        return feeds | {name: np.array(levels.get(p) is Level.INTEGER) for p, name in self.switches.items()}


def trial_of(
    model: onnx.ModelProto, products: Sequence[WeightedNode], codes: Mapping[WeightedNode, ActivationCode]
) -> Trial:
    editor = Editor(model)
    weights = {p: (editor.name("weights"), rounded_weights(p.weights, p.axis)) for p in products}
    switches = {p: editor.name("switch") for p in products if p in codes}

    def edit(node: onnx.NodeProto, own: list[WeightedNode]) -> None:
        for product in own:
            node.input[product.slot] = weights[product][0]
            if product in switches and product.operand is not None:
                x = node.input[product.operand]
                choices = [switches[product], _rounded(editor, x, codes[product]), x]
                node.input[product.operand] = editor.node("Where", choices, "chosen")
        if (state := own[-1]) not in switches or state.operand is not None:
            return editor.keep(node)
        # A state is rounded inside its node, so the node is run both ways.
        twins = [onnx.NodeProto.FromString(node.SerializeToString()) for _ in range(2)]
        _quantize_state(twins[0], codes[state])
        for twin in twins:
            twin.output[:] = [name and editor.name("twin") for name in node.output]
            editor.keep(twin)
        for name, *choices in zip(node.output, *(twin.output for twin in twins), strict=True):
            if name:
                editor.keep(helper.make_node("Where", [switches[state], *choices], [name]))
        return None

    rewrite(editor, products, edit, {})
    graph = editor.model.graph
    graph.input.extend(declaration(name, w.dtype, w.shape) for name, w in weights.values())
    graph.input.extend(declaration(name, bool, ()) for name in switches.values())
    prune(graph)
    return Trial(editor.model, weights, switches)


def _sharing_weights(products: Sequence[WeightedNode]) -> list[list[WeightedNode]]:
    users: dict[tuple[object, ...], list[WeightedNode]] = {}
    for product in products:
        digest = hashlib.sha256(np.ascontiguousarray(product.weights).data).digest()
        users.setdefault((product.weights.shape, product.axis, digest), []).append(product)
    return list(users.values())


def _dequantized(editor: Editor, graph: onnx.GraphProto, product: WeightedNode) -> str:
    codes, scales = weight_codes(product.weights, product.axis)
    scales = scales.reshape(() if product.axis is None else -1)
    parts = {"int8": codes, "scale": scales, "zero_point": np.zeros(scales.shape, np.int8)}
    names = [editor.stored(f"{product.tensor}_{part}", array, graph) for part, array in parts.items()]
    along = {} if product.axis is None else {"axis": product.axis}
    return editor.node("DequantizeLinear", names, f"{product.tensor}_float", **along)


def _rounded(editor: Editor, x: str, code: ActivationCode) -> str:
    stem = text(x)
    parts = [editor.stored(f"{stem}_{part}", value) for part, value in code._asdict().items()]
    quantized = editor.node("QuantizeLinear", [x, *parts], f"{stem}_uint8")
    return editor.node("DequantizeLinear", [quantized, *parts], f"{stem}_float")


def _quantize_state(node: onnx.NodeProto, code: ActivationCode) -> None:
    hints = {STATE_SCALE: repr(float(code.scale)), STATE_ZERO_POINT: str(code.zero_point)}
    keep_only(node.metadata_props, [entry.key not in hints for entry in node.metadata_props])
    for key, value in hints.items():
        node.metadata_props.add(key=key, value=value)
