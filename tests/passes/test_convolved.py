"""A scan with convolutions gives the same results, though its steps copy no operand."""

import numpy as np
import pytest

from recurro.engines.reference import Interpreter
from recurro.ir.dtype import DType
from recurro.ir.guards import Guards
from recurro.ops import array as a
from recurro.ops import primitives as p
from recurro.ops.builder import pointwise
from recurro.ops.control import scan
from recurro.passes.convolved import in_place_operands
from support.conv_cells import conv_gru
from support.random_graphs import Draft


@pytest.mark.parametrize("ragged", [False, True])
def test_each_convolution_reads_a_carry_a_sequence_or_what_the_step_computed(ragged):
    draft = Draft()
    graph, _ = draft.finish(conv_gru(draft, (2, 3, 4, 5), 6, DType.F16, ragged=ragged))
    arranged = in_place_operands(graph, Guards())
    (body,) = (node.regions[0] for node in arranged.nodes if node.regions)
    read = [node.operands[0] for node in body.nodes if node.op == p.Conv.name]
    assert [x in body.inputs for x in read] == [True, True, True, False]
    assert {x.dtype for x in read} == {DType.F16}
    for got, want in zip(*(Interpreter(x, {})(draft.feeds) for x in (arranged, graph)), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-3)


def test_parts_that_the_step_computes_stay_joined():
    draft = Draft()
    w = draft.input(3, 6, 1)

    def step(state, _):
        joined = a.concat([pointwise("sin", state[0]), pointwise("cos", state[0])], 1)
        return [draft.builder.emit(p.Conv((1,), (1,), (0,), (0,), 1), joined, w)], []

    graph, _ = draft.finish(scan(draft.builder, step, [draft.input(2, 3, 5)], [], 4)[0])
    assert sum(node.op == p.Conv.name for node in in_place_operands(graph, Guards()).walk()) == 1
