"""`patch_onnxruntime` takes the sessions that it should, leaves the rest, and can be undone."""

import subprocess
import sys
import types

import numpy as np
import onnx
import onnxruntime
import pytest

import recurro
from support.graphs import parse_model

X = np.arange(3, dtype=np.float32)
ORIGINAL = onnxruntime.InferenceSession
DOUBLING = "g (float[3] x) => (float[3] y) { y = Mul(x, w) }"


@pytest.fixture
def path(tmp_path):
    onnx.save(parse_model(DOUBLING, {"w": np.full(3, 2, np.float32)}), tmp_path / "silero.onnx")
    return tmp_path / "silero.onnx"


def test_a_matching_file_is_recurros_and_another_stays_with_one_log_line(path, caplog):
    other = path.with_name("other.onnx")
    other.write_bytes(path.read_bytes())
    with recurro.patch_onnxruntime(only=["silero*"]):
        sessions = [
            onnxruntime.InferenceSession(x, providers=["CPUExecutionProvider"]) for x in (path, other)
        ]
        assert all(isinstance(session, onnxruntime.InferenceSession) for session in sessions)
    assert [isinstance(session, recurro.InferenceSession) for session in sessions] == [True, False]
    np.testing.assert_array_equal([session.run(None, {"x": X})[0] for session in sessions], [2 * X] * 2)
    (line,) = caplog.messages
    assert "other.onnx to ONNX Runtime" in line
    assert type(onnxruntime.InferenceSession(path)) is ORIGINAL


def test_a_name_that_was_imported_earlier_is_patched_and_a_second_patch_replaces_the_first(path, monkeypatch):
    library = types.ModuleType("library")
    library.InferenceSession = ORIGINAL
    monkeypatch.setitem(sys.modules, "library", library)
    recurro.patch_onnxruntime(only=[])
    with recurro.patch_onnxruntime():
        assert isinstance(library.InferenceSession(path_or_bytes=path.read_bytes()), recurro.InferenceSession)
    assert type(library.InferenceSession(path)) is ORIGINAL


def test_a_model_that_needs_the_fallback_stays(caplog):
    model = parse_model("g (string[1] x) => (string[2] y) { y = Concat <axis = 0> (x, x) }")
    with recurro.patch_onnxruntime():
        assert type(onnxruntime.InferenceSession(model.SerializeToString())) is ORIGINAL
    (line,) = caplog.messages
    assert "no engine takes the Concat" in line and "fallback" not in line


def test_onnx_runtime_takes_over_at_a_call_that_needs_the_fallback(caplog):
    model = parse_model(
        """g (float[2, 2] x, bool c) => (float y) {
            y = If(c) <then_branch = a () => (float p) { p = Det(x) },
                       else_branch = b () => (float q) { q = ReduceSum <keepdims = 0> (x) }>
        }"""
    )
    feeds = {"x": np.float32([[2, 0], [0, 4]]), "c": np.array(True)}
    with recurro.patch_onnxruntime():
        session = onnxruntime.InferenceSession(model.SerializeToString())
    assert isinstance(session, recurro.InferenceSession)
    for _ in range(2):
        (y,) = session.run(None, feeds)
        assert y == 8
    assert len(caplog.messages) == 1


def test_a_call_that_recurro_refuses_ends_as_it_would_without_the_patch(caplog):
    model = parse_model("g (float[3] x, float gain) => (float[3] y) { y = Mul(x, gain) }")
    with recurro.patch_onnxruntime():
        session = onnxruntime.InferenceSession(model.SerializeToString())
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument):
        session.run(None, {"x": X[:2], "gain": X[:1]})
    assert not caplog.messages
    np.testing.assert_array_equal(session.run(None, {"x": X, "gain": X}), [X * X])
    (line,) = caplog.messages
    assert "input 'gain': expected shape []" in line


@pytest.mark.parametrize("option", ["optimized_model_filepath", "enable_profiling"])
def test_options_that_ask_for_a_file_get_it(path, option, caplog):
    with recurro.patch_onnxruntime():
        options = onnxruntime.SessionOptions()
        options.profile_file_prefix = written = str(path.with_name("written.onnx"))
        setattr(options, option, option == "enable_profiling" or written)
        onnxruntime.InferenceSession(path, options).end_profiling()
    assert len(list(path.parent.glob("written*"))) == 1
    assert option in caplog.text


def test_options_that_replace_a_weight_keep_their_effect(path, caplog):
    weight = onnxruntime.OrtValue.ortvalue_from_numpy(np.full(3, 5, np.float32))
    with recurro.patch_onnxruntime():
        options = onnxruntime.SessionOptions()
        options.add_initializer("w", weight)
        np.testing.assert_array_equal(
            onnxruntime.InferenceSession(path, options).run(None, {"x": X}), [5 * X]
        )
    assert "add_initializer" in caplog.text


def test_a_derived_class_works_as_before(path, caplog):
    with recurro.patch_onnxruntime():

        class Own(onnxruntime.InferenceSession):
            def __init__(self):
                super().__init__(path)

        np.testing.assert_array_equal(Own().run(None, {"x": X}), [2 * X])
        assert not isinstance(onnxruntime.InferenceSession(path), Own)
    assert "Own derives" in caplog.text


def test_a_bare_pattern_is_refused():
    with pytest.raises(recurro.InputError, match="only: expected a list"):
        recurro.patch_onnxruntime(only="silero*")


def test_onnx_runtime_need_not_be_installed(path):
    script = f"""
import sys; sys.modules["onnxruntime"] = None
import recurro; recurro.patch_onnxruntime()
from onnxruntime import ExecutionMode, InferenceSession, SessionOptions, get_available_providers
options = SessionOptions(); options.execution_mode = ExecutionMode.ORT_SEQUENTIAL
print(*InferenceSession({str(path)!r}, options, get_available_providers()).run(None, {{"x": [1, 2, 3]}}))
"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
        == "[2. 4. 6.]\n"
    )
