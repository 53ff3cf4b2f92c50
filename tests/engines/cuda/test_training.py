"""The two passes that `differentiate` makes are right in every family of schedules."""

import numpy as np
import pytest

import recurro
from recurro.compiler.options import Options
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.training import derivative
from recurro.compiler.training.passes import Differentiation
from recurro.compiler.training.trainable import Trainable
from recurro.engines.cuda import CudaEngine
from recurro.frontends.layers import LayerConfig, layer_source
from recurro.ops.array import reduce
from recurro.ops.builder import pointwise
from recurro.ops.control import scan
from recurro.passes.differentiate import differentiate, scans
from recurro.passes.differentiate.fission import fission
from support.random_graphs import Draft
from support.rnn_calls import Call, torch
from support.schedules import force

REAL = pytest.param("cuda", marks=pytest.mark.gpu)
on_both = pytest.mark.parametrize("any_device", ["emulated", REAL], indirect=True)


def check(call):
    got = call.trained()
    call.assert_close(got, call.expected())
    return got


@on_both
def test_saved_gates_lie_together_in_a_grid_of_tiles_and_parts(any_device, monkeypatch):
    force(monkeypatch, exchange="grid", rows=4, tiles=3, parts=2)
    monkeypatch.setattr(scans, "_LARGE_STACK", 0)
    check(Call.of(recurro.RNN("lstm", 8, 64, dtype="float16", device=any_device), steps=10, batch=11))


@pytest.mark.gpu
@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize(
    "wanted",
    [
        {"exchange": "block"},
        {"exchange": "cluster", "rows": 8, "tiles": 2},
        {"exchange": "cluster", "parts": 2},
        {"exchange": "grid", "rows": 8},
        {"exchange": "launch"},
    ],
    ids=str,
)
def test_a_forced_schedule_trains(cell, wanted, monkeypatch):
    force(monkeypatch, **wanted)
    rnn = recurro.RNN(cell, 24, 100, direction="bi_concat", dtype="bfloat16", device="cuda")
    check(Call.of(rnn, steps=13, batch=21, ragged=True))


@pytest.mark.parametrize("direction", ["l2r", "r2l"])
@pytest.mark.parametrize(
    "options", [{}, {"projection_size": 4, "layers": 2}, {"recompute_gates": True}], ids=str
)
def test_a_weight_s_gradient_may_take_the_first_step_apart(direction, options, monkeypatch):
    monkeypatch.setattr(scans, "_LARGE_STACK", 0)
    monkeypatch.setattr(
        derivative, "differentiate", lambda *a, **k: differentiate(*a, **k | {"for_gpu": True})
    )
    rnn = recurro.RNN("lstm", 5, 8, direction=direction, **options, device="reference")
    for steps in (6, 2, 1):
        check(Call.of(rnn, steps))


@pytest.mark.parametrize(("cell", "dtype"), [("lstm", "float32"), ("gru", "float16")])
def test_a_wide_layer_s_bias_gradient_is_summed_after_the_steps(cell, dtype, monkeypatch):
    found = []
    monkeypatch.setattr(scans, "_LARGE_STEP", 2)
    monkeypatch.setattr(scans, "_WIDE_GATES", 2)
    monkeypatch.setattr(scans, "fission", lambda *given: found.append(fission(*given)) or found[-1])
    monkeypatch.setattr(
        derivative, "differentiate", lambda *a, **k: differentiate(*a, **k | {"for_gpu": True})
    )
    rnn = recurro.RNN(cell, 5, 8, direction="bi_concat", dtype=dtype, device="reference")
    check(Call.of(rnn, steps=6, batch=3, ragged=True))
    assert found and all(x.images and not x.accumulated for x in found)


@pytest.mark.parametrize("exchange", ["block", "cluster"])
def test_a_carry_of_one_number_a_row_leaves_its_sum_to_the_whole_team(exchange, gpu, monkeypatch):
    force(monkeypatch, exchange=exchange, rows=2)
    draft = Draft()
    weights, xs, first = draft.weights(24, 24, scale=0.2), draft.input(6, 3, 24), draft.input(3, 24)

    def step(carries, current):
        h = pointwise("tanh", carries[0] @ weights + current[0])
        total = carries[1] * 0.5 + reduce("add", h, [1])
        return [h - total * 0.1, total], [h]

    finals, stacks = scan(draft.builder, step, [first, draft.input(3, 1)], [xs], 6)
    assert "fold_totals" in draft.check([*finals, *stacks], CudaEngine()).code


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "batch"), [(96, 512), (384, 256), (1024, 64)])
def test_twenty_runs_of_a_large_layer_give_the_same_bits(hidden, batch):
    torch.manual_seed(0)
    layer = pytest.importorskip("recurro.torch").LSTM(hidden, hidden).to("cuda", torch.float16)
    x = torch.randn(400, batch, hidden, device="cuda", dtype=torch.float16, requires_grad=True)

    def trained():
        y, _ = layer(x)
        return y, *torch.autograd.grad(y, [x, *layer.parameters()], x.detach() / 16)

    first = trained()
    for _ in range(20):
        assert all(map(torch.equal, trained(), first))


@on_both
def test_one_step_on_fed_weights_is_plain_kernels(any_device):
    source = layer_source(LayerConfig("rnn", 8, 8), states=True, lengths=None)
    shapes = ((1, 3, 8), (1, 3, 8), (8, 8), (8, 8), (8,), (8,))
    job = Trainable(source, Differentiation(()), CodeStore(Options("cuda"))).job("inference", shapes)
    assert "recurrence" not in [kernel.kind for kernel in job.kernels]
    x, h, w, r, b, c = inputs = [np.random.default_rng(n).random(s, "f") - 0.5 for n, s in enumerate(shapes)]
    for result in job.executable.run(inputs, job.sizes, [None, None], None):
        np.testing.assert_allclose(result, np.tanh(x @ w.T + h @ r.T + b + c), atol=1e-6)
