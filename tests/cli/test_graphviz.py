"""`explain -o FILE.dot` has each kernel once, with its nodes, its engine's colour and the edges between."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from recurro.cli.graphviz import COLOURS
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
HOSTILE = '"] n9 [\\N&lt;é\x00'


def drawn(command, model, *flags):
    onnx.save(model, "net.onnx")
    done = command("explain", "net.onnx", "-o", "graph.dot", "--json", *flags)
    assert done.status == 0, done.err
    return Path("graph.dot").read_text(encoding="utf-8"), json.loads(done.out)


def named(name):
    model = parse_model("g (float[3] x) => (float[3] y) { y = Neg(x) }")
    model.graph.node[0].name = name
    return model


def test_nodes_are_grouped_by_kernel_and_coloured_by_engine(command):
    graph, _ = drawn(command, parse_model(MODEL, {"one": 1}))
    assert re.search(rf'{COLOURS["cpu"]}", label="product, gate\\ncontraction\d on cpu: M=4 N=4 K=4', graph)
    assert re.search(rf'{COLOURS["fallback"]}", label="d\\n.*tooltip=.*no builder for Det', graph)


def test_edges_pass_through_folded_nodes_but_not_through_an_arm_that_is_not_taken(command):
    graph, _ = drawn(command, parse_model(MODEL, {"one": 1}))
    titles = dict(re.findall(r'(n\d+) \[.*?label="([\w, ]+)', graph))
    edges = {(titles[a], titles[b]) for a, b in re.findall(r"(n\d+) -> (n\d+)", graph)}
    first = "product, gate"
    assert edges == {("x", first), (first, "d"), ("d", "d"), (first, "t"), ("t", "y")}


@pytest.mark.parametrize("seed", range(4))
def test_each_kernel_of_a_random_model_is_in_one_box(command, seed):
    model, calls = random_model(seed)
    np.savez("in.npz", **calls[0])
    graph, report = drawn(command, model, "--inputs", "in.npz")
    labels = "\n".join(re.findall(r'label="(.*?)", tooltip', graph)).replace("\\n", "\n")
    assert sorted(re.findall(r"(?m)^(\S+) on ", labels)) == sorted(x["name"] for x in report["kernels"])


def test_a_name_stays_inside_its_quotes(command):
    graph, _ = drawn(command, named(HOSTILE))
    assert r'label="\"] n9 [\\N&amp;lt;é\\x00\nmap0' in graph


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
@pytest.mark.parametrize("name", [HOSTILE, "\\" * 20_000])
def test_graphviz_shows_a_name_as_it_is(command, name):
    drawn(command, named(name))
    svg = ElementTree.fromstring(subprocess.check_output(["dot", "-Tsvg", "graph.dot"]))
    assert name.replace("\0", "\\x00")[:120] in [x.text for x in svg.findall(".//{*}text")]
