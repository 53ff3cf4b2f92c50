"""A first state may be a number, None or a narrow tensor, which the cell widens in its own way."""

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.utils._pytree import tree_map_only  # noqa: E402

from recurro.torch import Recurrent  # noqa: E402
from support.torch_cells import assert_all_close, doubles, is_fused, loop, with_gradients  # noqa: E402


def cell(x, state):
    """It tells a narrow state from one that has been expanded."""
    v, i = (None, None) if state is None else state
    v = torch.full_like(x, 0.25) if v is None or (torch.is_tensor(v) and not v.numel()) else v
    i = x if i is None else i / 2 + x + (i.sum(-1, keepdim=True) / 9 if torch.is_tensor(i) else 0)
    return (v := (v * 0.9 + i).tanh()) * 2, (v, i)


STATES = {
    "numbers": lambda: (0.5, 1),
    "narrow tensors": lambda: (doubles(), doubles(1)),
    "None": lambda: None,
    "None inside": lambda: (doubles(3, 4), None),
    "an empty tensor": lambda: (torch.zeros(0), doubles(3, 4)),
}


class Started(nn.Module):
    forward = staticmethod(cell)

    def initial_state(self, batch):
        return None


@pytest.mark.parametrize("name", STATES)
@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_steps_after_the_first_run_as_kernels(name, reverse):
    layer = Recurrent(cell, reverse=reverse, batch_first=True)
    for steps in (1, 5, 5):
        x, state = doubles(steps, 3, 4), STATES[name]()
        y, last = layer(x.transpose(0, 1), state)
        runs = (y.transpose(0, 1), last), loop(Started(), x, state, reverse=reverse)
        assert_all_close(*(with_gradients(each, [x, state]) for each in runs))
        assert is_fused(layer) == (steps > 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["numbers", "narrow tensors", "None"])
@pytest.mark.parametrize("reverse", [False, True])
def test_each_row_starts_at_its_own_step(name, reverse):
    layer, x, state, lengths = (
        Recurrent(cell, reverse=reverse),
        doubles(5, 4, 3),
        STATES[name](),
        [5, 1, 3, 0],
    )
    y, (v, _) = layer(x, state, lengths)
    rows = [loop(Started(), x[:n, [row]], state, reverse=reverse) for row, n in enumerate(lengths[:3])]
    ys = torch.cat([nn.functional.pad(each[0], (0, 0, 0, 0, 0, 5 - len(each[0]))) for each in rows], 1)
    runs = (y[:, :3], v[:3]), (ys, torch.cat([each[1][0] for each in rows]))
    assert_all_close(*(with_gradients(each, [x, state]) for each in runs))
    assert not y[:, 3].any() and v[3].eq(0 if state is None else state[0]).all()
    packed = nn.utils.rnn.pack_padded_sequence(x[:, :3], lengths[:3], enforce_sorted=False)
    assert_all_close([nn.utils.rnn.pad_packed_sequence(layer(packed, state)[0])[0]], [ys])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["numbers", "None", "narrow tensors"])
def test_a_compiled_function_takes_such_a_state(name):
    layer, x, state = (
        Recurrent(cell),
        doubles(5, 3, 4),
        tree_map_only(torch.Tensor, torch.clone, STATES[name]()),
    )
    compiled = torch.compile(layer, backend="eager", fullgraph=name != "narrow tensors")
    assert_all_close([compiled(x, state)[0]], [loop(Started(), x, state)[0]])
    assert is_fused(layer)


def test_an_initial_state_that_takes_an_input_is_left_to_the_cell():
    class Own(nn.Module):
        def initial_state(self, x: torch.Tensor):
            return x.sign(), x

        def forward(self, x, state=None):
            return cell(x, state or self.initial_state(x))

    x = doubles(5, 3, 4)
    assert_all_close([Recurrent(Own())(x)[0]], [loop(cell, x, (x[0].sign(), x[0]))[0]])
