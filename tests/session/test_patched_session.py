"""Under the patch, a program gets from its session what it gets from ONNX Runtime's."""

import abc
import copy
import gc
import pickle
import queue
import weakref

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import recurro
from support.graphs import parse_model

X = np.arange(6, dtype=np.float32).reshape(2, 3)
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
#: The output's declared dims say less than ONNX Runtime infers.
SCALING = "g (float[n, 3] x) => (float[?, classes] y) { y = Mul(x, w) }"


def saved(path, scale=2, graph=SCALING, **keywords):
    model = parse_model(graph, {"w": np.full(3, scale, np.float32)})
    model.producer_name = f"maker {scale}"
    onnx.helper.set_model_props(model, {"rate": "16000"})
    path.with_name("weights").unlink(missing_ok=True)
    onnx.save(model, path, location="weights", size_threshold=0, **keywords)
    return path


def described(ports):
    return [(x.name, x.type, x.shape) for x in ports]


def bound(session):
    binding, y = session.io_binding(), np.zeros_like(X)
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    return y.tolist()


def called_back(session):
    results, feeds = queue.Queue(), {"x": X}
    session.run_async(None, feeds, lambda ys, data, error: results.put((ys[0].tolist(), data, error)), 7)
    return results.get(timeout=60)


def by_vectors(session):
    capi = ort.capi.onnxruntime_pybind11_state
    feeds, fetches = capi.OrtValueVector(), capi.OrtValueVector()
    feeds.push_back(ort.OrtValue.ortvalue_from_numpy(X)._get_c_value())
    device = ort.OrtDevice.make("cpu", 0)._get_c_device()
    session.run_with_ortvaluevector(ort.RunOptions(), ["x"], feeds, ["y"], fetches, [device])
    return fetches[0].numpy().tolist()


def run(session, options=None):
    return session.run(None, {"x": X}, options)[0].tolist()


def stopped(session):
    options = ort.RunOptions()
    options.terminate = True
    return run(session, options)


def value():
    return ort.OrtValue.ortvalue_from_numpy(X)


#: A use of each public method of ONNX Runtime's class, and then other things that programs do.
USES = {
    "create_ortvalue_from_shape_and_type": lambda s: s.create_ortvalue_from_shape_and_type(
        [2], np.float32, "cpu"
    ).shape(),
    "disable_fallback": lambda s: (s.disable_fallback(), s._enable_fallback),
    "enable_fallback": lambda s: (s.enable_fallback(), s._enable_fallback),
    "end_profiling": lambda s: s.end_profiling(),
    "get_input_epdevices": lambda s: len(s.get_input_epdevices()),
    "get_input_memory_infos": lambda s: [x.name for x in s.get_input_memory_infos()],
    "get_inputs": lambda s: described(s.get_inputs()),
    "get_modelmeta": lambda s: (s.get_modelmeta().producer_name, s.get_modelmeta().custom_metadata_map),
    "get_output_memory_infos": lambda s: [x.name for x in s.get_output_memory_infos()],
    "get_outputs": lambda s: described(s.get_outputs()),
    "get_overridable_initializers": lambda s: described(s.get_overridable_initializers()),
    "get_profiling_start_time_ns": lambda s: s.get_profiling_start_time_ns(),
    "get_provider_graph_assignment_info": lambda s: len(s.get_provider_graph_assignment_info()),
    "get_provider_options": lambda s: s.get_provider_options(),
    "get_providers": lambda s: s.get_providers(),
    "get_session_options": lambda s: type(s.get_session_options()),
    "get_tuning_results": lambda s: s.get_tuning_results(),
    "io_binding": lambda s: type(s.io_binding()),
    "release_captured_graph": lambda s: s.release_captured_graph(),
    "run": run,
    "run_async": called_back,
    "run_with_iobinding": bound,
    "run_with_ort_values": lambda s: s.run_with_ort_values(["y"], {"x": value()})[0].numpy().tolist(),
    "run_with_ortvaluevector": by_vectors,
    "set_ep_dynamic_options": lambda s: s.set_ep_dynamic_options({"ep.dynamic.workload_type": "Default"}),
    "set_providers": lambda s: (s.set_providers([CPU]), run(s), bound(s)),
    "set_tuning_results": lambda s: s.set_tuning_results([]),
    "an OrtValue as a feed": lambda s: s.run(None, {"x": value()})[0].tolist(),
    "a wrong dtype": lambda s: s.run(None, {"x": X.astype(int)}),
    "a missing feed": lambda s: s.run(None, {}),
    "an unknown output": lambda s: s.run(["z"], {"x": X}),
    "terminate": stopped,
    "a binding of its own": lambda s: s.run_with_iobinding(ort.IOBinding(s)),
    "the native session": lambda s: s._sess.run(["y"], {"x": X}, None)[0].tolist(),
    "the path": lambda s: (s._model_path, s._model_bytes),
    "its type": lambda s: (
        isinstance(s, ort.capi.onnxruntime_inference_collection.Session),
        type(s).__name__,
    ),
    "another of its type": lambda s: run(type(s)(s._model_path)),
    "an attribute that it lacks": lambda s: s.graph,
    "an attribute of the program's": lambda s: (setattr(s, "model", 1), s.model, run(s)),
    "freeing it": lambda s: (delattr(s, "_sess"), hasattr(s, "_sess")),
    "a copy": lambda s: run(copy.copy(s)),
    "a pickle": pickle.dumps,
}


