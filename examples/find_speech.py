"""Finds the speech in a recording with Silero VAD, and compares recurro with ONNX Runtime on it."""

import argparse
import time
from collections.abc import Callable, Iterable
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

import recurro
from recurro.bench.contestants import onnxruntime_session
from recurro.bench.race import race

RATE, FRAME, CONTEXT = 16000, 512, 64
FRAME_SECONDS = FRAME / RATE
# The defaults of Silero's own segmenter.
START_ABOVE, STOP_BELOW = 0.5, 0.35
SHORTEST_SPEECH, SHORTEST_SILENCE = 0.25, 0.1
ALLOWED_DIFFERENCE = 1e-4

Floats = NDArray[np.float32]
Detector = Callable[[Floats], Floats]  # a frame's samples to its probability of speech


def read_frames(path: Path) -> Floats:
    """The recording in mono at 16 kHz, as frames of shape (1, 512). Silence fills the last one."""
    with path.open("rb") as file:
        channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    samples = soxr.resample(channels.mean(axis=1), rate, RATE)
    frames: Floats = np.pad(samples, (0, -len(samples) % FRAME)).reshape(-1, 1, FRAME)
    return frames


def recurro_detector(model: Any) -> Detector:
    """The stream keeps the state and the 64 samples of context that Silero wants before each frame."""
    stream = model.stream(state={"stateN": "state"}, context={"input": CONTEXT})
    rate = np.array(RATE, np.int64)
    return lambda frame: stream.push({"input": frame, "sr": rate})["output"]


def onnxruntime_detector(session: Any) -> Detector:
    window, state = np.zeros((1, CONTEXT + FRAME), np.float32), np.zeros((2, 1, 128), np.float32)
    feeds = {"input": window, "state": state, "sr": np.array(RATE, np.int64)}

    def detect(frame: Floats) -> Any:
        window[:, :CONTEXT], window[:, CONTEXT:] = window[:, -CONTEXT:], frame
        probability, feeds["state"] = session.run(["output", "stateN"], feeds)
        return probability

    return detect


def speech_segments(probabilities: Iterable[float]) -> list[tuple[float, float]]:
    """The start and end of each stretch of speech, in seconds."""
    segments: list[tuple[float, float]] = []
    speaking = False
    for index, probability in enumerate(probabilities):
        speaking = probability >= (STOP_BELOW if speaking else START_ABOVE)
        if speaking:
            start, end = index * FRAME_SECONDS, (index + 1) * FRAME_SECONDS
            if segments and start - segments[-1][1] < SHORTEST_SILENCE:
                start = segments.pop()[0]
            segments.append((start, end))
    return [(start, end) for start, end in segments if end - start >= SHORTEST_SPEECH]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", type=Path, help="a WAV, FLAC, Ogg or MP3 file, of any rate and channels")
    parser.add_argument("--model", type=Path, help="silero_vad.onnx; by default the silero-vad package's")
    arguments = parser.parse_args()
    try:
        frames = read_frames(arguments.audio)
    except OSError as error:
        parser.error(str(error))
    except soundfile.LibsndfileError as error:
        parser.error(f"cannot read {arguments.audio} as audio: {error.error_string}")
    if not len(frames) or not np.isfinite(frames).all():
        parser.error(f"{arguments.audio} holds no samples, or some that are not finite")
    # Located, not imported: importing the package needs torch.
    path = arguments.model or Path(
        str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx"))
    )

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
