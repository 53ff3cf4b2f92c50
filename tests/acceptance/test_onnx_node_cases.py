"""ONNX's own node tests for RNN, LSTM and GRU pass on every engine, at ONNX's tolerances."""

import numpy as np
import pytest
from onnx.backend.test.case import node

# Importing a module registers its cases. The public `collect_testcases` would build those of every op,
# which is slow.
from onnx.backend.test.case.node import gru, lstm, rnn  # noqa: F401

import recurro
from support.compare import assert_outputs_match

CASES = [case for case in node._NodeTestCases if case.model.graph.node[0].op_type in ("RNN", "LSTM", "GRU")]


def test_all_of_onnxs_recurrent_cases_are_collected():
    assert len(CASES) >= 18


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.removeprefix("test_"))
def test_an_onnx_node_case_is_right(case, device):
    model = recurro.compile(case.model, device=device, fallback=False)
    graph = case.model.graph
    for inputs, outputs in case.data_sets:
        feeds = {value.name: np.asarray(array) for value, array in zip(graph.input, inputs, strict=True)}
        want = {value.name: np.asarray(array) for value, array in zip(graph.output, outputs, strict=True)}
        assert_outputs_match(model.run(feeds), want, atol=case.atol, rtol=case.rtol)
