"""Recurrences that are run together, interleaved or as a wavefront, give what they give apart."""

import numpy as np
import pytest

import recurro
from support.compare import assert_outputs_match, kernel_kinds
from support.graphs import parse_model
from support.layer_oracle import evaluate_layer
from support.layers import GATES, Layer, optional_operands


class Network:
    """Layers, each given as (op, direction, the name of its input). The output of layer n is named yn."""

    def __init__(self, hidden, *layers):
        self.hidden, self.layers, self.weights = hidden, layers, {"axis": np.array([1])}
        rng = np.random.default_rng(hidden)
        for n, (op, _, _) in enumerate(layers):
            for name in "WR":
                weight = rng.normal(size=(1, GATES[op] * hidden, hidden)) * hidden**-0.5
                self.weights[f"{name}{n}"] = weight.astype(np.float32)

    def model(self):
        nodes = (
            f'whole{n} = {op} <direction = "{direction}"> ({x}, W{n}, R{n}) y{n} = Squeeze(whole{n}, axis)'
            for n, (op, direction, x) in enumerate(self.layers)
        )
        outputs = ", ".join(f"float[T, N, H] y{n}" for n in range(len(self.layers)))
        return parse_model(f"g (float[T, N, H] x) => ({outputs}) {{ {' '.join(nodes)} }}", self.weights)

    def checked(self, sizes, threads=1):
        model = recurro.compile(self.model(), threads=threads, fallback=False)
        for steps, batch in sizes:
            x = np.random.default_rng(steps).normal(size=(steps, batch, self.hidden)).astype(np.float32)
            known = {"x": x}
            for n, (op, direction, source) in enumerate(self.layers):
                operands = {"X": known[source], "W": self.weights[f"W{n}"], "R": self.weights[f"R{n}"]}
                known[f"y{n}"] = evaluate_layer(op, {"direction": direction}, operands)["Y"][:, 0]
            want = {name: y.astype(np.float32) for name, y in known.items() if name != "x"}
            assert_outputs_match(model.run({"x": x}), want)
        return model


@pytest.mark.parametrize("op", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize(("hidden", "batch"), [(1, 1), (3, 2), (8, 1)])
def test_the_directions_of_a_small_layer_are_interleaved(op, hidden, batch):
    layer = Layer(op, 5, hidden, {"direction": "bidirectional"}, optional_operands(op))
    model = recurro.compile(layer.model(), fallback=False)
    for steps in (7, 2, 200):
        feeds = layer.feeds(steps, batch)
        assert_outputs_match(model.run(feeds), layer.expected(feeds))


def test_small_layers_share_a_kernel_only_if_neither_needs_the_other():
    layers = [
        ("GRU", "forward", "x"),
        ("RNN", "forward", "y0"),
        ("LSTM", "reverse", "x"),
        ("GRU", "reverse", "y2"),
    ]
    model = Network(4, *layers).checked([(9, 1), (120, 1)])
    assert kernel_kinds(model).count("recurrence") == 2


@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.parametrize(("threads", "batch"), [(2, 1), (3, 1)])
def test_stacked_layers_run_as_a_wavefront(direction, threads, batch, set_costs):
    set_costs(wavefront_slowdown=0.1)
    network = Network(40, ("LSTM", direction, "x"), ("LSTM", direction, "y0"), ("LSTM", direction, "y1"))
    model = network.checked([(600, batch), (5, batch), (13, batch), (701, batch)], threads)
    assert f"{threads} layers with a thread each" in str(model.explain())


def test_a_layer_of_a_stack_may_write_into_rows_of_an_open_width(set_costs):
    set_costs(wavefront_slowdown=0.1)
    text = """g (float[600, 1, 40] x, float[600, 1, N] z) => (float[] joined, float[] y1) {
        whole = RNN(x, W0, R0) y0 = Squeeze(whole, axis) y1 = RNN(y0, W1, R1)
        joined = Concat <axis = 2> (y0, z)
    }"""
    weights = Network(40, ("RNN", "forward", "x"), ("RNN", "forward", "y0")).weights
    model = recurro.compile(parse_model(text, weights), threads=2, fallback=False)
    x = np.random.default_rng(0).normal(size=(600, 1, 40)).astype(np.float32)
    y0 = evaluate_layer("RNN", {}, {"X": x, "W": weights["W0"], "R": weights["R0"]})["Y"][:, 0]
    y1 = evaluate_layer("RNN", {}, {"X": y0, "W": weights["W1"], "R": weights["R1"]})["Y"]
    for width in (5, 7, 9):
        z = x[..., :width]
        want = {"joined": np.concatenate([y0, z], 2).astype(np.float32), "y1": y1.astype(np.float32)}
        assert_outputs_match(model.run({"x": x, "z": z}), want)


def test_a_layer_that_runs_the_other_way_waits_for_the_one_below(set_costs):
    set_costs(wavefront_slowdown=0.1)
    model = Network(40, ("LSTM", "forward", "x"), ("LSTM", "reverse", "y0")).checked([(600, 1)], threads=2)
    assert "a thread each" not in str(model.explain())


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_layers_with_the_batch_first_run_as_a_wavefront(direction, set_costs):
    set_costs(wavefront_slowdown=0.1)
    attributes = {"direction": direction, "layout": 1}
    text = f"""g (float[3, 601, 40] x) => (float[] y0, float[] y1) {{
        whole = GRU <direction = "{direction}", layout = 1> (x, W0, R0) y0 = Squeeze(whole, axis)
        y1 = GRU <direction = "{direction}", layout = 1> (y0, W1, R1)
    }}"""
    weights = Network(40, ("GRU", direction, "x"), ("GRU", direction, "y0")).weights | {"axis": np.array([2])}
    model = recurro.compile(parse_model(text, weights), threads=2, fallback=False)
    x = np.random.default_rng(0).normal(size=(3, 601, 40)).astype(np.float32)
    y0 = evaluate_layer("GRU", attributes, {"X": x, "W": weights["W0"], "R": weights["R0"]})["Y"][:, :, 0]
    y1 = evaluate_layer("GRU", attributes, {"X": y0, "W": weights["W1"], "R": weights["R1"]})["Y"]
    for _ in range(5):
        assert_outputs_match(model.run({"x": x}), {"y0": y0.astype(np.float32), "y1": y1.astype(np.float32)})
    assert "2 layers with a thread each" in str(model.explain())
