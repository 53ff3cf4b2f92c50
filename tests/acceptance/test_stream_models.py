"""For each real streaming model, `push`, `push_many` and a pool give what ONNX Runtime does in a loop."""

import functools
import json

import numpy as np
import pytest

import recurro
from recurro.bench.contestants import onnxruntime_session

MODELS = ["dtln-1", "dtln-2", "fastenhancer-b", "fastenhancer-t", "gtcrn", "silero-vad", "silero-vad-6-2"]
FRAMES, STREAMS = 150, 5

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("warm_cache")]


class Recordings:
    """The frames of some streams, and the output that the peer gives for each."""

    def __init__(self, folder, name):
        manifest = json.loads((folder / "manifest.json").read_text())
        (entry,) = (entry for entry in manifest if entry["name"] == name)
        self.path, self.pairs, self.input = folder / name / "model.onnx", entry["state"], entry["frame_input"]
        feeds = dict(np.load(folder / name / "inputs.npz"))
        self.fixed = {k: x for k, x in feeds.items() if k != self.input and k not in self.pairs.values()}
        frame, rng = feeds[self.input], np.random.default_rng(0)
        gains = rng.uniform(0.1, 2, (STREAMS, FRAMES, *(1 for _ in frame.shape)))
        self.frames = (frame * gains * rng.uniform(0.7, 1.3, (STREAMS, FRAMES, *frame.shape))).astype("f")
        session = onnxruntime_session(self.path, 1)
        names = [y.name for y in session.get_outputs()]
        (self.output,) = set(names) - self.pairs.keys()
        self.want = []
        for frames in self.frames:
            state, outputs = dict(feeds), []
            for frame in frames:
                results = dict(zip(names, session.run(names, state | {self.input: frame}), strict=True))
                state |= {x: results[y] for y, x in self.pairs.items()}
                outputs.append(results[self.output])
            self.want.append(np.stack(outputs))

    def assert_close(self, outputs, want):
        assert list(outputs) == [self.output]
        atol = 1e-4 * np.abs(self.want).max()
        np.testing.assert_allclose(outputs[self.output], want, rtol=0, atol=atol, strict=True)


@functools.lru_cache(1)
def recordings_of(folder, name):
    return Recordings(folder, name)


@pytest.fixture(scope="module", params=MODELS)
def case(request, shared):
    pytest.importorskip("onnxruntime")
    return recordings_of(shared / "models", request.param)


def test_a_recording_may_be_cut_anywhere_and_pushed_either_way(case, native_device):
    model, rng = recurro.compile(case.path, device=native_device), np.random.default_rng(1)
    whole = model.stream(case.pairs).push_many({case.input: case.frames[0]}, case.fixed)
    case.assert_close(whole, case.want[0])
    assert [k["kind"] for k in model.explain().to_dict()["kernels"]].count("chunks") == 1

    stream, start = model.stream(case.pairs), 0
    while start < FRAMES - 1:
        end = min(start + int(rng.choice([0, 1, 2, 7, 40])), FRAMES - 1)
        frames, want = case.frames[1, start : end + 1], case.want[1][start : end + 1]
        case.assert_close(stream.push_many({case.input: frames[:-1]}, case.fixed), want[:-1])
        case.assert_close(stream.push({case.input: frames[-1], **case.fixed}), want[-1])
        start = end + 1


def test_streams_that_come_and_go_in_a_pool_never_touch_each_other(case, native_device):
    pool, rng = (
        recurro.compile(case.path, device=native_device).pool(40, case.pairs),
        np.random.default_rng(2),
    )
    #: Each stream's recording and its place in it. A recording of None is all NaN.
    live = {}
    for _ in range(60):
        for id in [id for id in live if rng.random() < 0.08]:
            pool.close(id)
            del live[id]
        for _ in range(rng.integers(min(8, pool.capacity - len(pool)) + 1)):
            live[pool.open()] = (None if rng.random() < 0.2 else rng.integers(STREAMS), 0)
        ids = [id for id in rng.permutation(list(live)) if rng.random() < 0.8]
        frames = np.full((len(ids), *case.frames.shape[2:]), np.nan, "f")
        sound = [n for n, id in enumerate(ids) if live[id][0] is not None]
        frames[sound] = np.reshape([case.frames[live[ids[n]]] for n in sound], frames[sound].shape)
        outputs = pool.push(ids, {case.input: frames}, case.fixed)
        for n in sound:
            recording, place = live[ids[n]]
            case.assert_close({k: y[n] for k, y in outputs.items()}, case.want[recording][place])
            live[ids[n]] = (recording, place + 1)
