"""The oracles that judge recurro agree with sources that are independent of both."""

import onnx
import pytest

from support.compare import assert_outputs_match
from support.layer_oracle import ACTIVATIONS, OPERANDS, evaluate_layer
from support.layers import Layer
from support.peer import onnxruntime_runner
from support.scan_cells import CELLS
from support.scan_layers import ScanLayer
from support.shared_cases import data_sets, index_of


def attribute_value(attribute):
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [name.decode() for name in attribute.strings]
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


@pytest.mark.parametrize("case", index_of("cases", group="layer"))
def test_the_layer_oracle_gives_the_reference_cases_outputs(shared, case):
    folder = shared / "cases" / case["name"]
    graph = onnx.load(folder / "model.onnx").graph
    (node,) = graph.node
    attributes = {attribute.name: attribute_value(attribute) for attribute in node.attribute}
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for feeds, want in data_sets(folder):
        operands = {role: (stored | feeds)[n] for role, n in zip(OPERANDS, node.input, strict=False) if n}
        results = dict(
            zip(node.output, evaluate_layer(node.op_type, attributes, operands).values(), strict=False)
        )
        assert_outputs_match({name: results[name].astype(want[name].dtype) for name in want}, want)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_layer_oracles_activations_agree_with_onnx_runtime(activation):
    parameters = {"activation_alpha": [0.25], "activation_beta": [0.75]}
    layer = Layer("GRU", attributes={"activations": ["sigmoid", activation], **parameters})
    feeds = layer.feeds(steps=4, batch=3)
    assert_outputs_match(onnxruntime_runner(layer.model().SerializeToString())(feeds), layer.expected(feeds))


@pytest.mark.parametrize("cell", CELLS)
def test_each_cells_equations_agree_with_onnx_runtime_on_its_ops(cell):
    layer = ScanLayer(cell)
    feeds = layer.feeds(steps=5, batch=3)
    onnx.checker.check_model(layer.model(), full_check=True)
    assert_outputs_match(onnxruntime_runner(layer.model().SerializeToString())(feeds), layer.expected(feeds))
