"""Finds the speech in a recording with Silero VAD, and compares recurro with ONNX Runtime on it."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import recurro
from audio_files import AudioError, Floats
from recurro.bench.contestants import onnxruntime_session
from recurro.runtime.race import race
from silero import (
    CONTEXT,
    FIXED,
    FRAME,
    FRAME_SECONDS,
    MODEL_HELP,
    STATE,
    packaged_model,
    read_frames,
    speech_segments,
)

ALLOWED_DIFFERENCE = 1e-4

Detector = Callable[[Floats], Floats]  # a frame's samples to its probability of speech


def recurro_detector(model: Any) -> Detector:
    """The stream keeps the state and the 64 samples of context that Silero wants before each frame."""
    stream = model.stream(STATE, context={"input": CONTEXT})
    return lambda frame: stream.push({"input": frame, **FIXED})["output"]


def onnxruntime_detector(session: Any) -> Detector:
    window, state = np.zeros((1, CONTEXT + FRAME), np.float32), np.zeros((2, 1, 128), np.float32)
    feeds = {"input": window, "state": state, **FIXED}

    def detect(frame: Floats) -> Any:
        window[:, :CONTEXT], window[:, CONTEXT:] = window[:, -CONTEXT:], frame
        probability, feeds["state"] = session.run(["output", "stateN"], feeds)
        return probability

    return detect


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", type=Path, help="a WAV, FLAC, Ogg or MP3 file, of any rate and channels")
    parser.add_argument("--model", type=Path, help=MODEL_HELP)
    arguments = parser.parse_args()
    try:
        frames = read_frames(arguments.audio)
    except AudioError as error:
        parser.error(str(error))
    path = arguments.model or packaged_model()

    start = time.perf_counter()
    model = recurro.compile(path, threads=1, fallback=False)
    recurro_detector(model)(frames[0])
    print(f"Compiled Silero VAD to native code in {time.perf_counter() - start:.1f} s.")

    own, peer = recurro_detector(model), onnxruntime_detector(onnxruntime_session(path, threads=1))
    probabilities, peers = (np.array([detect(frame).item() for frame in frames]) for detect in (own, peer))
    segments = speech_segments(probabilities)
    print(f"\nSpeech in {arguments.audio} ({len(frames) * FRAME_SECONDS:.1f} s):")
    print("\n".join(f"  {begin:7.2f} s to {end:7.2f} s" for begin, end in segments) or "  none")

    frame = frames[len(frames) // 2]
    times = race({"recurro": lambda: own(frame), "ONNX Runtime": lambda: peer(frame)})
    print(f"\nTime per frame of {FRAME_SECONDS * 1e3:.0f} ms, on one thread:")
    for name in times.samples:
        print(f"  {name:<12} {times.median(name) * 1e6:7.1f} us")
    print(f"  recurro is {times.speedup('recurro', over='ONNX Runtime'):.1f}x as fast.")

    difference = np.abs(probabilities - peers).max()
    print(f"\nLargest difference from ONNX Runtime over {len(frames)} frames: {difference:.1e}")
    if not difference <= ALLOWED_DIFFERENCE:
        raise SystemExit(f"That is more than the {ALLOWED_DIFFERENCE:.0e} allowed.")


if __name__ == "__main__":
    main()
