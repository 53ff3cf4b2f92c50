"""LSTM, GRU and RNN behave as torch.nn's."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence  # noqa: E402

import recurro.torch  # noqa: E402
from support.torch_cells import assert_all_close, doubles, with_gradients  # noqa: E402

KINDS = ["LSTM", "GRU", "RNN"]
THREADS = Path("/proc/self/task")
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")


def pair(kind, *sizes, **options):
    theirs = getattr(nn, kind)(*sizes, **options)
    ours = getattr(recurro.torch, kind)(*sizes, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def results(layer, call, inputs):
    torch.manual_seed(1)
    return with_gradients(call(layer), [inputs, list(layer.parameters())])


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled
def test_results_and_gradients_are_torchs_over_a_sweep_of_the_options(seed, native_device):
    rng, kind, form = random.Random(seed), KINDS[seed % 3], ["batch", "packed", "single", "packed"][seed // 3]
    torch.manual_seed(seed)
    options = {name: rng.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    options["num_layers"] = layers = rng.choice([1, 2])
    options |= [{"proj_size": 3 * (seed % 2)}, {}, {"nonlinearity": ["tanh", "relu"][seed % 2]}][seed % 3]
    ours, theirs = pair(kind, 4, 5, dtype=torch.float64, **options)
    steps, rows = rng.randint(3, 6), () if form == "single" else (3,)
    x = doubles(*rows, steps, 4) if options["batch_first"] else doubles(steps, *rows, 4)
    sizes = [options.get("proj_size") or 5, 5][: 1 + (kind == "LSTM")]
    states = [doubles(layers * (1 + options["bidirectional"]), *rows, n) for n in sizes if seed % 4]

    def call(layer):
        device = layer.weight_ih_l0.device
        given, state = x.to(device), tuple(part.to(device) for part in states)
        if form == "packed":
            lengths = [1, steps, 2] if seed < 6 else [steps, 2, 2]
            given = pack_padded_sequence(given, lengths, options["batch_first"], enforce_sorted=seed > 6)
        y, state = layer(given, state if state[1:] else state[0] if state else None)
        return [part for part in y if part is not None] if form == "packed" else y, state

    assert_all_close(results(ours.to(native_device), call, [x, states]), results(theirs, call, [x, states]))


@pytest.mark.parametrize(
    ("kind", "hidden", "options"),
    [
        ("LSTM", 32, {}),
        ("LSTM", 50, {"batch_first": True}),
        ("LSTM", 48, {"proj_size": 32}),
        ("GRU", 64, {"bidirectional": True}),
        ("RNN", 96, {"num_layers": 2}),
    ],
)
def test_wide_layers_sum_their_weights_gradients_by_split_k(kind, hidden, options):
    torch.manual_seed(0)
    ours, theirs = pair(kind, 37, hidden, dtype=torch.float64, **options)
    for steps in (61, 2):
        x = doubles(9, steps, 37) if options.get("batch_first") else doubles(steps, 9, 37)
        assert_all_close(*(results(layer, lambda layer, x=x: layer(x), x) for layer in (ours, theirs)))


def test_large_weights_serve_short_and_long_calls_and_a_nan_among_them_meets_a_state_of_zeros():
    torch.manual_seed(0)
    ours, theirs = pair("RNN", 131, 133, dtype=torch.float64, bidirectional=True)
    for steps in (3, 200, 1):
        x = doubles(steps, 3, 131)
        assert_all_close(*(results(layer, lambda layer, x=x: layer(x), x) for layer in (ours, theirs)))
    ours.weight_hh_l0.data[5, 7] = theirs.weight_hh_l0.data[5, 7] = torch.nan
    assert ours(x)[0].isnan().equal(theirs(x)[0].isnan())


@pytest.mark.parametrize("kind", KINDS)
def test_one_seed_gives_torchs_parameters_and_repr(kind):
    torch.manual_seed(0)
    theirs = getattr(nn, kind)(3, 4, 2, bidirectional=True, dropout=0.1)
    torch.manual_seed(0)
    ours = getattr(recurro.torch, kind)(3, 4, 2, bidirectional=True, dropout=0.1)
    assert repr(ours) == repr(theirs) and list(ours.state_dict()) == list(theirs.state_dict())
    assert_all_close(list(ours.parameters()), list(theirs.parameters()), 0)


def test_dropout_between_layers_draws_torchs_masks_and_only_in_training():
    ours, theirs = pair("GRU", 3, 4, 3, dropout=0.4, dtype=torch.float64)
    x = doubles(5, 2, 3)
    dropped = results(ours, lambda layer: layer(x), x)
    assert_all_close(dropped, results(theirs, lambda layer: layer(x), x))
    with torch.no_grad():
        assert_all_close(ours.eval()(x), theirs.eval()(x))
        assert not torch.allclose(ours(x)[0], dropped[0])


@pytest.mark.parametrize(
    "call",
    [
        lambda nn: nn.LSTM(3, 4)(torch.zeros(2, 2, 5)),
        lambda nn: nn.LSTM(3, 4)(torch.zeros(2, 2, 2, 3)),
        lambda nn: nn.LSTM(3, 4)(torch.zeros(2, 2, 3).double()),
        lambda nn: nn.LSTM(3, 4)(torch.zeros(2, 2, 3), (torch.zeros(1, 2, 4), torch.zeros(1, 3, 4))),
        lambda nn: nn.GRU(3, 4)(torch.zeros(2, 3), torch.zeros(1, 1, 4)),
        lambda nn: nn.GRU(3, 4)(torch.zeros(2, 2, 3), torch.zeros(1, 2, 4).double()),
        lambda nn: nn.GRU(3, 4)(torch.zeros(0, 2, 3)),
        lambda nn: nn.GRU(3, 4)(PackedSequence(torch.zeros(3, 3), torch.tensor([1, 2]))),
        lambda nn: nn.GRU(3, 4, proj_size=2),
        lambda nn: nn.LSTM(3, 4, proj_size=4),
        lambda nn: nn.LSTM(3, 4, dropout=2),
        lambda nn: nn.RNN(3, 4, nonlinearity="gelu"),
    ],
)
def test_a_bad_call_raises_what_torch_raises(call):
    with pytest.raises((ValueError, RuntimeError)) as theirs:
        call(nn)
    with pytest.raises(theirs.type):
        call(recurro.torch)


def test_what_is_not_a_tensor_is_named():
    layer, x = recurro.torch.GRU(3, 4), torch.zeros(2, 2, 3)
    with pytest.raises(TypeError, match="expected input to be a tensor, got ndarray"):
        layer(x.numpy())
    with pytest.raises(TypeError, match="expected hx to be a tensor, got tuple"):
        layer(x, (torch.zeros(1, 2, 4),) * 2)


def test_replace_keeps_parameters_hooks_sharing_and_parametrizations():
    class Own(nn.GRU):
        pass

    shared, calls = nn.GRU(3, 4).eval(), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    normed = nn.utils.parametrizations.weight_norm(nn.GRU(3, 4), "weight_hh_l0")
    model = nn.ModuleList([shared, nn.Sequential(shared), normed, Own(3, 4), nn.LSTM(3, 4), nn.RNN(3, 4)])
    before, x = dict(model.named_parameters()), torch.randn(4, 2, 3)
    expected = results(normed, lambda layer: layer(x), [])
    assert recurro.torch.replace(model) is model
    assert [isinstance(layer, recurro.torch.GRU) for layer in model[:4]] == [True, False, True, True]
    assert (type(model[4]), type(model[5])) == (recurro.torch.LSTM, recurro.torch.RNN)
    assert model[1][0] is model[0] is shared and not shared.training
    assert all(before[name] is parameter for name, parameter in model.named_parameters())
    assert_all_close(results(model[2], lambda layer: layer(x), []), expected, 1e-5)
    assert results(model[0], lambda layer: layer(x), []) and calls == [1]
    assert type(recurro.torch.replace(nn.GRU(3, 4))) is recurro.torch.GRU


def test_copies_and_pickles_have_their_own_weights():
    layer, x = recurro.torch.GRU(3, 4), torch.randn(4, 2, 3)
    expected = layer(x)
    others = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    layer.weight_hh_l0.data.zero_()
    assert not torch.equal(layer(x)[0], expected[0])
    for other in others:
        assert_all_close(other(x), expected, 0)


def test_a_last_state_may_be_written_before_the_backward_pass():
    def call(layer):
        y, h = layer(x)
        h[:, 0] = 0
        return y, h

    (ours, theirs), x = pair("GRU", 3, 4), torch.randn(4, 2, 3)
    assert_all_close(results(ours, call, []), results(theirs, call, []), 1e-5)


def test_gradcheck_passes_with_its_undefined_gradients():
    layer = recurro.torch.RNN(2, 3, dtype=torch.float64)
    assert torch.autograd.gradcheck(layer, (doubles(3, 2, 2), doubles(1, 2, 3)))


def test_a_gradient_of_zeros_that_owns_no_memory_adds_nothing():
    (ours, theirs), x = pair("GRU", 3, 4), torch.randn(4, 2, 3)
    got, expected = (
        torch.autograd.grad(y.sgn().sum() + h.sum(), layer.weight_hh_l0)
        for layer in (ours, theirs)
        for y, h in [layer(x)]
    )
    assert_all_close(got, expected, 1e-5)


def test_weights_that_are_swapped_or_freed_are_refused():
    layer, x = recurro.torch.GRU(3, 4), torch.randn(4, 2, 3)
    y, h = layer(x)
    layer.weight_hh_l0.data = torch.zeros(2)
    with pytest.raises(recurro.InputError, match=r"expected float32\[12, 4\], got float32\[2\]"):
        (y.sum() + h.sum()).backward()
    layer = recurro.torch.GRU(3, 4)
    layer.weight_hh_l0.untyped_storage().resize_(0)
    with pytest.raises(recurro.InputError, match=r"weight_hh_l0: .* freed"):
        layer(x)


@pytest.mark.skipif(not THREADS.is_dir(), reason="it counts threads as Linux lists them")
def test_the_threads_that_a_layer_is_the_first_to_start_keep_their_denormals():
    (layer, _), x = pair("GRU", 64, 128), torch.randn(30, 16, 64)
    before, tiny = torch.get_num_threads(), torch.full([1 << 18], 1e-40)

    def doubled():
        """OpenMP starts new workers for each thread that calls it."""
        torch.set_num_threads(2)
        with torch.no_grad():
            layer(x)
        return tiny * 2

    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(doubled).result().view(torch.int32).all()
    finally:
        torch.set_num_threads(before)


def test_a_large_layer_runs_on_torchs_threads_and_leaves_them_their_denormals():
    (ours, theirs), x = pair("GRU", 64, 128), torch.randn(30, 16, 64)
    before, tiny = torch.get_num_threads(), torch.full([1 << 18], 1e-40)
    torch.set_num_threads(2)
    try:
        expected, workers = results(theirs, lambda layer: layer(x), []), set(THREADS.iterdir())
        first, *others = (results(ours, lambda layer: layer(x), []) for _ in range(20))
        assert set(THREADS.iterdir()) <= workers and (tiny * 2).view(torch.int32).all()
    finally:
        torch.set_num_threads(before)
    assert_all_close(first, expected, 1e-5)
    for other in others:
        assert_all_close(other, first, 0)
