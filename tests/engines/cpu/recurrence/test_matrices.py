"""A matrix state is taken one row at a time, in as few passes as its sums allow."""

import numpy as np
import pytest

from recurro.engines.cpu import CpuEngine
from recurro.ops import array as a
from recurro.ops.control import scan
from support.random_graphs import Draft
from support.wide_cells import (
    BATCH,
    check_gradients,
    column,
    delta_rule,
    mamba,
    matrix_rnn,
    problem,
    row,
    tanh,
)


@pytest.mark.parametrize(
    "given",
    [
        lambda: problem(delta_rule, "row", keys=19, values=150, lengths=[5, 0, 3], reverse=True),
        pytest.param(
            lambda: problem(delta_rule, "sum", True, keys=150, values=19, steps=1), marks=pytest.mark.slow
        ),
        lambda: problem(mamba, channels=70, size=5, batch=BATCH.dim),
        pytest.param(lambda: problem(matrix_rnn, keys=13, values=70), marks=pytest.mark.slow),
    ],
    ids=["lengths", "one step", "narrow", "weights"],
)
def test_sizes_that_fill_no_vector_give_the_right_gradients(given):
    check_gradients(given(), CpuEngine())


def test_a_state_that_is_read_after_its_update_is_not_overwritten():
    draft = Draft()

    def step(state, current):
        (old,), (k, v) = state, current
        new = tanh(a.flip(old, 1) + column(k) * row(v))
        peaks = a.reduce("max", new, [2])
        return [new], [a.reduce("min", old * peaks, [1], keep=False)]

    lengths = a.bounded(draft.input(2, values=np.array([3, 4])), 0, 4, "lengths")
    sequences = [draft.input(4, 2, n) for n in (17, 21)]
    last, stacks = scan(draft.builder, step, [draft.input(2, 17, 21)], sequences, 4, lengths=lengths)
    compiled = draft.check([*last, *stacks], CpuEngine())
    assert any("one row at a time" in kernel.note for kernel in compiled.kernels)