def outcome(use, *arguments):
    try:
        return use(*arguments)
    except Exception as error:  # noqa: BLE001
        return type(error)


def both(*arguments, **keywords):
    """Gives ONNX Runtime's session and the patch's."""
    peer = ort.InferenceSession(*arguments, **keywords)
    with recurro.patch_onnxruntime():
        own = ort.InferenceSession(*arguments, **keywords)
    assert isinstance(own, recurro.InferenceSession)
    return peer, own


def test_every_public_method_has_a_use_and_every_attribute_is_there(tmp_path):
    peer, own = both(saved(tmp_path / "m.onnx"))
    assert {name for name in dir(peer) if not name.startswith("_")} <= USES.keys()
    assert [name for name in dir(peer) if not hasattr(own, name)] == []


@pytest.mark.parametrize(
    ("fate", "external"), [("kept", False), ("deleted", False), ("changed", False), ("deleted", True)]
)
def test_each_use_ends_as_on_onnx_runtime_whatever_becomes_of_the_file(tmp_path, fate, external):
    path = saved(tmp_path / "m.onnx", save_as_external_data=external)
    (options := ort.SessionOptions()).intra_op_num_threads = 2  # run_async needs a pool.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    sessions = {name: both(path, options) for name in USES}
    if fate == "deleted":
        for file in tmp_path.iterdir():
            file.unlink()
    elif fate == "changed":
        saved(path, 3, save_as_external_data=external)
    want, got = ({name: outcome(use, sessions[name][n]) for name, use in USES.items()} for n in (0, 1))
    assert got == want
    assert {str(got[name]) for name in ("run", "run_with_iobinding")} == {str((2 * X).tolist())}


def test_onnx_runtime_loads_a_model_once_until_a_program_needs_it(tmp_path, cache, monkeypatch, caplog):
    path, loads, native = saved(tmp_path / "m.onnx", 5), [], ort.capi._pybind_state.InferenceSession

    def counted(options, model, *rest):
        loads.append(model == path.read_bytes())
        return native(options, model, *rest)

    monkeypatch.setattr(ort.capi._pybind_state, "InferenceSession", counted)
    for threads in (1, 1, 2):  # The last one shares no model with the others, but finds the cache.
        (options := ort.SessionOptions()).intra_op_num_threads = threads
        with recurro.patch_onnxruntime():
            session = ort.InferenceSession(path, options)
        assert (run(session), described(session.get_outputs())[0][2][1]) == ((5 * X).tolist(), 3)
    assert (sum(loads), caplog.messages) == (1, [])
    assert bound(session) == bound(session) == run(session)
    assert sum(loads) == 2
    (line,) = caplog.messages
    assert "the run_with_iobinding calls of m.onnx" in line


