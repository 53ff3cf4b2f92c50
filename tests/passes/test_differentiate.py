"""Gradients agree with central differences in float64, and compiled passes with the reference engine's."""

import numpy as np
import pytest

from recurro.engines.reference import ReferenceEngine
from recurro.errors import UnsupportedError
from recurro.ops import array as a
from recurro.ops import primitives as p
from recurro.ops.builder import pointwise
from recurro.ops.composites.activations import celu, elu, gelu, mish, softplus
from recurro.ops.control import scan, while_loop
from recurro.passes.differentiate.pointwise import PARTIALS
from support.conv_cells import conv_gru
from support.random_graphs import RandomGraph, engine_for, zero_padded
from support.slopes import Problem, WideDraft, WideGraph


@pytest.mark.parametrize("seeds", [range(first, first + 50) for first in range(0, 200, 50)], ids=str)
def test_a_random_graphs_gradients_are_its_slopes(seeds):
    for seed in seeds:
        draft = WideGraph(seed)
        Problem(draft, draft.outputs, recompute=seed % 4 == 0).check()


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.sampled
def test_the_engines_compile_both_passes_of_a_random_graph(seed, native_device):
    draft = RandomGraph(seed)
    problem = Problem(draft, draft.outputs)
    engines = (engine_for(native_device), ReferenceEngine())
    for got, want in zip(*map(problem.gradients, engines), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max(initial=1))


@pytest.mark.parametrize("function", sorted(PARTIALS.keys() - {"select", "detach", "rescale", "instead"}))
def test_each_scalar_function_has_its_slope(function):
    draft = WideDraft()
    operands = [draft.input(9, values=np.abs(draft.numbers([9])) + 0.2) for _ in PARTIALS[function]]
    Problem(draft, [pointwise(function, *operands)]).check()


@pytest.mark.parametrize("zeros", range(3))
def test_a_product_with_zeros_among_its_factors_has_its_slope(zeros):
    draft = WideDraft()
    x = draft.input(3, 5, values=draft.numbers([3, 5]) * (np.arange(5) >= zeros))
    Problem(draft, [a.reduce("mul", x, [1])]).check()


@pytest.mark.parametrize("combine", ["set", "add", "min", "max"])
def test_a_scatter_has_its_slope(combine):
    draft = WideDraft()
    places = a.bounded(draft.input(3, values=np.array([4, 0, 2])), 0, 4, "places")
    Problem(
        draft, [draft.builder.emit(p.Scatter(0, combine), draft.input(5, 2), draft.input(3, 2), places)]
    ).check()


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("body", ["nested", "mixing"])
def test_a_scan_that_nests_or_mixes_its_rows_has_its_slope(body, ragged):
    draft = WideDraft()
    x, w, first = draft.input(4, 3, 5), draft.input(5, 5), draft.input(3, 5)
    ends = a.bounded(draft.input(3, values=np.array([4, 0, 2])), 0, 4, "lengths") if ragged else None

    def inner(carries, _):
        return [pointwise("tanh", carries[0] @ w)], []

    def step(carries, current):
        h = carries[0] + current[0]
        h = (
            scan(draft.builder, inner, [h], [], 3)[0][0]
            if body == "nested"
            else h * a.reduce("add", h @ w, [0])
        )
        return [pointwise("sin", h)], [h]

    last, stacks = scan(
        draft.builder, step, [first], [zero_padded(x, ends) if ragged else x], 4, lengths=ends
    )
    Problem(draft, [*last, *stacks]).check()


@pytest.mark.parametrize("ragged", [False, True])
def test_a_convolutional_cell_has_its_slope_and_keeps_only_its_cycle_in_the_reverse_scan(
    ragged, native_device
):
    draft = WideDraft()
    problem = Problem(draft, conv_gru(draft, (2, 3, 4, 5), 2, ragged=ragged))
    problem.check()
    backward = problem.halves.backward(problem.guards, list(problem.seeds))
    (reverse,) = (node for node in backward.nodes if node.regions)
    assert reverse.attributes["carries"] == 1
    assert [node.op for node in reverse.regions[0].nodes if "conv" in node.op] == ["conv", "conv"]
    engines = (engine_for(native_device), ReferenceEngine())
    for got, want in zip(*map(problem.gradients, engines), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("stride", "dilation", "taps"), [(2, 1, 3), (3, 2, 2), (4, 2, 3), (3, 1, 1)])
def test_a_strided_convolution_has_its_slope(stride, dilation, taps):
    draft = WideDraft()
    op = p.Conv((stride, 1), (dilation, 2), (3, 0), (1, 4), 2)
    Problem(draft, [draft.builder.emit(op, draft.input(2, 4, 9, 3), draft.input(6, 2, taps, 2))]).check()


def test_a_loop_that_ends_with_the_data_is_refused():
    draft = WideDraft()
    _, last = while_loop(
        lambda s: [s[1] * s[1] < 20, s[1] * 2], [draft.builder.constant(True), draft.input()]
    )
    with pytest.raises(UnsupportedError, match="end depends on the data"):
        Problem(draft, [last])


@pytest.mark.parametrize("function", [elu, celu, softplus, mish, gelu])
def test_an_activation_has_its_slope_where_its_other_branch_overflows(function):
    draft = WideDraft()
    Problem(draft, [function(draft.input(4, values=np.array([-900.0, -1, 1, 900])))]).check()
