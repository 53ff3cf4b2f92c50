"""A saved graph opens for ever, and a damaged one is refused."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest

from recurro import Graph, PlanError
from recurro.plan import container
from recurro.plan.tables import decode, encode
from support.graph_ops import fields_of

SAVED = Path(__file__).with_name("graph-v1.bin")
MODEL = """
<ir_version: 10, opset_import: ["": 21]>
shift (float[N, 2] x) => (float[N, 2] y) <float[2] by = {1, -1}> { y = Add(x, by) }
"""


def example():
    """The graph in the saved file. It has a field of every kind."""
    g = Graph("saved", "float32", "float64", "float64")
    x = g.tensor(1, ("T", 2, 2), name="x", ragged_offsets=g.tensor(2, (3,), dtype="int64"))

    def body(x, total):
        total = g.add(total, g.leaky_relu(x, alpha=0.5, compute_dtype="float32"))
        return g.mul(total, 2), total

    _, total = g.scan(body, x, g.constant(np.zeros((2, 2), np.float16), name="zeros"), reverse=True)
    y = g.call(onnx.parser.parse_model(MODEL), {"x": total})["y"]
    g.output(y, 3, (2, 2), (1, 2), name="y", dtype="float16")
    return g


def test_a_graph_of_format_version_1_opens_and_runs(device):
    g, y = Graph.from_bytes(SAVED.read_bytes()), np.empty(4, np.float16)
    x = np.array([[1, -2], [3, 4], [-6, 5]], np.float32)
    g.build(device).execute({1: x, 2: np.array([0, 4, 6]), 3: y})
    assert y.tolist() == [5, -2, 2, 4]
    assert (g.name, g.intermediate_dtype, [node.op for node in g.nodes]) == (
        "saved",
        np.float64,
        ["masked_scan", "call"],
    )


def test_scans_and_calls_survive_and_a_graph_pickles():
    g = example()
    again = pickle.loads(pickle.dumps(g))
    assert fields_of(again) == fields_of(g) and again.to_bytes() == g.to_bytes()


def test_a_flipped_bit_or_a_cut_is_refused():
    data, rng = SAVED.read_bytes(), np.random.default_rng(0)
    for bit in rng.integers(8 * len(data), size=300):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        for damaged in (flipped, data[: bit // 8]):
            with pytest.raises(PlanError, match="cannot read the graph"):
                Graph.from_bytes(damaged)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r["main"]["nodes"].reverse(), "nothing before it defines"),
        (lambda r: r["main"]["outputs"].append(99), "tensor 99"),
        (lambda r: r["main"]["nodes"][0].pop("body"), "no node like"),
        (lambda r: r["main"]["nodes"][0]["body"]["inputs"].pop(), "its body does not match"),
        (lambda r: r["main"]["nodes"][1]["feeds"].clear(), "no node like"),
        (lambda r: r["tensors"][0].update(dtype="float7"), "unknown dtype"),
        (lambda r: r["tensors"][1].update(uid=2), "not unique"),
    ],
)
def test_a_malformed_graph_with_a_right_checksum_is_refused(change, message):
    opened = container.from_bytes(SAVED.read_bytes(), container.Kind.GRAPH)
    record, writer = decode("DescribedGraph", opened.root), container.SectionWriter(container.Kind.GRAPH)
    for section in opened._sections:
        writer.add(np.frombuffer(section, np.uint8))
    change(record)
    with pytest.raises(PlanError, match=message):
        Graph.from_bytes(writer.to_bytes(encode("DescribedGraph", record)))
