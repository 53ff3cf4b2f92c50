"""A scan with a large state saves it only at intervals, and its gradients stay right."""

import numpy as np
import pytest

from recurro.engines.reference import ReferenceEngine
from recurro.ir.dims import Symbol
from recurro.ops import array as a
from recurro.ops.builder import pointwise
from recurro.ops.control import scan
from recurro.passes.differentiate import intervals
from support.random_graphs import Draft, engine_for
from support.slopes import Problem, WideDraft

STEPS, LONGEST = Symbol("T", 2), Symbol("L", 2)
ROWS, KEYS, VALUES = 2, 12, 16


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    limits = {"_INTERVAL_BYTES": 0, "_MOST_BYTES": 0, "_LEAST_STEPS": 4, "_LEAST_INTERVALS": 1}
    for name, value in limits.items():
        monkeypatch.setattr(intervals, name, value)


def matrix_cell(draft, reverse=(False,), lengths=None, packed=False):
    groups = (len(reverse),) * (len(reverse) > 1)
    rows = (*groups, 1 if packed else ROWS)
    sequences = [draft.input(STEPS.dim, *rows, *shape) for shape in ((KEYS, 1), (1, VALUES))]
    first, rates = draft.input(*(ROWS,) * packed, *rows, KEYS, VALUES), draft.input(KEYS, VALUES)
    if lengths is not None:
        lengths = np.array(lengths)
        lengths = a.bounded(draft.input(*lengths.shape, values=lengths), 0, STEPS.dim, "lengths")
    if packed:
        draft.input(LONGEST.dim)

    def step(state, current):
        new = pointwise("tanh", pointwise("sigmoid", rates) * state[0] + current[0] * current[1])
        return [new], [a.reduce("add", new * current[0], [-2], keep=False)]

    options = {"reverse": reverse, "lengths": lengths, "longest": LONGEST.dim if packed else 0}
    last, stacks = scan(draft.builder, step, [first], sequences, STEPS.dim, **options)
    return Problem(draft, [*last, *stacks])


def saved_states(problem):
    return sum(problem.draft.size(x.type.size) for x in problem.halves.saved) / (ROWS * KEYS * VALUES)


@pytest.mark.parametrize(
    ("reverse", "lengths"),
    [
        ((False,), None),
        ((True,), None),
        ((True,), [0, 6]),
        ((False, True), None),
        ((False, True), [[10, 3], [8, 5]]),
    ],
    ids=str,
)
def test_a_matrix_state_is_saved_once_for_each_interval(reverse, lengths):
    problem = matrix_cell(WideDraft(sizes={STEPS: 10}), reverse, lengths)
    assert 3 <= saved_states(problem) / len(reverse) < 3.1
    problem.check()


@pytest.mark.parametrize("reverse", [(False,), (False, True)], ids=str)
def test_a_packed_matrix_state_is_saved_once_for_each_interval(reverse):
    draft = WideDraft(sizes={STEPS: 13, LONGEST: 10})
    problem = matrix_cell(draft, reverse, [[0, 3], [3, 10]], packed=True)
    assert 3 <= saved_states(problem) / len(reverse) < 3.2
    problem.check()


def test_a_short_call_saves_every_state_under_a_guard():
    problem = matrix_cell(WideDraft(sizes={STEPS: 4}))
    assert saved_states(problem) >= 4
    assert not all(guard.holds({STEPS: 5}) for guard in problem.guards.recorded)


def test_the_engines_run_the_intervals_again(native_device):
    problem = matrix_cell(Draft(sizes={STEPS: 10}), (True,), [9, 6])
    engines = (engine_for(native_device), ReferenceEngine())
    for got, want in zip(*map(problem.gradients, engines), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max())
