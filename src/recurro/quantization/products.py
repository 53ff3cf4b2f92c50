"""Finds the products of a model that have stored weights, unless those are quantized already."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from recurro.frontends.onnx import import_model
from recurro.frontends.onnx.structure import subgraphs
from recurro.frontends.onnx.tensors import text, to_array, to_dense
from recurro.ir.dtype import Array
from recurro.quantization.editing import CONTROL, Editor, Place, attribute, op_of, replace_all
from recurro.quantization.running import model_of

LAYERS = ("LSTM", "GRU", "RNN")
#: Of a recurrent node's inputs.
R, INITIAL_H = 2, 5
_FACTORS = {
    **dict.fromkeys(("MatMul", "Gemm", "Einsum"), (0, 1)),
    **dict.fromkeys(("Conv", "ConvTranspose"), (1,)),
    **dict.fromkeys(LAYERS, (1, R)),
}
#: Their results are not constants, whatever their inputs are.
_VARYING = ("Random", "Bernoulli", "Multinomial", "Dropout", *CONTROL)


@dataclass(frozen=True, eq=False)
class WeightedNode:
    """A node's input `slot` is named `tensor`, and holds `weights`. Their `axis` runs along the outputs.

    They multiply its input `operand`, or the state inside a recurrent node if that is None.
    """

    name: str
    op: str
    place: Place
    slot: int
    operand: int | None
    tensor: str
    weights: Array
    axis: int | None
    #: Why it stays as it is, whatever the data.
    objection: str | None


@dataclass(frozen=True, eq=False)
class _Constant:
    """A stored array, or a node whose inputs are all constants."""

    source: onnx.TensorProto | onnx.SparseTensorProto | onnx.NodeProto
    inputs: tuple[_Constant | None, ...] = ()
    result: int = 0
    is_quantized: bool = False


def find_products(model: onnx.ModelProto) -> list[WeightedNode]:
    return list(_products(model, model.graph, (), ChainMap()))


def rewrite(
    editor: Editor,
    products: Sequence[WeightedNode],
    edit: Callable[[onnx.NodeProto, list[WeightedNode]], None],
    leading: Mapping[Place, Sequence[onnx.NodeProto]],
) -> None:
    """Replaces each node that has some of the `products` by the nodes that `edit` makes and keeps.

    `leading` has nodes to put before those at some places."""
    _rewrite(editor, editor.model.graph, (), grouped(products), edit, leading)


def _rewrite(
    editor: Editor,
    graph: onnx.GraphProto,
    place: Place,
    by_place: Mapping[Place, list[WeightedNode]],
    edit: Callable[[onnx.NodeProto, list[WeightedNode]], None],
    leading: Mapping[Place, Sequence[onnx.NodeProto]],
) -> None:
    nodes = list[onnx.NodeProto]()
    for position, node in enumerate(graph.node):
        for n, inner in enumerate(subgraphs(node)):
            _rewrite(editor, inner, (*place, position, n), by_place, edit, leading)
        if own := by_place.get((*place, position)):
            edit(node, own)
        nodes += [*leading.get((*place, position), ()), *(editor.take() or [node])]
    replace_all(graph.node, nodes)


def grouped(products: Sequence[WeightedNode]) -> dict[Place, list[WeightedNode]]:
    by_place: dict[Place, list[WeightedNode]] = {}
    for product in products:
        by_place.setdefault(product.place, []).append(product)
    return by_place


def _products(
    model: onnx.ModelProto, graph: onnx.GraphProto, place: Place, outer: ChainMap[str, _Constant | None]
) -> Iterator[WeightedNode]:
    constants = outer.new_child(dict.fromkeys(x.name for x in graph.input))
    constants.update({x.name: _Constant(x) for x in graph.initializer})
    constants.update({x.values.name: _Constant(x) for x in graph.sparse_initializer})
    for position, node in enumerate(graph.node):
        op, inputs = op_of(node), tuple(map(constants.get, node.input))
        for n, inner in enumerate(subgraphs(node)) if op in CONTROL else ():
            yield from _products(model, inner, (*place, position, n), constants)
        is_constant = all(x or not name for x, name in zip(inputs, node.input, strict=True))
        is_constant &= not node.op_type.startswith(_VARYING) and not any(subgraphs(node))
        is_quantized = node.op_type == "DequantizeLinear" or any(x and x.is_quantized for x in inputs)
        for n, name in enumerate(node.output):
            if name:
                constants[name] = _Constant(node, inputs, n, is_quantized) if is_constant else None
        for slot in () if is_constant or (op == "Einsum" and len(inputs) != 2) else _FACTORS.get(op, ()):
            if (found := inputs[slot]) and not found.is_quantized:
                yield _product(node, (*place, position), slot, _evaluated(model, found))


def _product(node: onnx.NodeProto, place: Place, slot: int, weights: Array) -> WeightedNode:
    name, op = text(node.name or max(node.output, key=bool)), node.op_type
    name += (" W", " R")[slot == R] if op in LAYERS else ""
    tensor, objection = text(node.input[slot]), None
    if weights.dtype != np.float32:
        objection = f"its weights are {weights.dtype}, not float32"
    elif not weights.size or not np.isfinite(weights).all():
        objection = f"the weight {tensor!r} is empty, or holds NaN or infinity"
    elif (groups := attribute(node, "group", 1)) > 1 and _is_depthwise(op, weights, groups):
        objection = "it is depthwise, which int8 does not make faster"
    operand = None if slot == R else 1 - slot
    return WeightedNode(
        name, op, place, slot, operand, tensor, weights, _output_axis(node, slot, weights), objection
    )


def _is_depthwise(op: str, weights: Array, groups: int) -> bool:
    return weights.shape[1:2] == (1,) if op == "Conv" else weights.shape[:1] == (groups,)


def _output_axis(node: onnx.NodeProto, slot: int, weights: Array) -> int | None:
    if weights.ndim < 2:
        return None
    match node.op_type:
        case "MatMul":  # ONNX Runtime fails on a stack of matrices with a scale for each column.
            return None if slot and weights.ndim > 2 else weights.ndim - 2 + slot
        case "Gemm":
            return slot ^ bool(attribute(node, ("transA", "transB")[slot], 0))
        case "Conv":
            return 0
        case "Einsum":
            terms, arrow, result = text(attribute(node, "equation")).replace(" ", "").partition("->")
            own, other = terms.split(",")[slot], terms.split(",")[1 - slot]
            kept = [n for n, label in enumerate(own) if label not in other and (label in result or not arrow)]
            return None if "." in own else max(kept, key=weights.shape.__getitem__, default=None)
    return 1


def _evaluated(model: onnx.ModelProto, constant: _Constant) -> Array:
    if isinstance(constant.source, onnx.TensorProto):
        return to_array(constant.source)
    graph, names, pending = onnx.GraphProto(), {constant: "0"}, [constant]
    while pending:
        current = pending.pop()
        for x in current.inputs:
            if x and x not in names:
                names[x] = str(len(names))
                pending.append(x)
        if isinstance(source := current.source, onnx.NodeProto):
            node = graph.node.add()
            node.CopyFrom(source)
            node.input[:] = [names[x] if x else "" for x in current.inputs]
            node.output[:] = [f"{names[current]}_{n}" for n in range(len(source.output))]
            node.output[current.result] = names[current]
        else:
            array = to_array(source) if isinstance(source, onnx.TensorProto) else to_dense(source)
            graph.initializer.append(numpy_helper.from_array(array, names[current]))
    graph.output.add(name="0")
    source_model = helper.make_model(graph, opset_imports=model.opset_import)
    return np.asarray(model_of(import_model(source_model), "reference").run({})["0"])
