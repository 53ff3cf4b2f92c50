"""A call that is like an earlier one skips the checks, and one that differs in anything does not."""

import copy

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from recurro.errors import InputError  # noqa: E402
from recurro.frontends.torch.survey import Survey  # noqa: E402
from recurro.torch import Recurrent, replace  # noqa: E402
from recurro.torch.running.programs import LayerProgram  # noqa: E402
from recurro.torch.running.steps import Step  # noqa: E402
from support.torch_cells import assert_all_close, loop, with_gradients  # noqa: E402


def results(layer, x, h):
    return with_gradients(layer(x, h), [x, h, list(layer.parameters())])


@pytest.fixture
def warm():
    """Our layer, torch's, and inputs with which ours has been trained once."""
    torch.manual_seed(0)
    theirs = nn.RNN(3, 3)
    ours, x, h = replace(copy.deepcopy(theirs)), torch.randn(1, 3, 3), torch.randn(1, 3, 3)
    results(ours, x, h)
    return ours, theirs, x, h


def test_a_second_call_is_not_checked_again(warm, monkeypatch):
    ours, theirs, x, h = warm
    monkeypatch.delattr(LayerProgram, "step")
    monkeypatch.delattr(Step, "backward")
    assert_all_close(results(ours, 2 * x, 3 * h), results(theirs, 2 * x, 3 * h), 1e-5)


CHANGES = {
    "values": lambda layer, x, h: (layer.weight_hh_l0.data.add_(1), x, h)[1:],
    "layout": lambda layer, x, h: setattr(layer.weight_hh_l0, "data", layer.weight_hh_l0.data.T) or (x, h),
    "frozen": lambda layer, x, h: (layer.weight_hh_l0.requires_grad_(False), x, h)[1:],
    "mode": lambda layer, x, h: setattr(layer, "mode", "RNN_RELU") or (x, h),
    "negated": lambda layer, x, h: (torch._neg_view(x), h),
    "strided": lambda layer, x, h: (x, h.transpose(1, 2)),
    "twice": lambda layer, x, h: (x, x),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_counts(warm, change):
    *layers, x, h = warm
    assert_all_close(*[results(layer, *CHANGES[change](layer, x, h)) for layer in layers], 1e-5)


def test_a_later_call_is_seen_by_a_profiler_and_has_no_history_without_gradients(warm):
    ours, _, x, h = warm
    with torch.profiler.profile() as profile:
        results(ours, x, h)
    assert {"recurro::forward", "recurro::backward"} <= {event.name for event in profile.events()}
    with torch.no_grad():
        assert not ours(x, h)[0].requires_grad


def test_a_later_backward_pass_still_checks_its_tensors(warm):
    ours, _, x, h = warm
    y, last = ours(x.requires_grad_(), h)
    torch.autograd.grad(y.sum() + last.sum(), x, retain_graph=True)
    ours.weight_ih_l0.data = torch.zeros(2, 2)
    with pytest.raises(InputError, match=r"expected float32\[3, 3\], got float32\[2, 2\]"):
        torch.autograd.grad(y.sum() + last.sum(), x)


@torch.no_grad()
def test_torchs_cell_is_rehearsed_again_only_once_it_has_changed(monkeypatch):
    cell, x, h = nn.RNNCell(3, 3), torch.randn(2, 3, 3), torch.randn(3, 3)
    layer = Recurrent(cell)

    def check():
        assert_all_close(layer(x, h), loop(lambda x, h: [cell(x, h)] * 2, x, h), 1e-5)

    check()
    with monkeypatch.context() as patch:
        patch.delattr(Survey, "run")
        cell.weight_hh = nn.Parameter(torch.randn(3, 3))
        check()
    cell.nonlinearity = "relu"
    check()
    cell.register_forward_hook(lambda *arguments: -arguments[-1])
    check()


def test_short_calls_that_need_a_rehearsal_go_to_a_plain_loop_after_a_trial_but_not_in_a_checkpoint():
    def cell(x, h):
        return (2 if x.requires_grad else 3) * h, x * h

    layer, x, h = Recurrent(cell, reverse=True), torch.randn(2, 3, requires_grad=True), torch.randn(3)
    expected, reasons = with_gradients(loop(cell, x, h, reverse=True), x), []
    for call in [layer] * 18 + [lambda *given: checkpoint(layer, *given, use_reentrant=False)]:
        assert_all_close(with_gradients(call(x, h), x), expected, 1e-6)
        reasons.append("too few steps" in str(layer.explain()))
    assert reasons == [False] * 17 + [True, False]


@torch.no_grad()
def test_a_batch_first_input_is_read_in_whichever_order_it_lies():
    theirs, x = nn.RNN(3, 2, batch_first=True), torch.randn(4, 4, 3)
    ours = replace(copy.deepcopy(theirs))
    for given in (x, x.transpose(0, 1), x, x[:, :3]):
        got, expected = ours(given), theirs(given)
        assert_all_close(got, expected, 1e-5)
        assert got[0].stride() == expected[0].stride()
