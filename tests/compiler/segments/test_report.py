"""`explain` opens with a true summary, stays short and narrow, and leaves nothing out on request."""

import numpy as np
import pytest

import recurro
from support.graphs import parse_model
from support.layers import Layer


def chain(count, name="n"):
    """That many products, each followed by a node that is folded."""
    steps = (f"a{n} = MatMul(x{n}, w{n}) x{n + 1} = Identity(a{n})" for n in range(count))
    text = f"g (float[2, 8] x0) => (float[2, 8] y) {{ {' '.join(steps)} y = Neg(x{count}) }}"
    model = parse_model(text, {f"w{n}": np.eye(8, dtype=np.float32)[::-1] * (n + 1) for n in range(count)})
    for n, node in enumerate(model.graph.node):
        node.name = f"{name}{node.op_type}{n}"
    return recurro.compile(model).explain()


def test_it_opens_with_the_engines_the_recurrences_and_what_was_turned_away():
    assert str(chain(2)).splitlines()[:4] == [
        "engines: cpu runs 3 nodes in 2 kernels; 2 nodes folded away",
        "recurrences: none",
        "turned away: nothing",
        "",
    ]


def test_a_kernel_that_finishes_the_layer_below_is_named_for_its_own():
    text = """g (float[1, 1, 8] x) => (float[1, 1, 8] y) {
        ys, h = RNN <hidden_size = 8> (x, w, w)
        zs, y = RNN <hidden_size = 8> (h, w, w)
    }"""
    model = parse_model(text, {"w": np.full((1, 8, 8), 0.1, np.float32)})
    for node, name in zip(model.graph.node, "ab", strict=True):
        node.name = name
    assert [x.name for x in recurro.compile(model).explain().recurrences] == ["a", "b"]


def test_folded_nodes_are_listed_only_on_request():
    report = chain(2)
    assert "Identity" not in str(report) and "nIdentity1" in report.text(full=True)
    assert report.to_dict()["engines"] == {"cpu": 3, "folded": 2} and len(report.to_dict()["nodes"]) == 5


def test_a_large_model_has_a_short_report():
    report = chain(40)
    assert len(str(report).splitlines()) < 10
    assert "not listed: 40 kernels, 41 nodes, 40 folded nodes" in str(report)
    assert all(x.name in report.text(full=True) for x in (*report.kernels, *report.nodes))


def test_long_names_are_wrapped_within_120_columns():
    assert max(map(len, chain(2, name="block/" * 60).text(full=True).splitlines())) <= 120


@pytest.mark.filterwarnings("ignore:.*onnx.reference")
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, ""),
        ({"device": "reference"}, "it runs on the reference engine"),
        (
            {"placement": {"nodes": [{"op": "GRU", "engine": "reference"}]}},
            "the placement sends it to reference",
        ),
    ],
)
def test_a_recurrence_is_fused_only_on_a_native_engine(options, reason):
    layer = Layer("GRU", 5, 6)
    model = recurro.compile(layer.model(), **options)
    model.prepare(layer.feeds(steps=4, batch=2))
    (entry,) = model.explain().recurrences
    assert (entry.name, entry.fused, entry.reason) == ("layer", not reason, reason)
    assert (f") because {reason}" in str(model.explain())) == bool(reason)


@pytest.mark.filterwarnings("ignore:.*onnx.reference")
def test_nodes_that_are_turned_away_for_one_reason_share_a_line():
    text = "g (float[3, 3] x, float[3, 3] z) => (float a, float b) { a = Det(x) b = Det(z) }"
    lines = recurro.compile(parse_model(text)).explain().summary()
    assert len(lines) == 3 and lines[2].startswith("turned away: a, b (Det) to fallback: ")


def test_a_built_graph_has_the_same_report():
    g = recurro.Graph()
    g.output(g.cumsum(g.tensor(uid=1, dims=(40, 8)), g.constant(np.array(0)), name="running"), uid=2)
    assert "recurrences: 1 of 1 fused: running" in str(g.build().explain())
