"""Windows and gathers at known places have the right gradients, and those need no scatter."""

import numpy as np
import pytest

from recurro.engines.reference import ReferenceEngine
from recurro.ir.dims import Symbol
from recurro.ops import primitives as p
from support.random_graphs import Draft, engine_for
from support.slopes import Problem, WideDraft


def windows(draft, rng, width=13):
    settings = (tuple(map(int, rng.integers(1, top, 2))) for top in (5, 6, 3))
    return draft.builder.emit(p.Window(*settings), draft.input(2, 9, width))


def gather(draft, rng):
    places = rng.permutation(30).reshape(5, 6) % 12
    return draft.builder.emit(
        p.Gather(1), draft.input(2, 4, 4, 3), *map(draft.builder.constant, np.divmod(places, 4))
    )


def scatters(problem):
    return any(x.op == p.Scatter.name for x in problem.halves.backward(problem.guards, [0]).walk())


@pytest.mark.parametrize("make", [windows, gather])
def test_the_gradient_is_the_slope_and_has_no_scatter(make):
    for seed in range(20):
        draft = WideDraft()
        problem = Problem(draft, [make(draft, np.random.default_rng(seed))])
        problem.check()
        assert not scatters(problem)


def test_a_few_rows_of_a_large_table_are_still_scattered():
    draft = WideDraft()
    rows = draft.builder.emit(p.Gather(0), draft.input(100, 2), draft.builder.constant([3, 3, 7]))
    problem = Problem(draft, [rows])
    problem.check()
    assert scatters(problem)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sampled
def test_the_engines_compile_them_for_a_free_width(seed, native_device):
    width, rng = Symbol("n", 8), np.random.default_rng(seed)
    draft = Draft(seed, {width: 11 + seed})
    problem = Problem(draft, [windows(draft, rng, width.dim), gather(draft, rng)])
    for got, want in zip(
        *map(problem.gradients, (engine_for(native_device), ReferenceEngine())), strict=True
    ):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5)
