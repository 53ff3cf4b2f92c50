"""Real stream models, linked into C programs, give what Python gives."""

import json
import re
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest

import recurro
from recurro.cli import main
from support.c_programs import STRICT, stepped, tool
from support.compare import assert_outputs_match

STREAM_MODELS = [
    "dtln-1",
    "dtln-2",
    "fastenhancer-b",
    "fastenhancer-t",
    "gtcrn",
    "silero-vad",
    "silero-vad-6-2",
]
EXAMPLE = Path(__file__).parents[2] / "examples/c/find_speech.c"


def emit(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["compile", "--emit", "object", *map(str, arguments)])
    assert stop.value.code == 0


@pytest.mark.parametrize(("name", "target"), [*((x, None) for x in STREAM_MODELS), ("silero-vad", "aarch64")])
@pytest.mark.sampled
def test_a_stream_model_matches_python_over_a_hundred_frames(shared, tmp_path, name, target):
    manifest = json.loads((shared / "models/manifest.json").read_text())
    (entry,) = (entry for entry in manifest if entry["name"] == name)
    path, feeds = shared / "models" / name / "model.onnx", shared / "models" / name / "inputs.npz"
    flags = [f"--state={output}={fed}" for output, fed in entry["state"].items()]
    emit(
        path, "--name=net", "--inputs", feeds, "-o", tmp_path, *flags, *[f"--target={target}"] * bool(target)
    )

    given = {name: x for name, x in np.load(feeds).items() if name not in entry["state"].values()}
    first, rng = given[entry["frame_input"]], np.random.default_rng(0)
    frames = [{entry["frame_input"]: first * rng.uniform(0, 2, first.shape).astype("f")} for _ in range(100)]
    stream = recurro.compile(path, threads=1).stream(entry["state"])
    steps = [stream.push(given | frame) for frame in frames]
    want = {name: np.stack([step[name] for step in steps]) for name in steps[0]}
    statuses, got = stepped(tmp_path, frames, steps[0], target)
    assert statuses == [0] * 100
    assert_outputs_match(got, want, **({"atol": 1e-5, "rtol": 0} if target else {"atol": 0, "rtol": 0}))


def test_the_example_finds_speech_only_where_it_is(shared, tmp_path):
    flags = ["--name=vad", "--state=stateN=state", "--shape=input=1,576", "--value=sr=16000"]
    emit(shared / "models/silero-vad/model.onnx", *flags, "-o", tmp_path)
    program = tmp_path / "find_speech"
    subprocess.run(
        [tool("gcc"), *STRICT, "-I", tmp_path, EXAMPLE, tmp_path / "vad.o", "-o", program], check=True
    )
    with wave.open(str(shared / "models/audio/clean.wav")) as clip:
        speech, silence = clip.readframes(clip.getnframes()), bytes(2 * 32000)
    printed = subprocess.run(
        program, input=silence + speech + silence, capture_output=True, check=True
    ).stdout
    times, seconds = np.float64(re.findall(rb"([\d.]+) s", printed)), len(speech) / 32000
    assert 2 <= times.min() < times.max() <= 2.3 + seconds
    assert (times[1::2] - times[::2]).sum() > seconds / 2
