"""What the examples know of Silero VAD: its file, its frames, and how probabilities become segments."""

from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

import numpy as np

from audio_files import RATE, Floats, in_frames, read

FRAME, CONTEXT = 512, 64
FRAME_SECONDS = FRAME / RATE
STATE, FIXED = {"stateN": "state"}, {"sr": np.array(RATE, np.int64)}
MODEL_HELP = "silero_vad.onnx; by default the silero-vad package's"
# The defaults of Silero's own segmenter.
START_ABOVE, STOP_BELOW = 0.5, 0.35
SHORTEST_SPEECH, SHORTEST_SILENCE = 0.25, 0.1

Segments = list[tuple[float, float]]


def packaged_model() -> Path:
    """It is located, not imported: importing the package needs torch."""
    try:
        return Path(str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")))
    except PackageNotFoundError:
        raise SystemExit("Give --model, or run: pip install --no-deps silero-vad") from None


def read_frames(path: Path) -> Floats:
    """The recording in mono at 16 kHz, as frames of shape (1, 512)."""
    return in_frames(read(path).mono, FRAME)[:, None]


def speech_segments(probabilities: Iterable[float]) -> Segments:
    """The start and end of each stretch of speech, in seconds."""
    segments: Segments = []
    speaking = False
    for index, probability in enumerate(probabilities):
        speaking = probability >= (STOP_BELOW if speaking else START_ABOVE)
        if speaking:
            start, end = index * FRAME_SECONDS, (index + 1) * FRAME_SECONDS
            if segments and start - segments[-1][1] < SHORTEST_SILENCE:
                start = segments.pop()[0]
            segments.append((start, end))
    return [(start, end) for start, end in segments if end - start >= SHORTEST_SPEECH]
