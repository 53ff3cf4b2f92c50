"""What a layer keeps from one call under autocast to the next changes no result."""

import copy
import weakref

import pytest

torch = pytest.importorskip("torch")

from recurro.torch import replace  # noqa: E402
from recurro.torch.standard import rounded_weights  # noqa: E402
from support.torch_cells import assert_all_close  # noqa: E402


def stepped(layer):
    """The last state of a loop over four steps, and the gradients of the parameters."""
    h = None
    for x in torch.linspace(-2, 2, 48).reshape(4, 1, 3, 4):
        _, h = layer(x, h)
    return [h, *torch.autograd.grad(h.sum(), list(layer.parameters()))]


def test_a_repeated_call_has_the_results_and_the_checks_of_the_first():
    layer, x, h = replace(torch.nn.RNN(4, 6)), torch.randn(1, 3, 4), torch.randn(1, 3, 6)
    with torch.autocast("cpu"), torch.no_grad():
        first, again = layer(x, h), layer(x, h)
        assert [y.dtype for y in again] == [y.dtype for y in torch.nn.RNN.forward(layer, x, h)]
        assert all(map(torch.equal, first, again))
        with pytest.raises(RuntimeError, match="Expected hidden size"):
            layer(x, h[:, :2])


def test_a_wide_layer_in_a_loop_rounds_its_weights_once_in_a_region(monkeypatch):
    monkeypatch.setattr(rounded_weights, "_LEAST_WEIGHTS", 0)
    torch.manual_seed(0)
    theirs = torch.nn.RNN(4, 6)
    ours = replace(copy.deepcopy(theirs))
    for _ in range(2):
        with torch.autocast("cpu"):
            got = stepped(ours)
            rounded = weakref.ref(rounded_weights.kept_weights(ours._flat_weights, got[0], torch.bfloat16)[0])
            assert rounded().grad_fn in dict(got[0].grad_fn.next_functions)
        assert_all_close(got, stepped(theirs), 0.03)
        del got
        assert rounded() is None
        for layer in (ours, theirs):
            layer.weight_ih_l0.data.neg_()

    with torch.autocast("cpu"):
        stepped(ours)
        for layer in (ours, theirs):
            layer.weight_hh_l0.detach().mul_(-2)  # As an optimiser does, within the region.
        got = stepped(ours)
    assert_all_close(got, stepped(theirs), 0.03)
