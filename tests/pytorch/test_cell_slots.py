"""A cell that leaves tensors in its attributes runs as kernels, and leaves what its loop would."""

import copy

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn.utils import prune  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

from recurro.frontends.torch.survey import Survey  # noqa: E402
from recurro.torch import Recurrent  # noqa: E402
from support.torch_cells import assert_all_close, doubles, is_fused, loop, with_gradients  # noqa: E402


class Neuron(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.linear, self.leak = step, nn.Linear(4, 4).double(), 0.9
        self.register_buffer("v", torch.zeros(0), persistent=False)
        self.memories, self.pair = {"u": 0.5}, [None, None]

    def forward(self, x, h):
        return self.step(self, x, h)

    def left(self):
        found = [self.v, self.memories["u"], self.pair, getattr(self, "gate", None)]
        return [x for x in tree_leaves(found) if torch.is_tensor(x)]


def scratch(self, x, h):
    self.v = h
    self.gate = self.linear(self.v).sigmoid()
    self.v = self.leak * self.v * self.gate + x
    self.pair[1] = x, {"before": h}
    return self.v.tanh(), self.v


def carried(self, x, h):
    if self.v.shape != x.shape:
        self.v = torch.ones_like(x)
    self.v = self.linear(self.v).tanh() * self.leak + x
    return self.v * h, h + self.v


def carried_from_a_number(self, x, h):
    self.memories["u"] = self.memories["u"] / 2 + x
    return self.memories["u"], h


def carried_as_the_state_too(self, x, h):
    self.v = (h + self.v.sum() / 9).tanh() + x
    return x, self.v


def clock(self, x, h):
    self.v = self.v.sum() + 1
    return x * self.v, h


def delay(self, x, h):
    y = x if self.pair[0] is None else self.pair[0]
    self.pair[0], self.pair[1] = self.pair[1], x * h
    return y, h


def swap(self, x, h):
    self.pair = [x, h] if self.pair[0] is None else [self.pair[1] + x, self.pair[0]]
    return self.pair[0], h


def in_place(self, x, h):
    if self.pair[0] is None:
        self.pair[0] = torch.zeros_like(x)
    self.pair[0] += x
    return self.pair[0] * 2, h


def growing(self, x, h):
    self.v = torch.cat([self.v, x.flatten()])
    return x + self.v.sum(), h


def counting(self, x, h):
    self.v, self.leak = x + h, self.leak / 2
    return self.v * self.leak, self.v


def reading_a_value(self, x, h):
    self.v = self.v.sum() + x
    return x * (self.v.sum() > 0).item(), h


def compare(layer, other, steps=5, rows=3):
    """One call of a layer and of its cell's copy, with what both leave and the gradients of all that."""
    x, h = doubles(steps, rows, 4), doubles(rows, 4)
    runs = [(layer.cell, layer(x, h)), (other, loop(other, x, h, reverse=layer.reverse))]
    assert_all_close(*(with_gradients((y, cell.left()), [x, h, *cell.parameters()]) for cell, y in runs))
    for cell, _ in runs:
        found = cell.v, cell.pair, cell.memories
        cell.v, cell.pair, cell.memories = tree_map_only(torch.Tensor, torch.Tensor.detach, found)


def pair_of(step, **options):
    cell = Neuron(step)
    return Recurrent(cell, **options), copy.deepcopy(cell)


@pytest.fixture
def surveys(monkeypatch):
    calls, run = [], Survey.run
    monkeypatch.setattr(Survey, "run", lambda *given: calls.append(1) or run(*given))
    return calls


@pytest.mark.parametrize(
    "step",
    [
        scratch,
        carried,
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in (carried_from_a_number, carried_as_the_state_too, clock)
        ),
    ],
)
@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_kernels_leave_what_the_loop_does(step, reverse):
    layer, other = pair_of(step, reverse=reverse)
    for steps in (5, 5, 7, 1):
        compare(layer, other, steps)
        assert steps == 1 or is_fused(layer)


@pytest.mark.parametrize("step", [delay, swap, in_place, growing, counting, reading_a_value])
def test_what_kernels_cannot_carry_is_left_to_the_loop(step):
    layer, other = pair_of(step)
    compare(layer, other)
    assert not is_fused(layer)


def test_repeated_calls_need_no_rehearsal_and_follow_changes(surveys):
    layer, x, h = Recurrent(cell := Neuron(scratch)), doubles(5, 3, 4), doubles(3, 4)
    for n in range(5):
        surveys.clear()
        assert layer(x * n, h)[1] is cell.v
        assert cell.pair[1][0].equal(x[-1] * n)
    assert not surveys
    old, cell.pair = cell.pair, [None, None]
    layer(x, h)
    assert cell.pair[1][0].equal(x[-1]) and old[1][0].equal(x[-1] * 4)
    assert copy.deepcopy(cell).gate.equal(cell.gate)


@pytest.mark.slow
def test_scratch_serves_other_batches_and_a_pruned_weight():
    layer, other = pair_of(scratch)
    for rows in (3, 2, 3):
        compare(layer, other, rows=rows)
    assert len(layer._traces.entries) == 1
    for cell in (layer.cell, other):
        prune.l1_unstructured(cell.linear, "weight", 0.5)
    compare(layer, other)
    assert is_fused(layer) and layer.cell.linear.weight.equal(other.linear.weight)


@pytest.mark.slow
def test_with_lengths_scratch_has_each_rows_last_step():
    (layer, other), x, h, lengths = pair_of(scratch), doubles(5, 3, 4), doubles(3, 4), [5, 2, 3]
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    for given in [(x, h, lengths), (packed, h)]:
        layer(*given)
        for row, length in enumerate(lengths):
            loop(other, x[:length, [row]], h[[row]])
            assert_all_close([y[[row]] for y in layer.cell.left()], other.left())
        assert is_fused(layer)


def test_with_lengths_a_carried_attribute_needs_the_loop():
    (layer, other), given = pair_of(carried), (doubles(5, 3, 4), doubles(3, 4), torch.tensor([5, 2, 3]))
    assert_all_close(layer(*given), loop(other, *given))
    assert "lengths" in layer.explain().recurrences[0].reason


@pytest.mark.slow
@pytest.mark.parametrize("step", [scratch, carried])
def test_a_compiled_function_leaves_the_same(step):
    layer, other = pair_of(step)
    layer.compile(backend="eager")
    for _ in range(3):
        compare(layer, other)
    assert is_fused(layer)


@pytest.mark.slow
def test_short_calls_that_always_need_a_close_look_go_to_the_loop():
    layer, other = pair_of(scratch)
    for _ in range(52):
        layer.cell.step = lambda *given: scratch(*given)
        compare(layer, other, 20)
    assert "too few steps" in layer.explain().recurrences[0].reason
    compare(layer, other, 80)
    assert is_fused(layer)
