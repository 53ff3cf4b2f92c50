"""The layer primitive's results and gradients, against autograd in float64."""

import random

import numpy as np
import pytest

import recurro
from recurro.api.rnn.workspace import RowLayout
from support.rnn_calls import Call, leaves, torch


def random_options(seed):
    choose, chance = (rng := random.Random(seed)).choice, lambda share: rng.random() < share
    cell, direction = ["lstm", "gru", "rnn", "augru"][seed % 4], choose(["l2r", "r2l", "bi_concat", "bi_sum"])
    options = {"cell": cell, "direction": direction, "layers": choose([1, 1, 2]), "bias": chance(0.7)}
    options |= {"input_size": choose([1, 5, 16]), "hidden_size": choose([1, 7, 16, 20])}
    options |= {
        "dtype": choose(["float32", "float32", "float16", "bfloat16"]),
        "recompute_gates": chance(0.3),
    }
    options |= {name: "float32" for name in ("bias_dtype", "cell_dtype", "gradient_dtype") if chance(0.4)}
    if "bi" in direction:
        options["stacking"] = choose(["merged", "towers"])
    if cell == "lstm":
        options |= {"peepholes": chance(0.5), "projection_size": choose([0, 3])}
    elif cell == "rnn":
        # In 16 bits a sum near 0 may land on the other side of a ReLU's kink.
        options["activation"] = choose(["tanh", "sigmoid", *["relu"] * (options["dtype"] == "float32")])
    else:
        options["linear_before_reset"] = chance(0.5)
    return options, {"steps": choose([1, 2, 6, 6]), "batch": choose([1, 3, 9]), "ragged": chance(0.5)}


def check(device, seed):
    options, sizes = random_options(seed)
    call = Call.of(recurro.RNN(**options, device=device), **sizes, seed=seed)
    call.assert_close(call.trained(), call.expected())


@pytest.mark.parametrize("seed", range(48))
@pytest.mark.sampled
def test_every_gradient_is_autograds_on_the_reference_engine(seed):
    check("reference", seed)


@pytest.mark.parametrize("seed", range(100, 116))
@pytest.mark.sampled
def test_every_gradient_is_autograds_in_generated_code(native_device, seed):
    check(native_device, seed)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_the_weights_of_a_torch_module_give_its_results_and_gradients(device, cell):
    torch.manual_seed(0)
    module = getattr(torch.nn, cell.upper())(6, 16, num_layers=2, bidirectional=True).double()
    rnn = recurro.RNN(cell, 6, 16, layers=2, direction="bi_concat", device=device)
    assert [(w.name, w.shape) for w in rnn.weight_specs] == [
        (k, v.shape) for k, v in module.named_parameters()
    ]
    call = Call.of(rnn)
    call.weights = {name: w.detach().float().numpy() for name, w in module.named_parameters()}
    call.state = call.dfinal = None
    x = torch.tensor(call.x, dtype=torch.float64, requires_grad=True)
    y, final = module(x)
    y.backward(torch.tensor(call.dy, dtype=torch.float64))
    results, (dx, _, grads) = call.trained()
    expected = [y, final, x.grad, [w.grad for w in module.parameters()]]
    call.assert_close((results, dx, grads), [t.detach().numpy() for t in leaves(expected)])


@pytest.mark.parametrize(
    ("device", "lengths"),
    [
        ("reference", [1, 1, 1, 1]),
        ("cpu", [2, 6, 1, 3]),
        pytest.param("cuda", [2, 6, 1, 3], marks=pytest.mark.gpu),
    ],
)
def test_a_batch_of_mostly_padding_is_trained_on_its_real_steps(device, lengths, monkeypatch):
    for name in ("_LEAST_WEIGHTS", "_LEAST_SAVED"):
        monkeypatch.setattr(f"recurro.api.rnn.unpadded.{name}", (0, 0))
    call = Call.of(recurro.RNN("gru", 5, 4, direction="bi_concat", device=device), steps=7, batch=4)
    call.lengths, rnn, workspace = np.array(lengths), call.rnn, call.workspace()
    for array in (call.x, call.dy):
        array[np.arange(7)[:, None] >= call.lengths] = np.nan
    packed, y = rnn.pack(call.weights), np.full_like(call.dy, np.nan)
    results = rnn.forward(packed, call.x, call.state, call.lengths, workspace, out=(y, None))
    assert workspace.view(np.int64)[1] == RowLayout.UNPADDED
    gradients = rnn.backward(packed, call.x, call.state, y, call.dy, call.dfinal, workspace.copy())
    call.assert_close((results, gradients), expected := call.expected())
    if device == "cuda":
        call.assert_close(rnn.forward(packed, call.x, call.state, call.lengths), expected[0])


def test_inference_gives_what_the_training_pass_does(device):
    call = Call.of(recurro.RNN("lstm", 5, 24, layers=2, peepholes=True, device=device), ragged=True)
    results = call.rnn.forward(call.rnn.pack(call.weights), call.x, call.state, call.lengths)
    call.assert_close(results, call.expected()[0])


def test_float64_is_computed_in_float64(device):
    call = Call.of(recurro.RNN("gru", 3, 9, dtype="float64", device=device))
    call.assert_close(call.trained(), call.expected())


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0)])
def test_an_empty_call_passes_the_states_gradient_through(device, steps, batch):
    call = Call.of(recurro.RNN("lstm", 3, 8, direction="bi_sum", device=device), steps, batch)
    call.assert_close(call.trained(), call.expected())


@pytest.mark.parametrize(
    ("cell", "scales"), [("lstm", (1, 0.5, 2, -1, 0.25)), ("gru", (0.5, -1, 2)), ("rnn", (-2,))]
)
def test_in_test_mode_small_integers_give_exact_results(device, cell, scales):
    call = Call.of(recurro.RNN(cell, 2, 3, test_scales=scales, device=device), steps=2, batch=2)
    for array in leaves((call.weights, call.x, call.state, call.dy, call.dfinal)):
        array[...] = np.clip(np.round(array * 1.5), -1, 1)
    for got, expected in zip(leaves(call.trained()), leaves(call.expected()), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("direction", ["l2r", "bi_concat"])
def test_recomputing_the_gates_at_least_halves_an_lstms_workspace(device, dtype, direction):
    options = {"layers": 2, "direction": direction, "dtype": dtype, "device": device}
    whole, small = (recurro.RNN("lstm", 32, 32, recompute_gates=flag, **options) for flag in (False, True))
    assert small.workspace_size(50, 8) <= whole.workspace_size(50, 8) / 2


def test_twenty_deterministic_runs_give_the_same_bits(native_device):
    call = Call.of(recurro.RNN("lstm", 64, 96, deterministic=True, device=native_device), steps=30, batch=20)
    assert len({b"".join(x.tobytes() for x in leaves(call.trained())) for _ in range(20)}) == 1


def test_long_sequences_and_many_batch_sizes_keep_their_gradients_right(native_device, monkeypatch):
    monkeypatch.setattr("recurro.compiler.training.trainable._FIXED_BATCHES", 1)
    rnn = recurro.RNN("gru", 33, 40, direction="bi_sum", device=native_device)
    for steps, batch in [(130, 9), (90, 13), (2, 11)]:
        call = Call.of(rnn, steps, batch)
        call.assert_close(call.trained(), call.expected())
