"""Threads, new processes, Ctrl-C and a full disk bring no crash, hang, wrong answer or half a file."""

import multiprocessing
import resource
import signal
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import recurro
from support.compare import assert_outputs_match
from support.forking import exit_code_of_fork_while_compiling
from support.graphs import parse_model
from support.layers import Layer
from support.stress import campaign

pytestmark = [pytest.mark.plain_compiling, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]

LAYER = Layer("LSTM", 32, 128)
CALLS = [LAYER.feeds(steps, batch) for steps, batch in [(40, 8), (9, 8), (25, 8), (3, 8)]]
ENDLESS = """g (float[1] x, bool go) => (float[] y) {
    y = Loop("", go, x) <body = b (int64 t, bool on, float[] h) => (bool still, float[] next) {
        highest = ReduceMax <keepdims = 0> (h)
        still = Less(highest, far)
        %s
    }>
}"""
DRIVEN_BY_THE_HOST = (
    "at = NonZero(h) cast = Cast <to = 1> (at) sum = ReduceSum(cast, zero) next = Add(sum, x)"
)


def assert_right(outputs, feeds):
    assert_outputs_match(outputs, LAYER.expected(feeds))


@pytest.fixture(scope="module")
def model():
    compiled = recurro.compile(LAYER.model(), threads=2)
    compiled.run(CALLS[0])
    return compiled


@pytest.fixture
def ctrl_c():
    """Sends one after so many seconds."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


def test_eight_threads_get_right_answers_from_one_model(model):
    with ThreadPoolExecutor(8) as callers:
        results = list(callers.map(model.run, CALLS * 16))
    for n, feeds in enumerate(CALLS):
        for outputs in results[n :: len(CALLS)][:2]:
            assert_right(outputs, feeds)
        assert np.ptp([outputs["Y"] for outputs in results[n :: len(CALLS)]], axis=0).max() < 1e-6


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_new_process_runs_a_model_and_compiles_for_other_sizes(model, method):
    calls = [CALLS[0], LAYER.feeds(5, 1)]
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as child:
        for outputs, feeds in zip(child.map(model.run, calls, timeout=120), calls, strict=True):
            assert_right(outputs, feeds)


def test_a_child_that_is_forked_while_another_thread_compiles_can_compile(monkeypatch):
    def in_child():
        assert_right(model.run(CALLS[1]), CALLS[1])

    model = recurro.compile(LAYER.model())
    assert exit_code_of_fork_while_compiling(monkeypatch, lambda: model.run(CALLS[0]), in_child) == 0


@pytest.mark.parametrize("calls", [3_000, 30_000, 100_000])
def test_ctrl_c_while_compiling_leaves_a_model_that_works_and_no_draft_in_the_cache(cache, calls, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(LAYER.model().SerializeToString())
    model, left = recurro.compile(path), iter(range(calls))

    def count(frame, event, argument):
        if next(left, None) is None and event == "call" and "recurro" in frame.f_code.co_filename:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(count)
        try:
            model.run(CALLS[0])
        finally:
            sys.setprofile(None)
    with ThreadPoolExecutor(1) as other:
        assert_right(other.submit(model.run, CALLS[0]).result(60), CALLS[0])
    assert not list(cache.rglob("*.part"))


@pytest.mark.parametrize(
    ("step", "device"),
    [("next = Tanh(h)", "cpu"), ("next = Tanh(h)", "reference"), (DRIVEN_BY_THE_HOST, "cpu")],
)
def test_ctrl_c_ends_a_loop_that_never_would(ctrl_c, step, device):
    model = recurro.compile(parse_model(ENDLESS % step, {"zero": [0], "far": np.float32(9)}), device=device)
    x = np.ones(1, np.float32)
    model.run({"x": x, "go": np.array(False)})
    with pytest.raises(KeyboardInterrupt):
        ctrl_c(0.2)
        model.run({"x": x, "go": np.array(True)})
    np.testing.assert_array_equal(model.run({"x": x, "go": np.array(False)})["y"], x)


def test_ctrl_c_ends_a_long_recurrence_on_several_threads_and_the_team_goes_on(ctrl_c, model):
    layer = Layer("RNN", 1, 2048, outputs=("Y_h",))
    long, feeds = recurro.compile(layer.model(), threads=2), layer.feeds(2_000_000, 1)
    long.prepare(feeds)
    with pytest.raises(KeyboardInterrupt):
        ctrl_c(0.05)
        long.run(feeds)
    assert_right(model.run(CALLS[0]), CALLS[0])


def test_a_disk_that_fills_during_save_leaves_the_old_plan_and_nothing_else(model, tmp_path):
    def trial(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        with pytest.raises(recurro.PlanError, match=r"cannot save .*: File too large"):
            model.save(tmp_path / "model.rcr")

    (tmp_path / "model.rcr").write_bytes(b"old")
    assert dict(campaign.outcomes(trial, [0])) == {0: campaign.RAN}
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