def test_a_dropped_session_is_freed_without_the_collector(tmp_path):
    _, session = both(saved(tmp_path / "m.onnx"))
    bound(session)
    gc.disable()
    try:
        native, session = weakref.ref(session._peer()), None
        assert native() is None
    finally:
        gc.enable()


def test_options_count_as_they_were_when_the_session_was_made(tmp_path):
    options, weight = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.full(3, 5, np.float32))
    options.add_free_dimension_override_by_name("n", 2)
    peer, own = both(saved(tmp_path / "m.onnx"), options)
    options.add_initializer("w", weight)
    options.optimized_model_filepath = str(tmp_path / "written.onnx")
    for name in ("get_inputs", "get_outputs", "run_with_iobinding"):
        assert USES[name](own) == USES[name](peer)
    assert not (tmp_path / "written.onnx").exists()


@pytest.mark.parametrize("method", [name for name in dir(ort.SessionOptions) if "initializer" in name])
def test_options_made_before_the_patch_replace_a_weight_too(tmp_path, method, caplog):
    options, fives = ort.SessionOptions(), np.full(3, 5, np.float32)
    weight, data = ort.OrtValue.ortvalue_from_numpy(fives), fives.tobytes()
    arguments = {"add_initializer": ("w", weight), "add_external_initializers": (["w"], [weight])}
    getattr(options, method)(*arguments.get(method, (["weights"], [data], [len(data)])))
    with recurro.patch_onnxruntime():
        session = ort.InferenceSession(saved(tmp_path / "m.onnx", save_as_external_data=True), options)
    assert run(session) == (5 * X).tolist()
    assert "its options" in caplog.text


@pytest.mark.parametrize(
    "model",
    [
        b"not a model",
        "missing.onnx",
        7,
        parse_model("g (uint64[2] x) => (uint64[2] y) { y = BitwiseNot(x) z = Relu(x) }").SerializeToString(),
        onnx.ModelProto(
            ir_version=99,
            graph=parse_model("g (float[2] x) => (float[2] y) { y = Neg(x) }").graph,
            opset_import=[onnx.helper.make_opsetid("", 17)],
        ).SerializeToString(),
    ],
    ids=["damaged", "missing", "a number", "ill-typed", "too new"],
)
def test_a_model_that_onnx_runtime_refuses_raises_its_error_on_opening(model, caplog):
    want = outcome(ort.InferenceSession, model)
    with recurro.patch_onnxruntime():
        assert outcome(ort.InferenceSession, model) is want
    assert issubclass(want, Exception) and not caplog.messages


@pytest.mark.parametrize("provider", [CUDA, "TensorrtExecutionProvider", "CoreMLExecutionProvider"])
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_an_accelerator_that_only_onnx_runtime_has_keeps_its_session(tmp_path, monkeypatch, caplog, provider):
    monkeypatch.setattr("recurro.session.providers.has_first_gpu", lambda: False)
    path, providers = saved(tmp_path / "m.onnx"), [(provider, {"device_id": 1}), CPU]
    _, moved = both(path, providers=providers)  # Neither has it yet.
    monkeypatch.setattr(ort, "get_available_providers", lambda: [provider, CPU])
    former_run = moved.run
    with recurro.patch_onnxruntime():
        kept = ort.InferenceSession(path, providers=providers)
        assert isinstance(ort.InferenceSession(path, providers=providers[::-1]), recurro.InferenceSession)
    moved.set_providers(providers)
    assert type(kept) is type(moved) is ort.InferenceSession
    assert run(moved) == former_run(None, {"x": X})[0].tolist() == (2 * X).tolist()
    assert [f"it asks for {provider}" in line for line in caplog.messages] == [True, True]


