"""`recurro.InferenceSession` answers as ONNX Runtime's does, and shares one model for each file."""

import logging
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import recurro
from support.graphs import parse_model

X = np.arange(6, dtype=np.float32).reshape(2, 3)
TWO_OUTPUTS = (
    "g (float[n, 3] x) => (float[n, 3] scaled, float[n, 3] negated) { scaled = Mul(x, w) negated = Neg(x) }"
)


def saved(path, scale=2.0, **keywords):
    onnx.save(parse_model(TWO_OUTPUTS, {"w": np.full(3, scale, np.float32)}), path, **keywords)
    return path


def described(arguments):
    return [(x.name, x.type, x.shape) for x in arguments]


def test_a_model_is_described_as_onnx_runtime_describes_it(tmp_path):
    model = parse_model(
        """g (double[n, ?, 3] a, int64 b, bool[2] c, string[1] d, seq(float[2]) e, float16[1] f, uint8[3] w)
            => (double[n, ?, 3] y) { y = Identity(a) }""",
        {"w": np.zeros(3, np.uint8)},
    )
    model.producer_name, model.doc_string, model.model_version = "maker", "what it does", 7
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    onnx.save(model, tmp_path / "m.onnx")
    own, peer = (kind.InferenceSession(tmp_path / "m.onnx") for kind in (recurro, onnxruntime))
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        assert described(getattr(own, method)()) == described(getattr(peer, method)())
    for name in (name for name in dir(peer.get_modelmeta()) if not name.startswith("_")):
        assert getattr(own.get_modelmeta(), name) == getattr(peer.get_modelmeta(), name)
    assert (own.get_providers(), own.get_provider_options()) == (
        peer.get_providers(),
        peer.get_provider_options(),
    )


@pytest.mark.parametrize("names", [None, [], ["negated"], ("negated", "scaled", "negated")])
@pytest.mark.parametrize(
    "x", [X, X.tolist(), np.asfortranarray(X), onnxruntime.OrtValue.ortvalue_from_numpy(X)]
)
def test_outputs_come_in_the_order_asked_for_whatever_form_the_feed_has(tmp_path, names, x):
    data = saved(tmp_path / "m.onnx").read_bytes()
    got = recurro.InferenceSession(data).run(names, {"x": x})
    np.testing.assert_array_equal(got, onnxruntime.InferenceSession(data).run(names, {"x": X}), strict=True)


@pytest.mark.parametrize(
    ("names", "feeds", "words"),
    [
        (["z"], {"x": X}, "'z' is not among the model's outputs"),
        ("scaled", {"x": X}, "expected a list or None"),
        (None, {}, "'x' is missing"),
        (None, [X], "expected a dict"),
        (None, {"x": [[1, 2, 3], [4]]}, "not an array of float32"),
        (None, {"x": X.astype(np.float64)}, "expected dtype float32"),
    ],
)
def test_a_faulty_call_is_an_input_error(tmp_path, names, feeds, words):
    with pytest.raises(recurro.InputError, match=words):
        recurro.InferenceSession(saved(tmp_path / "m.onnx")).run(names, feeds)


def test_what_is_not_offered_says_so(tmp_path):
    with pytest.raises(recurro.UnsupportedError, match=r"io_binding.*out="):
        recurro.InferenceSession(saved(tmp_path / "m.onnx")).io_binding()
    with pytest.raises(recurro.UnsupportedError, match="add_initializer"):
        recurro.SessionOptions().add_initializer("w", X)
    with pytest.warns(UserWarning, match="writes no file for enable_profiling"):
        recurro.InferenceSession(tmp_path / "m.onnx", recurro.SessionOptions(enable_profiling=True))


def test_the_options_have_onnx_runtimes_fields_and_defaults():
    for name in ("SessionOptions", "RunOptions"):
        own, peer = getattr(recurro, name)(), getattr(onnxruntime, name)()
        for field in (x for x in dir(own) if not x.startswith("_") and not callable(getattr(own, x))):
            expected = getattr(peer, field)
            assert getattr(own, field) == getattr(expected, "value", expected)
    for name in ("ExecutionMode", "GraphOptimizationLevel"):
        members = getattr(onnxruntime, name).__members__
        assert {key: int(x) for key, x in members.items()} == getattr(recurro, name).__members__


def test_a_provider_that_is_not_there_is_passed_over_with_a_warning(tmp_path):
    providers = [("DmlExecutionProvider", {"device_id": 0}), ("CPUExecutionProvider", {"arena": "same"})]
    with pytest.warns(UserWarning, match="DmlExecutionProvider"):
        session = recurro.InferenceSession(saved(tmp_path / "m.onnx"), providers=providers)
    assert session.get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(recurro.InputError, match="providers: expected a list"):
        session.set_providers(["CPUExecutionProvider"], [{}, {}])


