"""What is dropped is freed at once: recurro makes no reference cycles, and never runs the collector."""

import gc
import pickle
import weakref
from contextlib import suppress

import numpy as np
import pytest

import recurro
from recurro.ir.graph import IRGraph, Node, Value
from support import float_models
from support.float_models import normal
from support.garbage import cyclic_garbage
from support.graphs import parse_model
from support.layers import Layer

LAYER = Layer("LSTM", optional=("B", "sequence_lens"))
FRAMES = {"x": normal(3, 2, 12)}
#: It is cut into segments, and the host drives its loop.
SIZED_BY_DATA = """g (float[N] x) => (float[] y) {
    y = Loop(two, "", x) <body = b (int64 t, bool on, float[] h) => (bool still, float[] next) {
        still = Identity(on)
        at = NonZero(h)
        cast = Cast <to = 1> (at)
        next = Reshape(cast, flat)
    }>
}"""


def run_a_layer(device):
    model = recurro.compile(LAYER.model(), device=device)
    for steps in (3, 4):
        model.run(LAYER.feeds(steps, 2))
    str(model.explain())


def run_loops_and_convolutions(device):
    for model in (float_models.loop(), float_models.products()):
        recurro.compile(model, device=device).run({"X": normal(6, 3, 12)})


def run_segments(device):
    recurro.compile(parse_model(SIZED_BY_DATA, {"two": 2, "flat": [-1]}), device=device).run({"x": normal(4)})


def run_quantized_weights(device):
    text = "g (float[2, 8] x) => (float[2, 4] y) {w = DequantizeLinear(codes, scale) y = MatMul(x, w)}"
    stored = {"codes": np.ones((8, 4), np.int8), "scale": np.float32(0.5)}
    recurro.compile(parse_model(text, stored), device=device).run({"x": normal(2, 8)})


def refuse_feeds(device):
    model = recurro.compile(float_models.frame(), device=device)
    for shapes in ([(2, 12), (3, 16)], [(2, 11), (2, 16)]):
        with suppress(recurro.InputError):
            model.run(dict(zip("xh", (normal(*shape) for shape in shapes), strict=True)))


def run_a_copy(device):
    model = recurro.compile(LAYER.model(), device=device)
    model.run(LAYER.feeds(3, 2))
    pickle.loads(pickle.dumps(model)).run(LAYER.feeds(3, 2))


def push_to_a_stream(device):
    stream = recurro.compile(float_models.frame(), device=device).stream({"h_next": "h"})
    stream.push({"x": FRAMES["x"][0]})
    stream.push_many(FRAMES)


def push_to_a_pool(device):
    pool = recurro.compile(float_models.frame(), device=device).pool(4, {"h_next": "h"})
    pool.push([pool.open() for _ in range(3)], FRAMES)


def guess_the_shape_of_a_state(device):
    """No feed names the state's open dim, and the first guess at it is wrong. For 5 columns all are."""
    text = "g (float[B, C] x, float[N, 2] h) => (float[B, 2] y, float[N, 2] n) {n = Add(x, h) y = Neg(n)}"
    model = recurro.compile(parse_model(text), device=device)
    for push in (
        lambda x: model.stream({"n": "h"}).push({"x": x[0]}),
        lambda x: model.stream({"n": "h"}).push_many({"x": x}),
        lambda x: (pool := model.pool(1, {"n": "h"})).push([pool.open()], {"x": x}),
    ):
        assert push(normal(1, 3, 2))["y"].shape[-2:] == (3, 2)
        with suppress(recurro.InputError):
            push(normal(1, 3, 5))
            pytest.fail("the frame was taken")


def execute_a_graph(device):
    g = recurro.Graph()
    g.output(g.relu(g.conv(g.tensor(uid=1, dims=(1, 3, 4, 4)), g.constant(normal(2, 3, 3, 3)))), uid=2)
    g.build(device=device).execute({1: normal(1, 3, 4, 4), 2: np.empty((1, 2, 2, 2), np.float32)})


def train_a_layer(device):
    rnn = recurro.RNN("gru", 3, 5, device=device)
    packed, x = rnn.pack({w.name: normal(*w.shape) for w in rnn.weight_specs}), normal(4, 2, 3)
    workspace = np.empty(rnn.workspace_size(4, 2), np.uint8)
    y, _ = rnn.forward(packed, x, None, workspace=workspace)
    rnn.backward(packed, x, None, y, y, None, workspace=workspace)


@pytest.mark.parametrize(
    "use",
    [
        run_a_layer,
        run_loops_and_convolutions,
        run_segments,
        run_quantized_weights,
        refuse_feeds,
        run_a_copy,
        push_to_a_stream,
        push_to_a_pool,
        guess_the_shape_of_a_state,
        execute_a_graph,
        train_a_layer,
    ],
)
@pytest.mark.sampled
def test_nothing_is_left_for_the_collector(use, any_device):
    assert not cyclic_garbage(lambda: use(any_device))


def test_a_session_leaves_nothing_for_the_collector():
    model = LAYER.model().SerializeToString()
    assert not cyclic_garbage(lambda: recurro.InferenceSession(model).run(None, LAYER.feeds(3, 2)))


def test_quantizing_leaves_nothing_for_the_collector():
    feeds = [{"X": normal(6, 3, 12)}]
    assert not cyclic_garbage(lambda: recurro.quantize(float_models.scan(), feeds, verbose=False))


def test_the_disk_cache_and_plans_leave_nothing_for_the_collector(cache, tmp_path):
    def use():
        for _ in range(2):
            (model := recurro.compile(path)).run(LAYER.feeds(3, 2))
        model.save(tmp_path / "m.plan")
        recurro.load(tmp_path / "m.plan", trusted=True).run(LAYER.feeds(3, 2))

    (path := tmp_path / "m.onnx").write_bytes(LAYER.model().SerializeToString())
    assert not cyclic_garbage(use)


@pytest.mark.parametrize("name", ["silero-vad", "dtln-1", "fastenhancer-t"])
@pytest.mark.sampled
def test_a_real_model_leaves_nothing_for_the_collector(name, shared, any_device):
    folder = shared / "models" / name
    feeds = dict(np.load(folder / "inputs.npz"))
    assert not cyclic_garbage(
        lambda: recurro.compile(folder / "model.onnx", device=any_device).prepare(feeds)
    )


def test_no_node_outlives_its_model_and_the_collector_is_never_run():
    def nodes():
        return sum(type(x) is Node for x in gc.get_objects())

    def use():
        gc.callbacks.append(lambda *_: collections.append(1))
        try:
            run_a_layer("cpu")
            push_to_a_stream("cpu")
        finally:
            gc.callbacks.pop()
        assert nodes() == before

    gc.collect()
    before, collections = nodes(), []
    cyclic_garbage(use)
    assert not collections


def test_a_long_chain_of_nodes_is_freed_without_recursion():
    nodes = [Node("constant", (), (Value(),))]
    for _ in range(100_000):
        nodes.append(Node("neg", nodes[-1].outputs, (Value(),)))
    graph, first = IRGraph((), tuple(nodes), nodes[-1].outputs), weakref.ref(nodes[0])
    del nodes, graph
    assert first() is None