def test_an_accelerator_that_onnx_runtime_chooses_by_itself_keeps_its_session(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(ort.InferenceSession, "get_providers", lambda session: [CUDA, CPU], raising=False)
    with recurro.patch_onnxruntime():
        assert type(ort.InferenceSession(saved(tmp_path / "m.onnx"))) is ort.InferenceSession
    assert f"ONNX Runtime runs it on {CUDA}" in caplog.text


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_that_asks_for_the_gpu_runs_there(tmp_path):
    _, session = both(saved(tmp_path / "m.onnx"), providers=[CUDA, CPU])
    assert run(session) == bound(session) == (2 * X).tolist()
    assert {kernel["engine"] for kernel in session.model.explain().to_dict()["kernels"]} == {"cuda"}


def test_any_fault_of_recurros_hands_over_with_the_weights_that_were_opened(tmp_path, monkeypatch, caplog):
    _, session = both(saved(tmp_path / "m.onnx", 7))
    saved(tmp_path / "m.onnx", 3)
    monkeypatch.setattr("recurro.compiler.variants.cache.VariantCache.obtain", lambda *arguments: 1 / 0)
    assert run(session) == run(session) == (7 * X).tolist()
    (line,) = caplog.messages
    assert "ZeroDivisionError" in line


def test_an_adapter_in_the_run_options_takes_effect(tmp_path):
    graph = "g (float[2, 3] x, float[3] w) => (float[2, 3] y) { y = Mul(x, w) }"
    peer, own = both(saved(tmp_path / "m.onnx", graph=graph))
    fives, file, adapter = np.full(3, 5, np.float32), ort.AdapterFormat(), ort.LoraAdapter()
    file.set_parameters({"w": ort.OrtValue.ortvalue_from_numpy(fives)})
    file.export_adapter(str(tmp_path / "adapter"))
    adapter.Load(str(tmp_path / "adapter"))
    (options := ort.RunOptions()).add_active_adapter(adapter)
    assert run(own, options) == run(peer, options) == (5 * X).tolist()


def test_onnx_runtimes_seed_makes_the_draws_repeat(tmp_path):
    path = saved(
        tmp_path / "m.onnx", graph="g (float[2, 3] x) => (float[2, 3] y) { y = RandomNormalLike(x) }"
    )
    draws = []
    for seed in (1, 1, 2):
        ort.set_seed(seed)
        _, session = both(path)
        draws.append([run(session), run(session)])
    assert draws[0] == draws[1] != draws[2] and draws[0][0] != draws[0][1]


def test_a_class_may_derive_from_the_session_and_from_an_abstract_one(tmp_path):
    with recurro.patch_onnxruntime():

        class Own(ort.InferenceSession, abc.ABC):
            def run(self, *arguments):
                return [-y for y in super().run(*arguments)]

        assert run(Own(saved(tmp_path / "m.onnx"))) == (-2 * X).tolist()


def test_a_program_may_fill_in_a_shape_that_it_was_given(tmp_path):
    with recurro.patch_onnxruntime():
        session = ort.InferenceSession(saved(tmp_path / "net.onnx"))
    before = described(session.get_inputs())
    session.get_inputs()[0].shape[0] = 99
    assert described(session.get_inputs()) == before and 99 not in session.get_inputs()[0].shape


def test_a_run_that_a_program_puts_on_the_class_is_called(tmp_path, monkeypatch):
    with recurro.patch_onnxruntime():
        session = ort.InferenceSession(saved(tmp_path / "net.onnx"))
    monkeypatch.setattr(ort.InferenceSession, "run", lambda *_: ["mocked"])
    assert session.run(None, {}) == ["mocked"]