def test_slips_that_onnx_runtime_forgives_are_forgiven(tmp_path):
    with pytest.warns(UserWarning, match=r"ignores \['opts'\]"):
        session = recurro.InferenceSession(
            saved(tmp_path / "m.onnx"), providers="CPUExecutionProvider", enable_fallback=0, opts=None
        )
    assert session.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize("kind", [recurro, onnxruntime])
@pytest.mark.parametrize("gain", [np.array([2], np.float32), [2]])
def test_a_scalar_may_come_as_an_array_of_one_element(kind, gain):
    model = parse_model("g (float[2] x, float gain) => (float[2] y) { y = Mul(x, gain) }")
    feeds = {"x": np.array([1, 3], np.float32), "gain": gain}
    np.testing.assert_array_equal(kind.InferenceSession(model.SerializeToString()).run(None, feeds), [[2, 6]])


@pytest.mark.parametrize("node", ["Neg(gain)", "Mul(x, gain)", "Clip(x, gain)", "Range(gain, five, gain)"])
def test_the_dims_of_such_an_array_reach_the_outputs_as_in_onnx_runtime(node):
    graph = f"g (float[2] x, float gain) => (float[] y) {{ y = {node} }}"
    data = parse_model(graph, {"five": np.float32(5)}).SerializeToString()
    own, peer = recurro.InferenceSession(data), onnxruntime.InferenceSession(data)
    for shape in [(1,), (), (1,), *[(1, 1)] * node.startswith("Mul")]:
        feeds = {"x": np.float32([1, 3]), "gain": np.full(shape, 2, np.float32)}
        np.testing.assert_array_equal(own.run(None, feeds)[0], peer.run(None, feeds)[0], strict=True)


@pytest.mark.gpu
def test_the_cuda_provider_runs_on_the_gpu(tmp_path):
    assert (recurro.get_device(), recurro.get_available_providers()[0]) == ("GPU", "CUDAExecutionProvider")
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    session = recurro.InferenceSession(saved(tmp_path / "m.onnx"), providers=providers)
    np.testing.assert_array_equal(session.run(["scaled"], {"x": X})[0], 2 * X, strict=True)
    assert {kernel["engine"] for kernel in session.model.explain().to_dict()["kernels"]} == {"cuda"}


@pytest.mark.parametrize("kind", [recurro, onnxruntime])
def test_threads_that_may_not_spin_give_the_same_bits(kind):
    rng = np.random.default_rng(0)
    weights, x = (rng.standard_normal((n, 512)).astype(np.float32) for n in (512, 256))
    model = parse_model("g (float[n, 512] x) => (float[n, 512] y) { y = MatMul(x, w) }", {"w": weights})
    options, results = kind.SessionOptions(), []
    options.intra_op_num_threads = 3
    for allowed in "10":
        options.add_session_config_entry("session.intra_op.allow_spinning", allowed)
        session = recurro.InferenceSession(model.SerializeToString(), options)
        assert (session.model.core.options.threads, session.model.core.options.spinning) == (
            3,
            allowed == "1",
        )
        results += [session.run(None, {"x": x})[0] for _ in range(20)]
    np.testing.assert_allclose(results[0], x @ weights, atol=1e-3)
    assert all(np.array_equal(result, results[0]) for result in results)


def test_sessions_of_one_file_compile_once_even_if_they_start_together_or_never_overlap(
    tmp_path, compilations
):
    path, start = saved(tmp_path / "m.onnx"), threading.Barrier(4)

    def serve(_):
        start.wait()
        return recurro.InferenceSession(path).run(["scaled"], {"x": X})[0]

    with ThreadPoolExecutor(4) as callers:
        np.testing.assert_array_equal(list(callers.map(serve, range(8))), [2 * X] * 8)
    assert compilations() == 1


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("age", [0, 0.06])
def test_a_file_that_has_changed_gives_a_new_model(tmp_path, external, age):
    sessions = []
    for scale in (2, 3):
        (tmp_path / "weights").unlink(missing_ok=True)
        saved(
            tmp_path / "m.onnx", scale, save_as_external_data=external, location="weights", size_threshold=0
        )
        os.utime(tmp_path / "m.onnx", (1, 1))
        time.sleep(age)
        sessions.append(recurro.InferenceSession(tmp_path / "m.onnx"))
    np.testing.assert_array_equal([s.run(["scaled"], {"x": X})[0] for s in sessions], [2 * X, 3 * X])


def test_each_session_of_a_seeded_model_has_the_whole_sequence():
    model = parse_model("g (float[2, 3] x) => (float[2, 3] y) { y = RandomNormalLike <seed = 3.0> (x) }")
    first, second = (recurro.InferenceSession(model.SerializeToString()) for _ in range(2))
    a, b, c, d = (session.run(None, {"x": X})[0].tolist() for session in (first, first, second, second))
    assert a == c != b == d


def test_the_severity_is_that_of_recurros_logger(caplog):
    with caplog.at_level(logging.WARNING, "recurro"):
        recurro.set_default_logger_severity(3)
        assert logging.getLogger("recurro").level == logging.ERROR
