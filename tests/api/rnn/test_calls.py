"""How the layer primitive is configured, and how it takes arrays."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

import recurro
from recurro.compiler.transfers import copied, on_host
from support.rnn_calls import Call, leaves, mapped, torch


def lstm(device="cpu", **options):
    return recurro.RNN("lstm", 5, 8, device=device, **options)


def transposed(array):
    return np.asfortranarray(array)


def spaced(array):
    return np.repeat(array, 2, -1)[..., ::2]


def backwards(array):
    return array[::-1].copy()[::-1]


def test_a_configuration_is_frozen_hashable_and_serialisable():
    rnn = lstm("cuda", dtype=np.float16, test_scales=np.arange(5), direction="bi_sum", stacking="towers")
    with pytest.raises(dataclasses.FrozenInstanceError):
        rnn.layers = 2
    copies = [pickle.loads(pickle.dumps(rnn)), copy.deepcopy(rnn), recurro.RNN.from_json(rnn.to_json())]
    assert {rnn, *copies} == {rnn} and rnn != dataclasses.replace(rnn, bias=False)


def test_equal_configurations_and_new_lengths_compile_nothing(compilations):
    Call.of(lstm(peepholes=True, bias=False), steps=4).trained()
    assert compilations()
    Call.of(lstm(peepholes=True, bias=False, dtype=np.float32), steps=9).trained()
    assert not compilations()


def test_explain_shows_the_fused_cell_and_its_tiles():
    report = lstm().explain(10, 4)
    fused = [kernel for kernel in report.kernels if kernel.kind == "recurrence"]
    assert [kernel.name.partition(":")[0] for kernel in fused] == ["inference", "forward", "backward"]
    assert all(kernel.nodes == ["l0"] and "tiles of" in kernel.note for kernel in fused)
    assert "recurrences: 3 of 3 fused: l0" in str(report)


def test_weights_are_reordered_once_and_not_in_each_call(native_device):
    rnn = recurro.RNN("lstm", 32, 64, direction="bi_concat", device=native_device)
    call = Call.of(rnn, batch=8)
    packed = rnn.pack(call.weights)
    first = rnn.forward(packed, call.x, call.state)
    for weight in packed._plain:
        if weight.shape == (256, 64):
            packed_matrix = weight.array
            nan = np.full(weight.shape, np.nan, np.float32)
            packed_matrix.assign(nan, None) if native_device == "cuda" else np.copyto(packed_matrix, nan)
    np.testing.assert_equal(rnn.forward(packed, call.x, call.state), first)


def test_packing_takes_a_copy(device):
    call = Call.of(lstm(device))
    expected, packed = call.expected()[0], call.rnn.pack(call.weights)
    for weight in call.weights.values():
        weight[...] = np.nan
    call.assert_close(call.rnn.forward(packed, call.x, call.state), expected)


@pytest.mark.parametrize("laid", [transposed, spaced, backwards])
def test_every_array_may_have_any_strides(device, laid):
    call = Call.of(rnn := lstm(device))
    (y, *final), (dx, dh, dc, *grads) = expected = call.expected()
    outputs = mapped(lambda x: laid(np.zeros_like(x, np.float32)), ((y, tuple(final)), (dx, (dh, dc))))
    grads = mapped(lambda w: laid(np.ones_like(w)), call.weights)
    weights, x, state, dy, dfinal = (
        mapped(laid, a) for a in (call.weights, call.x, call.state, call.dy, call.dfinal)
    )
    packed, workspace = rnn.pack(weights), call.workspace()
    y, _ = rnn.forward(packed, x, state, workspace=workspace, out=outputs[0])
    assert y is outputs[0][0]
    rnn.backward(packed, x, state, y, dy, dfinal, workspace, out=outputs[1], grads=grads, overwrite=True)
    call.assert_close((outputs, grads), expected)


def test_gradients_are_added_to_those_given(any_device):
    call = Call.of(lstm(any_device))
    grads = mapped(np.ones_like, call.weights)
    found = call.trained(grads=grads)[1][2]
    assert all(found[name] is grads[name] for name in grads)
    call.assert_close(grads, [1 + x for x in call.expected()[1][3:]])


def test_absent_states_and_gradients_are_zero(device):
    call = Call.of(lstm(device))
    for array in (call.state[0], call.dy, call.dfinal[0]):
        array[...] = 0
    expected = call.expected()
    call.state, call.dy, call.dfinal = (None, call.state[1]), None, (None, call.dfinal[1])
    call.assert_close(call.trained(), expected)


@pytest.mark.parametrize(("has_state", "ragged"), [(False, False), (True, True)])
def test_repeated_inferences_follow_their_arrays_and_still_check_them(any_device, has_state, ragged):
    rnn, gpu = lstm(any_device), 0 if any_device == "cuda" else None
    first = Call.of(rnn, steps=2)
    packed = rnn.pack(first.weights)
    for seed in range(3):
        call = dataclasses.replace(Call.of(rnn, steps=2, ragged=ragged, seed=seed), weights=first.weights)
        call.state = call.state if has_state else mapped(np.zeros_like, call.state)
        x, state = mapped(lambda x: copied(x, gpu, None), (call.x, call.state))
        got = rnn.forward(packed, x, state if has_state else None, call.lengths)
        call.assert_close(mapped(lambda x: on_host(x, None), got), call.expected()[0])
    with pytest.raises(recurro.InputError, match="state c: expected shape"):
        rnn.forward(packed, x, (state[0], x), call.lengths)


def test_a_state_can_be_advanced_in_place(device):
    call = Call.of(rnn := lstm(device, layers=2), batch=7)
    expected, packed = call.expected()[0], rnn.pack(call.weights)
    steps = [rnn.forward(packed, x[None], call.state, out=(None, call.state))[0] for x in call.x]
    call.assert_close((np.concatenate(steps), call.state), expected)


def test_scratch_memory_of_the_stated_size_is_enough_and_is_used():
    call = Call.of(rnn := lstm(), steps=40)
    size = rnn.scratch_size(40, 3)
    memory = np.full(size + 64, 77, np.uint8)
    call.assert_close(call.trained(scratch=memory[:size]), call.expected())
    assert (memory[size:] == 77).all() and (memory[:size] != 77).any()


def test_a_copied_workspace_serves_two_backward_passes(device):
    call = Call.of(rnn := lstm(device), ragged=True)
    packed, workspace = rnn.pack(call.weights), call.workspace()
    y, _ = rnn.forward(packed, call.x, call.state, list(call.lengths), workspace)
    kept = workspace.copy()
    for _ in range(2):
        call.assert_close(
            rnn.backward(packed, call.x, call.state, y, call.dy, call.dfinal, kept), call.expected()[1]
        )


def test_backward_refuses_a_workspace_that_is_missing_or_foreign(device):
    call, other = Call.of(rnn := lstm(device)), lstm(device, direction="r2l")
    packed, workspace = rnn.pack(call.weights), call.workspace()
    y = np.zeros_like(call.dy)

    def refused(given, match, steps=5):
        with pytest.raises(recurro.InputError, match=match):
            rnn.backward(packed, call.x[:steps], call.state, y[:steps], call.dy[:steps], None, given)

    refused(None, "needs the one that forward")
    refused(workspace, "not filled by forward")
    other.forward(packed, call.x, call.state, workspace=workspace)
    refused(workspace, "not filled by forward")
    rnn.forward(packed, call.x, call.state, workspace=workspace)
    refused(workspace, "filled for T=5 and B=3, but x has T=4", steps=4)
    refused(workspace[:300], "expected at least")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cell": "elman"}, "cell: expected one of"),
        ({"hidden_size": 0}, "hidden_size: expected an int from 1"),
        ({"layers": 1.5}, "layers: expected an int"),
        ({"direction": "both"}, "direction: expected one of"),
        ({"stacking": "towers"}, "towers need two directions"),
        ({"cell": "gru", "peepholes": True}, "peepholes: it applies to the cell lstm"),
        ({"activation": "relu"}, "activation: it applies to the cell rnn"),
        ({"linear_before_reset": False}, "linear_before_reset: it applies"),
        ({"dtype": "int32"}, "dtype: expected one of"),
        ({"bias_dtype": "float16"}, "bias_dtype: expected one of"),
        ({"dtype": "fp16"}, "dtype: expected one of .'float32'"),
        ({"test_scales": (1, 2)}, "expected 5 finite numbers"),
        ({"device": "gpu"}, "device: expected"),
        ({"bias": 1}, "bias: expected True or False"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(recurro.InputError, match=message):
        recurro.RNN(**{"cell": "lstm", "input_size": 3, "hidden_size": 4, **options})


@pytest.mark.parametrize("text", ["", "[1]", '{"cell": "lstm"}', '{"colour": 1}'])
def test_bad_json_is_refused(text):
    with pytest.raises(recurro.InputError, match="JSON"):
        recurro.RNN.from_json(text)


def test_bad_arrays_are_named():
    call = Call.of(rnn := lstm())
    packed, x, (h, c), y = rnn.pack(call.weights), call.x, call.state, np.zeros_like(call.dy)
    faults = {
        "'bias_hh_l0' is missing": lambda: rnn.pack(dict(list(call.weights.items())[:3])),
        "'extra' is not among": lambda: rnn.pack(call.weights | {"extra": x}),
        r"weights\['bias_ih_l0'\]: expected shape \[32\]": lambda: rnn.pack(call.weights | {"bias_ih_l0": x}),
        "packed: expected what pack": lambda: rnn.forward(call.weights, x),
        "packed for a layer with other weights": lambda: lstm(bias=False).forward(packed, x),
        r"x: expected shape \[T, B, 5\]": lambda: rnn.forward(packed, x[0]),
        "x: expected dtype float32, got float64": lambda: rnn.forward(packed, x.astype(float)),
        "state: expected a pair": lambda: rnn.forward(packed, x, h),
        "state c: expected shape": lambda: rnn.forward(packed, x, (h, c[0])),
        "lengths: expected values from 0 to 5, got 6": lambda: rnn.forward(packed, x, lengths=[1, 6, 2]),
        "lengths: expected integers, got 2.0": lambda: rnn.forward(packed, x, lengths=[1, 2.0, 2]),
        "lengths: expected integers": lambda: rnn.forward(packed, x, lengths=np.ones(3)),
        "workspace: expected at least": lambda: rnn.forward(packed, x, workspace=bytearray(64)),
        "its elements overlap": lambda: rnn.forward(
            packed, x, out=(np.lib.stride_tricks.as_strided(y, y.shape, (0, 0, 4)), None)
        ),
        "out: final c: it overlaps out: final h": lambda: rnn.forward(packed, x, out=(None, (h, h))),
        "scratch: it overlaps x": lambda: rnn.forward(packed, x, scratch=x),
        "stream: expected None": lambda: rnn.forward(packed, x, stream=1),
    }
    for message, fault in faults.items():
        with pytest.raises(recurro.InputError, match=message):
            fault()


@pytest.mark.gpu
def test_a_training_step_on_torch_tensors_can_be_captured_and_replayed():
    call = Call.of(rnn := recurro.RNN("lstm", 32, 64, dtype="float16", device="cuda"), 12, 8, ragged=True)
    (y, *final), (dx, dh, dc, *_) = expected = call.expected()

    def on_gpu(array):
        return (
            torch.tensor(array, device="cuda").half().mT.contiguous().mT
            if array.ndim > 1
            else torch.tensor(array, device="cuda")
        )

    weights, x, state, dy, dfinal = (
        mapped(on_gpu, a) for a in (call.weights, call.x, call.state, call.dy, call.dfinal)
    )
    outputs, grads = mapped(on_gpu, ((y, tuple(final)), (dx, (dh, dc)))), mapped(torch.zeros_like, weights)
    sizes = (rnn.workspace_size(12, 8), 4 * rnn.scratch_size(12, 8, lengths=True))
    workspace, scratch = (torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes)
    packed, lengths, graph = rnn.pack(weights), on_gpu(call.lengths), torch.cuda.CUDAGraph()

    def step():
        common = {"workspace": workspace, "scratch": scratch, "stream": torch.cuda.current_stream()}
        y, _ = rnn.forward(packed, x, state, lengths, out=outputs[0], **common)
        rnn.backward(packed, x, state, y, dy, dfinal, out=outputs[1], grads=grads, overwrite=True, **common)

    step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step()
    for tensor in leaves((outputs, grads)):
        tensor.fill_(np.nan)
    graph.replay()
    call.assert_close([tensor.cpu() for tensor in leaves((outputs, grads))], expected)
    step_again = rnn.backward(packed, x, state, outputs[0][0], dy, dfinal, workspace.clone(), grads=grads)
    call.assert_close([g.cpu() / 2 for g in step_again[2].values()], expected[1][3:])
