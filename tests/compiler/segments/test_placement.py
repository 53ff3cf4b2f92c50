"""A placement sends nodes to engines, in few segments and with few transfers."""

import json

import numpy as np
import pytest

import recurro
from recurro.compiler.segments.placement import eliminate_transfers, write_rules
from recurro.compiler.variants.partition import partition
from recurro.frontends.onnx import import_model
from support.graphs import parse_model
from support.layers import Layer

pytestmark = pytest.mark.filterwarnings("ignore:no engine takes")

TOWERS = """g (float[2, 2] x) => (float[2, 2] y) {
    ["left/product"] a = MatMul(x, w)
    ["left/gate"] b = Tanh(a)
    ["left/flip[0]"] c = Neg(b)
    ["left/out"] d = Tanh(c)
    ["right/product"] e = MatMul(w, x)
    ["right/gate"] f = Tanh(e)
    [join] y = Add(d, f)
}"""
W, X = np.random.default_rng(0).normal(size=(2, 2, 2)).astype(np.float32)
MODEL = parse_model(TOWERS, {"w": W})


def placed(placement, device="cpu", **options):
    model = recurro.compile(MODEL, device=device, placement=placement, **options)
    np.testing.assert_allclose(model.run({"x": X})["y"], np.tanh(-np.tanh(X @ W)) + np.tanh(W @ X), atol=1e-5)
    return model.explain().to_dict()["nodes"]


def names_on(engine, nodes):
    return [node["name"] for node in nodes if node["engine"] == engine]


def test_rules_match_by_op_and_by_name_and_the_first_wins(native_device):
    rules = [
        {"name": "left/gate", "engine": "fallback"},
        {"op": "Tanh", "name": "*/gate", "engine": "reference"},
    ]
    nodes = placed({"nodes": rules}, native_device)
    assert (names_on("fallback", nodes), names_on("reference", nodes)) == (["left/gate"], ["right/gate"])
    assert [node["name"] for node in nodes if node["reasons"]] == ["left/gate", "right/gate"]


def test_a_saved_placement_puts_every_node_back(tmp_path):
    nodes = placed({"nodes": [{"name": "left/*", "engine": "reference"}]})
    (tmp_path / "placement.json").write_text(json.dumps(write_rules(nodes)))
    again = placed(tmp_path / "placement.json", "reference")
    assert (
        [node["engine"] for node in again]
        == [node["engine"] for node in nodes]
        == ["reference"] * 4 + ["cpu"] * 3
    )


@pytest.mark.parametrize(
    ("placement", "words"),
    [
        ({"Tanh": "cpu"}, "expected a path or a dict such as"),
        ({"nodes": [{"engine": "cpu"}]}, "an op or a name"),
        ({"nodes": [{"op": "Tanh", "engine": "abacus"}]}, "abacus"),
        ({"nodes": [{"op": "Tahn", "engine": "cpu"}]}, "no node has op 'Tahn'"),
        ("absent.json", "absent.json"),
        (__file__, "as JSON"),
    ],
)
def test_a_wrong_placement_is_refused_with_its_cause(placement, words):
    with pytest.raises(recurro.InputError, match=words):
        placed(placement)


def test_a_recurrent_node_never_goes_to_the_fallback():
    with pytest.raises(recurro.UnsupportedError, match="LSTM"):
        recurro.compile(Layer("LSTM").model(), placement={"nodes": [{"op": "LSTM", "engine": "fallback"}]})


def test_independent_nodes_of_one_engine_share_a_segment_that_keeps_its_own_weights():
    graph = import_model(MODEL).graph
    pieces = partition(
        graph, "cpu", {node: "reference" for node in graph.nodes if node.name.endswith("gate")}
    )
    assert [piece.place for piece in pieces] == ["cpu", "reference", "cpu"]
    assert [[x.name for x in piece.graph.inputs] for piece in pieces] == [["x"], ["a", "e"], ["b", "f"]]


@pytest.mark.parametrize(("default", "other"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_light_work_between_two_nodes_of_the_other_side_joins_them(default, other):
    graph = import_model(MODEL).graph
    places = {node: other for node in graph.nodes if node.op == "tanh"}
    assert {node.name: place for node, place in eliminate_transfers(graph, default, places, ()).items()} == {
        "left/flip[0]": other
    }
    assert eliminate_transfers(graph, default, places, graph.nodes) == {}
