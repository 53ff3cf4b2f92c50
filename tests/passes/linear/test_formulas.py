"""A chunk of matrix products gives what its steps give one by one."""

import numpy as np
import pytest

from recurro.compiler.pipeline import Unit, run_passes
from recurro.engines.reference import ReferenceEngine
from recurro.ir.dims import Symbol
from recurro.ir.guards import Guards
from support.chunked import chunked_graph, drawn, looped, signature_of, widths
from support.random_graphs import engine_for

STEPS = Symbol("steps", 1, likely=64)


def check(engine, size, items=(2, 3), **form):
    sizes, guards = widths(20, 7, **form), Guards({STEPS: 64})
    graph = chunked_graph(guards, STEPS.dim, items, sizes, size)
    code = run_passes(Unit(graph, signature_of(graph), guards), engine=lambda: engine).code
    for steps in (1, size, 2 * size + 5):
        first, x = drawn(steps, items, sizes)
        got = code.executable.run([first, *x.values()], {STEPS: steps}, [None, None], None)
        for actual, expected in zip(got, looped(first, x), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("delta", [None, "head", "channel"])
@pytest.mark.parametrize("value_gate", [False, True])
@pytest.mark.parametrize("gate", [None, "head", "channel"])
def test_every_mixture_of_gates_and_feedback_matches_the_loop(gate, value_gate, delta):
    check(ReferenceEngine(), 64 if delta is None else 8, (2,), gate=gate, value_gate=value_gate, delta=delta)


@pytest.mark.parametrize("form", [{"gate": "channel"}, {"gate": "head", "delta": "head"}], ids=str)
def test_the_engines_run_a_chunk_scan(native_device, form):
    check(engine_for(native_device), 32, **form)
