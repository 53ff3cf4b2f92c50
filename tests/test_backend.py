"""ONNX's backend test suite passes through `recurro.backend`, but for the cases listed with their reasons."""

import re
import unittest
import warnings
from pathlib import Path

import numpy as np
import onnx.backend.test
import pytest

import recurro.backend
from support.fallback_cases import ROWS

pytestmark = pytest.mark.filterwarnings("ignore:no engine takes")

SKIPPED = {
    r"test_(bernoulli.*|training_dropout(_default)?(_mask)?)": "it expects one draw of random numbers",
    r"test_logsoftmax_small_.*_expanded.*": "the expanded graph itself cannot meet the tolerance",
    r"test_dft_inverse(_opset19)?": "it expects an FFT's rounding noise where the exact answer is 0",
    r"test_attention_4d_(causal|gqa_with_past_and_present)_fp16.*": (
        "it expects NumPy's float16 rounding, and allows less than two ulps"
    ),
    r"test_(gradient_of_|adagrad|adam|momentum|nesterov_momentum|dequantizepacked_|image_decoder_).*": (
        "no engine takes the op, and ONNX Runtime lacks it, so nothing shows onnx.reference to be right"
    ),
    r"test_loop16_seq_none": "ONNX's runner cannot compare a sequence that holds a scalar",
}

with warnings.catch_warnings(action="ignore"):  # ONNX's cases overflow on purpose while they are made.
    SUITES = onnx.backend.test.BackendTest(recurro.backend).test_cases
    NODE_CASES = onnx.backend.test.loader.load_model_tests(kind="node")
# The suite of whole vision models writes to the home folder, and its weights are all one constant.
CASES = {
    name.removesuffix("_cpu"): suite
    for title, suite in SUITES.items()
    for name in unittest.defaultTestLoader.getTestCaseNames(suite)
    if name.endswith("_cpu") and "Real" not in title
}


@pytest.mark.parametrize("case", CASES, ids=lambda name: name.removeprefix("test_"))
def test_onnx_case_passes(case):
    for pattern, reason in SKIPPED.items():
        if re.fullmatch(pattern, case):
            pytest.skip(reason)
    CASES[case](f"{case}_cpu").debug()


def test_the_manual_lists_the_ops_that_a_test_runs_and_no_other():
    """That is a case above which is not skipped, a row of the fallback's, or a test of the builders."""
    tests = Path(__file__).parent
    listed = set(
        re.findall(
            r"(?m)^\| ([\w.]+) \| (?:builder|function|fallback|as )",
            (tests.parent / "docs/engines.md").read_text(),
        )
    )
    passing = (x for x in NODE_CASES if not any(re.fullmatch(pattern, x.name) for pattern in SKIPPED))
    run = {f"{node.domain}.{node.op_type}".lstrip(".") for case in passing for node in case.model.graph.node}
    assert run <= listed
    words = set(re.findall(r"\w+", " ".join(x.read_text() for x in tests.glob("ops/composites/**/*.py"))))
    assert not {op for op in listed - run - {row.op for row in ROWS} if op.rpartition(".")[2] not in words}


def test_one_node_runs_without_a_model():
    x = np.float32([[1, -2]])
    outputs = recurro.backend.run_node(onnx.helper.make_node("Add", ["x", "x"], ["y"]), [x, x])
    np.testing.assert_array_equal(outputs["y"], x + x)


def test_the_wrong_number_of_inputs_is_refused():
    with pytest.raises(recurro.InputError, match="2 inputs"):
        recurro.backend.run_node(onnx.helper.make_node("Add", ["a", "b"], ["y"]), [np.float32(1)])


def test_an_unknown_device_is_not_supported():
    assert [recurro.backend.supports_device(name) for name in ("CPU", "TPU", "CUDA:999")] == [
        True,
        False,
        False,
    ]
