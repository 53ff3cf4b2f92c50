"""A cell that keeps its rows apart runs on the real steps alone. Any other gets padded rows."""

import pytest

torch = pytest.importorskip("torch")
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence  # noqa: E402

from cells import CELLS  # noqa: E402
from recurro.frontends.torch.nests import flatten  # noqa: E402
from recurro.torch import Recurrent  # noqa: E402
from recurro.torch.cells import packed  # noqa: E402
from recurro.torch.cells.packed_sources import packed_source  # noqa: E402
from recurro.torch.cells.serving import serve  # noqa: E402
from support.torch_cells import assert_all_close, doubles, loop, with_gradients  # noqa: E402

LENGTHS = torch.tensor([2, 9, 1, 2, 1, 1])


def is_packed(layer):
    return layer._traces.program.key.startswith("packed")


def check_both_forms(layer, x, state, lengths, tolerance=1e-9):
    """With `lengths` and as a PackedSequence. It tells whether each ran without padding."""
    inputs, time = [x, state, list(layer.parameters())], int(layer.batch_first)
    expected = loop(layer.cell, x, state, lengths.to(x.device), reverse=layer.reverse)
    expected = with_gradients(expected, inputs)
    y, last = layer(x.transpose(0, time), state, lengths)
    assert_all_close(with_gradients((y.transpose(0, time), last), inputs), expected, tolerance)
    first, (y, last) = is_packed(layer), layer(pack_padded_sequence(x, lengths, enforce_sorted=False), state)
    assert_all_close(with_gradients((pad_packed_sequence(y)[0], last), inputs), expected, tolerance)
    return first, is_packed(layer)


@pytest.fixture(autouse=True)
def _any_padding_counts(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(packed, "_LEAST_PADDING", {"cpu": 0, "cuda": 0})


def test_rows_of_very_different_lengths_are_not_padded():
    def cell(x, state):
        h = (x + state[0]).tanh()
        return h, (h, 2 * h + torch.zeros_like(state[1]))

    layer, state = Recurrent(cell, reverse=True, batch_first=True), (doubles(6, 3), doubles(6, 3))
    assert check_both_forms(layer, doubles(9, 6, 3), state, LENGTHS) == (True, True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CELLS)
def test_an_example_cell_trains_without_padding_on_a_gpu(name):
    cell, lengths = CELLS[name](24, 40).cuda(), torch.tensor([3, 40, *range(1, 12)])
    x = torch.randn(40, 13, 24, device="cuda", requires_grad=True)
    state = tuple(torch.rand(13, 40, device="cuda", requires_grad=True) for _ in range(cell.states))
    layer = Recurrent(cell, reverse="LSTM" in name)
    assert check_both_forms(layer, x, state, lengths, 1e-4) == (True, True)


def rows_last(x, h):
    h = (h + x.T + torch.ones(1, x.shape[0])).tanh()
    return h.T, h


@torch.no_grad()
def test_a_state_may_have_its_rows_on_another_axis():
    x, h, layer = doubles(9, 6, 3), doubles(3, 6), Recurrent(rows_last)
    y, last = layer(pack_padded_sequence(x, LENGTHS, enforce_sorted=False), h)
    expected = loop(lambda x, h: (rows_last(x, h.T)[0],) * 2, x, h.T, LENGTHS)
    assert_all_close([pad_packed_sequence(y)[0], last.T], expected)
    assert is_packed(layer)


@torch.no_grad()
def test_a_cell_that_is_not_fused_is_padded():
    def cell(x, h):
        return (x + torch.conv1d(h, x.new_ones(2, 2, 3), padding=1),) * 2

    x, h = doubles(9, 6, 2, 3).detach(), doubles(6, 2, 3).detach()
    assert check_both_forms(Recurrent(cell), x, h, LENGTHS) == (False, False)


MIXING = {
    "a mean": lambda x, h: h + x.mean(0),
    "the batch's size": lambda x, h: h + x / x.shape[0],
    "a count of the rows": lambda x, h: h + x * torch.ones(x.shape[0]).sum(),
    "their positions": lambda x, h: h + x * torch.arange(x.shape[0])[:, None],
    "a flip": lambda x, h: h.flip(0) + x,
    "a roll": lambda x, h: h.roll(1, 0) + x,
    "the first row": lambda x, h: h + x[0],
    "a product of rows": lambda x, h: x @ h.T @ h,
    "a reshape": lambda x, h: h + x.reshape(3, -1).T,
    "an index": lambda x, h: h[x.argmax(1)],
    "a softmax": lambda x, h: (h + x).softmax(0),
}


@pytest.mark.parametrize("name", MIXING)
@torch.no_grad()
def test_a_cell_whose_rows_may_meet_has_no_packed_source(name):
    layer, tensors = Recurrent(lambda x, h: (MIXING[name](x, h),) * 2), []
    given = doubles(4, 6, 3), doubles(6, 3), (), None
    assert packed_source(serve(layer, given, flatten(given, tensors), tensors).entry.trace) is None
