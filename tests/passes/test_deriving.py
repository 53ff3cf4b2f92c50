"""A derivative's own gradients are its slopes, and its tangents are the slopes of the graph."""

import numpy as np
import pytest

from recurro.engines.reference import Interpreter, ReferenceEngine
from recurro.ir.graph import TensorType
from recurro.ops import array as a
from recurro.ops import primitives as p
from recurro.ops.builder import Builder, pointwise
from recurro.ops.control import scan
from recurro.passes.batch import inline
from recurro.passes.differentiate import derive, intervals
from support.conv_cells import conv_gru
from support.slopes import Problem, WideDraft, WideGraph


def check(draft, outputs):
    first = Problem(draft, outputs)
    gradients = first.gradients(ReferenceEngine())

    tangents = {n: draft.numbers(draft.feeds[n].shape) for n in first.wrt}
    got = Interpreter(derivative_of(first, forward=True), draft.sizes)([*draft.feeds, *tangents.values()])
    assert sum((y * seed).sum() for y, seed in zip(got, first.seeds.values(), strict=True)) == pytest.approx(
        sum((g * t).sum() for g, t in zip(gradients, tangents.values(), strict=True)), rel=1e-9, abs=1e-9
    )

    graph = derivative_of(first, forward=False)
    feeds = [*draft.feeds, *first.seeds.values()]
    for x, y in zip(Interpreter(graph, draft.sizes)(feeds), gradients, strict=True):
        np.testing.assert_allclose(x, y, atol=1e-9 * np.abs(y).max(initial=1))
    second = WideDraft(sizes=draft.sizes)
    second.builder = Builder(first.guards)
    inputs = [second.input(*x.shape, values=values) for x, values in zip(graph.inputs, feeds, strict=True)]
    Problem(second, inline(second.builder, graph, inputs)).check()


def derivative_of(problem, forward):
    builder, function = Builder(problem.guards), problem.graph.copied()
    op = p.Differential(tuple(problem.wrt), tuple(problem.seeds), forward)
    taken = [function.inputs[n] for n in op.inputs] if forward else [function.outputs[n] for n in op.outputs]
    operands = [builder.input(TensorType(x.dtype, x.shape)) for x in (*function.inputs, *taken)]
    return derive(builder.finish(builder.emit_many(op, operands, [function])), problem.guards)


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 60), marks=pytest.mark.slow)], ids=str)
def test_a_random_graph_has_tangents_and_second_derivatives(seeds):
    for seed in seeds:
        draft = WideGraph(seed)
        check(draft, draft.outputs)


@pytest.mark.parametrize("ragged", [False, True])
def test_so_has_a_convolutional_cell(ragged):
    draft = WideDraft()
    check(draft, conv_gru(draft, (2, 3, 4, 5), 2, ragged=ragged))


@pytest.mark.parametrize("reverse", [False, True])
def test_so_has_a_matrix_state_that_is_saved_at_intervals(reverse, monkeypatch):
    for name, value in (("_INTERVAL_BYTES", 0), ("_MOST_BYTES", 0), ("_LEAST_STEPS", 2)):
        monkeypatch.setattr(intervals, name, value)
    draft = WideDraft()
    first, keys = draft.input(2, 12, 12), draft.input(11, 2, 1, 12)

    def step(state, current):
        new = pointwise("tanh", state[0] + a.move_axis(current[0], 1, 2) @ current[0])
        return [new], [current[0] @ new]

    last, stacks = scan(draft.builder, step, [first], [keys], 11, reverse=[reverse])
    graph = derivative_of(Problem(draft, [*last, *stacks]), forward=False)
    assert any(x.regions for node in graph.nodes for region in node.regions for x in region.nodes)
    check(draft, [*last, *stacks])
