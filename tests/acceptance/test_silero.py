"""Silero VAD runs on generated code alone, and follows ONNX Runtime over a whole recording."""

import wave

import numpy as np
import pytest

import recurro
from support.compare import assert_outputs_match
from support.peer import onnxruntime_runner

FRAME, CONTEXT = 512, 64
WITHIN = {"atol": 1e-4, "rtol": 0}


@pytest.fixture(scope="module")
def samples(shared):
    with wave.open(str(shared / "models/audio/clean.wav")) as file:
        assert (file.getframerate(), file.getnchannels(), file.getsampwidth()) == (16000, 1, 2)
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def windows(samples, frame=FRAME, context=CONTEXT):
    """One row for each frame, led by the end of the frame before it."""
    padded = np.concatenate([np.zeros(context, np.float32), samples])
    return np.lib.stride_tricks.sliding_window_view(padded, context + frame)[::frame].copy()


def detect(run, frames, rate):
    """Each frame's speech probabilities, with the state carried by hand."""
    state, probabilities = np.zeros((2, frames.shape[1], 128), np.float32), []
    for frame in frames:
        outputs = run({"input": frame, "state": state, "sr": np.array(rate)})
        state = outputs["stateN"]
        probabilities.append(outputs["output"])
    return {"output": np.stack(probabilities)}


def test_the_frame_model_follows_onnx_runtime(shared, samples, device):
    path = shared / "models/silero-vad/model.onnx"
    model = recurro.compile(path, device=device, fallback=False)
    frames = windows(samples)[:, None]
    want = detect(onnxruntime_runner(path), frames, 16000)
    assert want["output"].min() < 0.1 < 0.9 < want["output"].max()
    assert_outputs_match(detect(model.run, frames, 16000), want, **WITHIN)
    assert {node["engine"] for node in model.explain().to_dict()["nodes"]} <= {device, "folded"}


def test_one_frame_model_serves_both_sample_rates_and_any_batch(shared, samples, device):
    path = shared / "models/silero-vad/model.onnx"
    model, peer = recurro.compile(path, device=device, fallback=False), onnxruntime_runner(path)
    wide, narrow = windows(samples)[:90], windows(samples[::2], FRAME // 2, CONTEXT // 2)[:90]
    for frames, rate, batch in [(wide, 16000, 3), (narrow, 8000, 3), (wide, 16000, 2)]:
        batched = frames.reshape(batch, -1, frames.shape[1]).swapaxes(0, 1).copy()
        assert_outputs_match(detect(model.run, batched, rate), detect(peer, batched, rate), **WITHIN)


def test_a_stream_with_context_follows_onnx_runtime(shared, samples, device):
    path = shared / "models/silero-vad/model.onnx"
    model = recurro.compile(path, device=device, fallback=False)
    stream = model.stream(state={"stateN": "state"}, context={"input": CONTEXT})
    frames = windows(samples)[:, None]
    pushed = [stream.push({"input": frame[:, CONTEXT:], "sr": np.array(16000)}) for frame in frames]
    got = {name: np.stack([outputs[name] for outputs in pushed]) for name in pushed[0]}
    assert_outputs_match(got, detect(onnxruntime_runner(path), frames, 16000), **WITHIN)


def test_the_sequence_model_follows_onnx_runtime(shared, samples, device):
    path = shared / "models/silero-vad-sequence/model.onnx"
    model, peer = recurro.compile(path, device=device, fallback=False), onnxruntime_runner(path)
    zero = np.zeros((1, 1, 128), np.float32)
    for frames in (windows(samples), windows(samples)[40:77]):
        feeds = {"input": frames, "h": zero, "c": zero}
        got, want = model.run(feeds), peer(feeds)
        # The cell state is unbounded, so its tolerance scales with it.
        assert_outputs_match({"cn": got.pop("cn")}, {"cn": want.pop("cn")}, atol=1e-4, rtol=1e-4)
        assert_outputs_match(got, want, **WITHIN)
