"""A real cluster, on loopback, gives one result for each recording, whatever happens to its workers."""

import functools
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import recurro
from support.graphs import parse_model
from support.running_total import GRAPH, PAIRS, W, compiled, frames_of

distributed = pytest.importorskip("distributed")
map_recordings = pytest.importorskip("recurro.dask").map_recordings


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            local_directory=tmp_path_factory.mktemp("workers"),
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def recordings(tmp_path):
    paths = [tmp_path / f"{n}.npy" for n in range(24)]
    for n, path in enumerate(paths):
        np.save(path, frames_of(1 + 7 * n, 1, seed=n))
    return paths


@pytest.fixture
def totals():
    """It is local, so that it travels by value: the workers cannot import this module."""
    pairs = dict(PAIRS)
    return lambda model, path: model.stream(pairs).push_many({"x": np.load(path)})["y"]


def assert_right(result):
    assert result.error is None
    np.testing.assert_array_equal(result.value, np.cumsum(np.load(result.recording) @ W, 0))


def test_a_recording_that_cannot_be_read_is_reported_and_stops_no_other(
    client, recordings, totals, tmp_path, caplog, capsys
):
    (path := tmp_path / "model.onnx").write_bytes(
        parse_model(GRAPH, {"w": W, "zero": [0]}).SerializeToString()
    )
    recordings[3].unlink()
    recordings[5].write_text("not an array")
    recordings.append(recordings[0])
    results = map_recordings(totals, path, iter(recordings))
    assert [result.recording for result in results] == recordings
    assert [type(results.pop(n).error) for n in (5, 3)] == [ValueError, FileNotFoundError]
    for result in results:
        assert_right(result)
    reports = sorted(record.message for record in caplog.records if record.name == "recurro")
    assert [report.partition(" failed")[0] for report in reports] == [str(recordings[n]) for n in (3, 5)]
    assert "100%" in capsys.readouterr().err


def test_each_worker_makes_one_model_and_compiles_it_once(client, recordings, totals):
    def work(model, path):
        totals(model, path)
        return os.getpid(), id(model), id(model.core.runner.latest_lifted.cache.latest)

    make = functools.partial(recurro.compile, parse_model(GRAPH, {"w": W, "zero": [0]}))
    seen = {result.value for result in map_recordings(work, make, recordings, progress=False)}
    assert len(seen) == len({pid for pid, _, _ in seen}) == 2
    left = client.run(lambda dask_worker: [name for name in dask_worker.plugins if "recurro" in name])
    assert list(left.values()) == [[], []]


def test_work_that_fails_is_tried_again_if_asked(client, tmp_path):
    def flaky(model, path):
        if not path.exists():
            path.touch()
            raise OSError("the disk is busy")
        return path.name

    for retries, value in ((0, None), (1, "1")):
        (result,) = map_recordings(flaky, compiled(), [tmp_path / str(retries)], retries=retries)
        assert result.value == value


def test_work_that_calls_exit_fails_alone_and_ends_no_worker(client):
    workers = client.run(os.getpid)
    results = map_recordings(lambda _, name: name or sys.exit("cannot read"), compiled(), ["", "a"])
    assert [(str(x.error), x.value) for x in results] == [
        ("the work called sys.exit('cannot read')", None),
        ("None", "a"),
    ]
    assert client.run(os.getpid) == workers


def test_no_recordings_give_no_results(client, totals):
    assert map_recordings(totals, compiled(), []) == []


def test_a_bad_model_or_argument_is_refused_before_any_work(client, totals):
    for model in ("missing.onnx", functools.partial(recurro.compile, "missing.onnx")):
        with pytest.raises(recurro.ModelError, match=r"missing\.onnx"):
            map_recordings(totals, model, ["a.npy"])
    for recordings in ("a.npy", Path("folder")):
        with pytest.raises(recurro.InputError, match="recordings: expected a list"):
            map_recordings(totals, compiled(), recordings)
    with pytest.raises(recurro.InputError, match="work: expected a function"):
        map_recordings(compiled(), totals, [])


def test_with_a_worker_killed_every_recording_still_comes_out_exactly_once(client, recordings, totals):
    fatal, marker = recordings[12], recordings[12].with_suffix(".killed")

    def work(model, path):
        if path == fatal and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return totals(model, path)

    results = map_recordings(work, compiled("cpu"), recordings, client=client, progress=False)
    assert marker.exists()
    assert [result.recording for result in results] == recordings
    for result in results:
        assert_right(result)


def test_a_recording_that_always_kills_its_worker_stops_no_other(client, recordings, totals):
    client.run_on_scheduler(lambda dask_scheduler: setattr(dask_scheduler, "allowed_failures", 0))
    fatal = recordings[0]

    def work(model, path):
        if path == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return totals(model, path)

    first, *others = map_recordings(work, compiled(), recordings, progress=False)
    assert isinstance(first.error, distributed.KilledWorker)
    for result in others:
        assert_right(result)
