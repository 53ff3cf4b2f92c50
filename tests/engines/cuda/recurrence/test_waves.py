"""Sequences go in chunks, beside their projections and the other layers of their stack."""

import numpy as np
import pytest
from onnx import compose, helper, numpy_helper

import recurro
from recurro.engines.cuda.recurrence import choice, jobs
from support.compare import assert_outputs_match
from support.layers import Layer, optional_operands


@pytest.fixture
def tiny_chunks(monkeypatch):
    monkeypatch.setattr(choice, "_CHUNK_LENGTHS", (3,))
    monkeypatch.setattr(choice, "_GAIN", 1e6)


def check(model, feeds, want):
    """The first call is launched piece by piece, and the second is a graph."""
    for _ in range(2):
        assert_outputs_match(model.run(feeds), want)
    return str(model.explain())


@pytest.mark.parametrize("scratch", [1 << 30, 60_000], ids=["whole", "ring"])
def test_a_layer_in_chunks_is_right_at_every_length(scratch, gpu, tiny_chunks, monkeypatch):
    monkeypatch.setattr(jobs, "SCRATCH_BYTES", scratch)
    layer = Layer("LSTM", 5, 48, {"direction": "bidirectional"}, optional_operands("LSTM"), fed=("W", "R"))
    model = recurro.compile(layer.model(), device="cuda", shapes={"X": ("T", 4, 5)})
    for steps in (20, 2, 6):
        feeds = layer.feeds(steps, 4)
        assert "in chunks of 3 steps" in check(model, feeds, layer.expected(feeds))


def stack_of(layers):
    """Each takes the last one's Y. Only the last Y and every final h are outputs."""
    graphs = [compose.add_prefix_graph(layer.model().graph, f"{n}.") for n, layer in enumerate(layers)]
    axis = numpy_helper.from_array(np.array([2 if layers[0].batch_first else 1]), "axis")
    nodes = list(graphs[0].node)
    for n, graph in enumerate(graphs[1:]):
        nodes += [helper.make_node("Squeeze", [f"{n}.Y", "axis"], [f"{n + 1}.X"]), *graph.node]
    outputs = [graphs[-1].output[0], *(graph.output[1] for graph in graphs)]
    stored = [axis, *(x for graph in graphs for x in graph.initializer)]
    graph = helper.make_graph(nodes, "stack", graphs[0].input, outputs, stored)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def check_stack(layers, steps, batch):
    x = first = layers[0].feeds(steps, batch)["X"]
    finals = {}
    for n, layer in enumerate(layers):
        outputs = layer.expected({"X": x})
        x, finals[f"{n}.Y_h"] = outputs["Y"].squeeze(2 if layer.batch_first else 1), outputs["Y_h"]
    model = recurro.compile(stack_of(layers), device="cuda", fallback=False)
    return check(model, {"0.X": first}, {f"{len(layers) - 1}.Y": outputs["Y"], **finals})


@pytest.mark.parametrize(
    ("attributes", "dtype"), [({}, "float16"), ({"direction": "reverse", "layout": 1}, "float32")]
)
def test_stacked_layers_run_as_a_wavefront(attributes, dtype, gpu, tiny_chunks):
    layers = [Layer(op, 16, 16, attributes, dtype=dtype) for op in ("LSTM", "GRU", "RNN")]
    assert "the rest of 3 layers" in check_stack(layers, steps=14, batch=3)


def test_a_layer_that_runs_the_other_way_waits_for_the_whole_of_the_last(gpu, tiny_chunks):
    layers = [Layer("RNN", 16, 16, {"direction": direction}) for direction in ("forward", "reverse")]
    assert "the rest of" not in check_stack(layers, steps=14, batch=3)


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [128, 384])
def test_a_long_stack_is_a_wavefront_by_the_cost_model_s_own_choice(hidden):
    layers = [Layer("LSTM", hidden, hidden, dtype="float16", seed=seed) for seed in range(3)]
    assert "the rest of 3 layers" in check_stack(layers, steps=700, batch=4)
