"""A source graph comes back from its packed form whole, and a malformed one is refused."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from recurro.errors import PlanError
from recurro.frontends.onnx import import_model
from recurro.frontends.onnx.functions import stored_form
from recurro.frontends.origin import OnnxOrigin
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ops.composite import COMPOSITES
from recurro.plan.container import Kind, SectionWriter, from_bytes
from recurro.plan.source import (
    pack_cached_source,
    pack_source,
    source_from,
    source_record,
    unpack_cached_source,
    unpack_source,
)
from recurro.plan.tables import decode, encode
from support.shared_cases import index_of

MODEL = """
<ir_version: 10, opset_import: ["": 21, "own": 1], metadata_props: ["rate": "16000"]>
model (float[T, 2, ?] x, bool flag, float[2] gain, seq(float) list) => (float[] y, float[] z, float[] det)
<float[2] gain = {1, 2}, int64 zero = {0}> {
    scaled = own.Twice(x)
    y = If(flag) <
        then_branch = yes () => (float[] a) { a = LeakyRelu <alpha = -0.0> (scaled) },
        else_branch = no () => (float[] b) { b = Clip(scaled, , gain) }>
    first = SequenceAt(list, zero)
    z = NegativeLogLikelihoodLoss(first, zero)
    det = StringNormalizer(x)
}
<domain: "own", opset_import: ["": 21]>
Twice (a) => (b) { b = Add(a, a) }
"""


def reloaded(source):
    writer = SectionWriter(Kind.PLAN)
    container = from_bytes(writer.to_bytes(pack_source(writer, source)), Kind.PLAN)
    return unpack_source(container.root, container, OnnxOrigin)


def from_the_cache(source):
    writer = SectionWriter(Kind.CACHE_ENTRY)
    entry = from_bytes(writer.to_bytes(pack_cached_source(writer, source)), Kind.CACHE_ENTRY)
    return unpack_cached_source(entry, OnnxOrigin)


def plain(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist() if value.dtype == object else value.tobytes()
    return repr(value)


def fields_of_graph(graph):
    values = [None, *graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    numbers = {value: n for n, value in enumerate(values)}
    nodes = []
    for node in graph.nodes:
        specs = COMPOSITES[node.op].attributes if node.op in COMPOSITES else {}
        attributes = {name: spec.default for name, spec in specs.items()} | dict(node.attributes)
        origin = node.origin and (vars(node.origin) if node.origin.serialized else node.origin.op)
        wiring = [numbers[x] for x in node.inputs], len(node.outputs), node.captures
        regions = list(map(fields_of_graph, node.regions))
        attributes = {name: plain(value) for name, value in attributes.items()}
        nodes.append((node.op, node.name, node.sources, attributes, origin, wiring, regions))
    return [value.name for value in values[1:]], nodes, [numbers[x] for x in graph.outputs]


def fields_of(source):
    defaults = {name: plain(array) for name, array in source.defaults.items()}
    return fields_of_graph(source.graph), source.inputs, source.outputs, source.metadata, defaults


def test_subgraphs_functions_defaults_and_ops_without_a_spec_come_back():
    source = import_model(onnx.parser.parse_model(MODEL))
    again = reloaded(source)
    assert {"if", "defined", "foreign"} <= {node.op for node in source.graph.walk()}
    assert fields_of(again) == fields_of(from_the_cache(source)) == fields_of(source)
    defined, foreign = again.graph.nodes[-2:]
    assert defined.origin.body([TensorType(DType.F32, (2, 3)), TensorType(DType.I64, (2,))]).nodes
    assert stored_form(foreign) == stored_form(source.graph.nodes[-1])


@pytest.mark.parametrize("code", sorted(set(TensorProto.DataType.values()) - {TensorProto.UNDEFINED}))
@pytest.mark.parametrize("shape", [(), (0, 2), (1, 3)])
def test_a_stored_tensor_of_any_dtype_comes_back(code, shape):
    array = np.full(shape, "né" if code == TensorProto.STRING else 1, helper.tensor_dtype_to_np_dtype(code))
    outputs = [helper.make_tensor_value_info("w", code, shape)]
    graph = helper.make_graph([], "stored", [], outputs, [numpy_helper.from_array(array, "w")])
    source = import_model(helper.make_model(graph))
    assert fields_of(reloaded(source)) == fields_of(from_the_cache(source)) == fields_of(source)


@pytest.mark.parametrize("case", index_of("cases"))
def test_every_reference_case_comes_back(case, shared):
    source = import_model(shared / "cases" / case["name"] / "model.onnx")
    assert fields_of(reloaded(source)) == fields_of(from_the_cache(source)) == fields_of(source)


def packed_model():
    writer = SectionWriter(Kind.PLAN)
    buffer = encode("Source", source_record(writer, import_model(onnx.parser.parse_model(MODEL))))
    return buffer, from_bytes(writer.to_bytes(buffer), Kind.PLAN)


@pytest.mark.parametrize(
    ("node", "change", "message"),
    [
        (2, {"inputs": [0, 99]}, "used before it is defined"),
        (2, {"op": {}}, "a node has 0 ops"),
        (2, {"op": {"softmax": {}}}, "the attribute axis is missing"),
        (2, {"op": {"gelu": {"approximate": "roughly"}}}, "expected one of 'none', 'tanh'"),
        (2, {"op": {"relu": {}}}, "at most 1 inputs"),
        (3, {"regions": []}, "expected 2 subgraphs"),
        (3, {"captures": 9}, "lacks a value"),
        (0, {"op": {"constant": {"value": {"dtype": "float32", "shape": [3], "section": 0}}}}, "section 0"),
        (0, {"op": {"constant": {"value": {"dtype": "finfo", "shape": [], "section": 0}}}}, "unknown dtype"),
    ],
)
def test_a_malformed_node_is_refused(node, change, message):
    buffer, container = packed_model()
    record = decode("Source", buffer)
    record["graph"]["nodes"][node] |= change
    with pytest.raises(PlanError, match=message):
        source_from(record, container, OnnxOrigin)


def test_damage_that_no_checksum_caught_is_a_plan_error_or_another_graph():
    buffer, container = packed_model()
    rng, refused = np.random.default_rng(0), 0
    for _ in range(1000):
        damaged = bytearray(buffer)
        damaged[rng.integers(len(buffer))] ^= 1 << rng.integers(8)
        try:
            unpack_source(memoryview(damaged), container, OnnxOrigin)
        except PlanError:
            refused += 1
    assert refused > 100
