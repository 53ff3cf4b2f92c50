"""A dropped layer is freed at once, with its parameters, and calls do not run the garbage collector."""

import gc
import weakref

import pytest

torch = pytest.importorskip("torch")
import recurro.torch  # noqa: E402
from cells import MinGRU  # noqa: E402
from support.garbage import cyclic_garbage  # noqa: E402

LAYERS = {
    "lstm": lambda: recurro.torch.LSTM(4, 6),
    "replaced": lambda: recurro.torch.replace(torch.nn.GRU(4, 6)),
    "cell": lambda: recurro.torch.Recurrent(MinGRU(4, 6)),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_dropped_layer_frees_its_parameters_without_the_collector(kind):
    def train():
        layer = LAYERS[kind]()
        for steps in (3, 4):
            layer(torch.randn(steps, 2, 4))[0].sum().backward()
        return list(map(weakref.ref, layer.parameters()))

    def use():
        gc.callbacks.append(lambda *_: collections.append(1))
        try:
            assert all(parameter() is None for parameter in train())
        finally:
            gc.callbacks.pop()

    collections = []
    train()  # torch imports much on its first use.
    assert not cyclic_garbage(use)
    assert not collections


def test_a_dead_cycle_that_holds_a_tensor_of_the_step_is_no_effect():
    def cell(x, state):
        h = x + state

        def recursive(depth):
            return recursive(depth - 1) if depth else h

        return recursive(1), h

    layer = recurro.torch.Recurrent(cell)
    y, _ = layer(torch.ones(3, 2, 4), torch.zeros(2, 4))
    assert torch.equal(y, torch.ones(3, 2, 4).cumsum(0))
    assert "plain loop" not in str(layer.explain())
