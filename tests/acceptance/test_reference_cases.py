"""Every reference case is right on every engine, and every invalid one is refused with its cause."""

import numpy as np
import pytest

import recurro
from support.compare import assert_outputs_match
from support.shared_cases import data_sets, index_of


def assert_case_is_right(shared, case, device):
    folder = shared / "cases" / case["name"]
    model = recurro.compile(folder / "model.onnx", device=device, fallback=False)
    for feeds, want in data_sets(folder):
        assert_outputs_match(model.run(feeds), want, atol=case["atol"], rtol=case["rtol"])


def assert_cause_is_named(error, case):
    message = str(error).lower()
    assert any(mention in message for mention in case["mentions"]), message


@pytest.mark.parametrize("case", index_of("cases", group="layer"))
def test_a_layer_case_is_right(shared, case, device):
    assert_case_is_right(shared, case, device)


@pytest.mark.parametrize("case", index_of("cases", group="graph"))
def test_a_graph_case_is_right(shared, case, device):
    assert_case_is_right(shared, case, device)


@pytest.mark.parametrize("case", index_of("invalid", when="compile"))
def test_a_faulty_model_is_refused_by_compile(shared, case, device):
    path = shared / "invalid" / case["name"] / "model.onnx"
    with pytest.raises((recurro.ModelError, recurro.UnsupportedError)) as refusal:
        recurro.compile(path, device=device)
    # The folder is named after the fault, so quoting the path does not count as naming the cause.
    assert_cause_is_named(str(refusal.value).replace(str(path.parent), ""), case)


@pytest.mark.parametrize("case", index_of("invalid", when="run"))
def test_a_faulty_feed_is_refused_by_run(shared, case, device):
    folder = shared / "invalid" / case["name"]
    model = recurro.compile(folder / "model.onnx", device=device)
    with np.load(folder / "feeds.npz") as feeds, pytest.raises(recurro.InputError) as refusal:
        model.run(dict(feeds))
    assert_cause_is_named(refusal.value, case)
