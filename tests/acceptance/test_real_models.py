"""Every real model runs on generated code alone, and follows ONNX Runtime."""

import json
import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import recurro
from problems.real_models import is_quantized, model_feeds, model_path

FRAMES = 100


def entries():
    folder = os.environ.get("RECURRO_SHARED")
    if not folder:
        return [pytest.param(None, id="all")]  # the `shared` fixture then skips the test by name
    manifest = json.loads((Path(folder) / "models/manifest.json").read_text())
    return [pytest.param(x, id=x["name"]) for x in manifest if not is_quantized(x)]


def outputs_over_frames(run, entry, feeds):
    """Each output, stacked over the frames of a stream. The frames are the stored one, rolled and scaled."""
    rng, feeds, frames = np.random.default_rng(0), dict(feeds), []
    first = feeds.get(entry["frame_input"])
    for _ in range(FRAMES if entry["kind"] == "stream" else 1):
        frames.append(run(feeds))
        feeds |= {target: frames[-1][source] for source, target in entry["state"].items()}
        if entry["kind"] == "stream":
            moved = np.roll(first, rng.integers(first.size))
            feeds[entry["frame_input"]] = moved * first.dtype.type(rng.uniform(0.5, 1.5))
    return {name: np.stack([outputs[name] for outputs in frames]) for name in frames[0]}


@pytest.mark.parametrize("entry", entries())
def test_a_real_model_follows_onnx_runtime(shared, entry, native_device, warm_cache):
    path = model_path(shared / "models", entry)
    if not path.exists():
        pytest.skip("not downloaded; benchmarks/models.py --fetch does that")
    feeds = model_feeds(shared / "models", entry)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    want = outputs_over_frames(lambda x: dict(zip(names, session.run(names, x), strict=True)), entry, feeds)

    model = recurro.compile(path, device=native_device, fallback=False)
    got = outputs_over_frames(model.run, entry, feeds)
    assert list(got) == names
    for name in names:
        assert (got[name].shape, got[name].dtype) == (want[name].shape, want[name].dtype)
        bound = 1e-4 * np.abs(want[name]).max()
        np.testing.assert_allclose(got[name], want[name], rtol=0, atol=bound, err_msg=name)
    assert {node["engine"] for node in model.explain().to_dict()["nodes"]} <= {native_device, "folded"}
