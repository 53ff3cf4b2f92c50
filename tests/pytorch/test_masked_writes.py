"""A cell may write through a boolean mask, where that has the same meaning for any number of picks."""

import pytest

torch = pytest.importorskip("torch")
import recurro  # noqa: E402
from recurro.torch import Recurrent  # noqa: E402
from support.torch_cells import check_cell, doubles, is_fused  # noqa: E402


def resets(h, x, done, w):
    h[done] *= 0
    h[h > 0.5] = 0.25
    h[x[:, 0] > 1] = w[0]


def picks_of_others(h, x, done, w):
    h[~done] = h[~done] * 0.5 + x[~done].tanh()
    h[:, w[0] > 0] -= 1
    h[done] = torch.nn.functional.linear(x[done], w, w[1]).relu()


def spares_the_others(h, x, done, w):
    h[x > 0] = x[x > 0].log() * w[0, 0] + (1 - x[x > 0].tanh()).log() * w[0, 1]


def cell_of(write):
    def cell(inputs, h, w):
        h = (h @ w + inputs[0]).tanh().clone()
        write(h, *inputs, w)
        return h, h

    return cell


def arguments(batch=4):
    torch.manual_seed(0)
    return (doubles(9, batch, 4), torch.rand(9, batch) < 0.4), doubles(batch, 4), None, (doubles(4, 4),)


@pytest.mark.parametrize(
    ("write", "batch"),
    [
        (resets, 4),
        *(
            pytest.param(write, n, marks=pytest.mark.slow)
            for write in (picks_of_others, spares_the_others)
            for n in (1, 3)
        ),
    ],
)
def test_a_write_through_a_mask_is_fused_and_has_the_gradients_of_its_loop(write, batch):
    assert is_fused(check_cell(cell_of(write), *arguments(batch)))


REFUSED = {
    "a sum": lambda h, x, done, w: h.add_(x[done].sum()),
    "the size": lambda h, x, done, w: h.add_(x[done].shape[0]),
    "the length": lambda h, x, done, w: h.add_(len(x[done].abs())),
    "another mask": lambda h, x, done, w: h.__setitem__(done, x[~done]),
    "other rows": lambda h, x, done, w: h.__setitem__(done, x[done] + x),
    "all rows": lambda h, x, done, w: h.__setitem__(done, x),
    "no mask": lambda h, x, done, w: h.copy_(x[done]),
    "the depth of a product": lambda h, x, done, w: h.__setitem__(done, w @ x[done]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_use_of_a_pick_is_refused(name):
    with pytest.raises(recurro.UnsupportedError, match=r"test_masked_writes\.py.*a mask picks"):
        Recurrent(cell_of(REFUSED[name]))(*arguments())


def test_a_pick_cannot_be_returned():
    with pytest.raises(recurro.UnsupportedError, match="a mask picks"):
        Recurrent(lambda inputs, h, w: (h[inputs[1]], h))(*arguments())
