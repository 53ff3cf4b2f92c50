"""`explain -o` draws each kernel once, with its nodes, its engine's colour and the edges between them."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import recurro
from recurro.api import inspection
from support.graphs import parse_model
from support.stress.onnx_graphs import random_model

MODEL = """g (float[4, 4] x, int64 mode) => (float[] y, float[] d) {
    product = MatMul(x, x)
    gate = Tanh(product)
    d = Det(gate)
    picks = Equal(mode, one)
    y = If(picks) <then_branch = a () => (float[] t) { t = MatMul(gate, gate) },
                   else_branch = b () => (float[] e) { e = Concat <axis = 0> (x, x) }>
}"""


def drawn(command, model, *flags):
    onnx.save(model, "net.onnx")
    done = command("explain", "net.onnx", "-o", "graph.html", "--json", *flags)
    assert done.status == 0, done.err
    page = Path("graph.html").read_text(encoding="utf-8")
    return page, ElementTree.fromstring(re.search(r"(?s)<svg.*</svg>", page)[0]), json.loads(done.out)


def test_nodes_are_grouped_by_kernel_and_coloured_by_engine(command):
    page, svg, _ = drawn(command, parse_model(MODEL, {"one": 1}))
    boxes = {
        tuple(text.text for text in g.findall("text") if not text.get("class")): g for g in svg.iter("g")
    }
    assert boxes["MatMul product", "Tanh gate"].get("class") == "contraction cpu"
    assert "fallback" in boxes[("Det d",)].get("class")
    assert "no builder for Det" in boxes[("Det d",)].find("title").text
    assert len(set(re.findall(r"\.(?:cpu|fallback) rect \{ fill: (#\w+)", page))) == 2


@pytest.mark.filterwarnings("ignore:.*onnx.reference")
def test_edges_pass_through_folded_nodes_but_not_through_an_arm_that_is_not_taken():
    model = recurro.compile(parse_model(MODEL, {"one": 1}))
    model.run({"x": np.eye(4, dtype=np.float32), "mode": np.array(1)})
    flow = inspection.flow(model)

    def title(group):
        return group.nodes[-1].op if group.nodes else group.name

    edges = {(title(source), title(group)) for group in flow.work + flow.outputs for source in group.sources}
    assert edges == {("x", "Tanh"), ("Tanh", "Det"), ("Det", "d"), ("Tanh", "MatMul"), ("MatMul", "y")}


@pytest.mark.parametrize("seed", range(8))
def test_each_kernel_of_a_random_model_is_drawn_once_and_no_boxes_overlap(command, seed):
    model, calls = random_model(seed)
    np.savez("in.npz", **calls[0])
    _, svg, report = drawn(command, model, "--inputs", "in.npz")
    headings = [x.text.partition(":")[0] for x in svg.iter("text") if x.get("class") and ":" in x.text]
    assert sorted(headings) == sorted(kernel["name"] for kernel in report["kernels"])
    corners = np.array([re.findall(r"-?\d+", g.get("transform")) for g in svg.iter("g")], int)
    ends = corners + np.array([(x.get("width"), x.get("height")) for x in svg.iter("rect")], int)
    overlaps = ((corners[:, None] < ends) & (ends[:, None] > corners)).all(-1)
    np.testing.assert_array_equal(overlaps, np.eye(len(corners), dtype=bool))


def test_a_name_stays_text(command):
    model = parse_model("g (float[3] x) => (float[3] y) { y = Neg(x) }")
    model.graph.node[0].name = '"><script>&é\x00'
    page, svg, _ = drawn(command, model)
    assert "<script" not in page
    assert 'Neg "><script>&é\\x00' in [text.text for text in svg.iter("text")]


def test_another_kind_of_file_is_not_overwritten(command):
    done = command("explain", "layer.onnx", "-o", "feeds.npz")
    assert done.status == 2 and "ends in .html" in done.err
    assert "X" in np.load("feeds.npz")
