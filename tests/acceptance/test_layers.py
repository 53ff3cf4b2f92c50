"""RNN, LSTM and GRU agree with an independent oracle, whatever their attributes, dtypes and sizes."""

import numpy as np
import pytest

import recurro
from support.compare import assert_outputs_match, kernel_kinds
from support.layer_oracle import ACTIVATIONS
from support.layers import Layer, optional_operands
from support.random_layers import random_layer, random_sizes

OPS = ("LSTM", "GRU", "RNN")
SEEDS = range(48)


def assert_layer_is_right(layer, device, sizes):
    """Runs every (steps, batch) through one compiled model, and returns the model."""
    model = recurro.compile(layer.model(), device=device, fallback=False)
    for run, (steps, batch) in enumerate(sizes):
        feeds = layer.feeds(steps, batch, seed=run)
        assert_outputs_match(model.run(feeds), layer.expected(feeds))
    return model


def test_the_random_layers_cover_every_attribute_and_activation():
    layers = [random_layer(seed) for seed in SEEDS]
    used = {name.lower() for layer in layers for name in layer.attributes.get("activations", ())}
    assert used == set(ACTIVATIONS)
    assert {key for layer in layers for key in layer.attributes} == {
        *("direction", "layout", "clip", "input_forget", "linear_before_reset"),
        *("activations", "activation_alpha", "activation_beta"),
    }
    assert len({(layer.op, layer.dtype) for layer in layers}) == 9
    assert {name for layer in layers for name in layer.fed} == {"W", "R", "B", "P"}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sampled
def test_a_random_layer_agrees_with_the_oracle(seed, device):
    assert_layer_is_right(random_layer(seed), device, random_sizes(seed))


@pytest.mark.parametrize("op", OPS)
def test_one_compiled_layer_serves_every_length_and_batch(op, device):
    layer = Layer(op, 11, 19, {"direction": "bidirectional"}, optional_operands(op))
    sizes = [
        (3, 2),
        (5, 2),
        (4, 7),
        (1, 1),
        (1, 6),
        (9, 1),
        (0, 3),
        (3, 0),
        (0, 0),
        (131, 3),
        (2, 37),
        (3, 2),
    ]
    assert_layer_is_right(layer, device, sizes)


@pytest.mark.parametrize("op", OPS)
def test_a_layer_is_one_recurrence_kernel(op, native_device):
    layer = Layer(op, 24, 72, optional=("B", "initial_h"))
    assert kernel_kinds(assert_layer_is_right(layer, native_device, [(6, 5)])).count("recurrence") == 1


@pytest.mark.parametrize("op", OPS)
def test_a_nan_stays_in_its_own_row_even_through_clip(op, device):
    layer = Layer(op, attributes={"clip": 0.5})
    feeds = layer.feeds(steps=4, batch=3)
    feeds["X"][1, 1, 2] = np.nan
    got = recurro.compile(layer.model(), device=device).run(feeds)
    assert np.isnan(got["Y_h"][0]).all(axis=1).tolist() == [False, True, False]
    assert_outputs_match(got, layer.expected(feeds))


@pytest.mark.parametrize("op", OPS)
def test_huge_inputs_saturate_the_gates(op, device):
    layer = Layer(op, input_size=1)
    feeds = {"X": layer.feeds(steps=4, batch=3)["X"] * np.float32(1e30)}
    assert_outputs_match(recurro.compile(layer.model(), device=device).run(feeds), layer.expected(feeds))


def test_fed_weights_are_read_again_at_every_run(device):
    layer = Layer("LSTM", fed=("W", "R", "B"))
    model = recurro.compile(layer.model(), device=device)
    feeds = layer.feeds(steps=3, batch=2)
    model.run(feeds)
    feeds["R"] *= -1
    assert_outputs_match(model.run(feeds), layer.expected(feeds))


@pytest.mark.parametrize("length", [-1, 5])
def test_a_length_outside_the_sequence_is_refused_and_leaves_the_model_usable(length, device):
    layer = Layer("GRU", optional=("B", "sequence_lens"))
    model = recurro.compile(layer.model(), device=device)
    feeds = layer.feeds(steps=4, batch=3)
    with pytest.raises(recurro.InputError, match="sequence_lens"):
        model.run(feeds | {"sequence_lens": np.array([2, length, 4], np.int32)})
    assert_outputs_match(model.run(feeds), layer.expected(feeds))
