"""Three real tasks, as a user would quantize and judge them: Silero VAD, DTLN and text recognition."""

import json
import wave
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import recurro
from problems.real_models import Entry

Array = Any
RATE = np.array(16000)
_BLOCK, _HOP = 512, 128


def entry_of(folder: Path, name: str) -> Entry:
    return next(dict(x) for x in json.loads((folder / "manifest.json").read_text()) if x["name"] == name)


def clip(folder: Path, name: str) -> Array:
    with wave.open(str(folder / "audio" / f"{name}.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def silero_frames(samples: Array) -> Array:
    """Each is led by the end of the one before it."""
    return sliding_window_view(np.pad(samples, (64, 0)), 576)[::512, None].copy()


def speech(model: Any, samples: Array) -> Array:
    """Silero's decision for each frame."""
    stream = recurro.compile(model).stream({"stateN": "state"})
    return stream.push_many({"input": silero_frames(samples)}, {"sr": RATE})["output"] > 0.5


def dtln_frames(first: Any, samples: Array) -> tuple[Array, Array]:
    """What each of its two models is fed."""
    spectra = np.fft.rfft(
        sliding_window_view(np.pad(samples, (_BLOCK - _HOP, 0)), _BLOCK)[::_HOP, None, None]
    )
    sizes = np.abs(spectra).astype(np.float32)
    (masks,) = recurro.compile(first).stream().push_many({"input_2": sizes}).values()
    return sizes, np.fft.irfft(spectra * masks).astype(np.float32)


def denoised(first: Any, second: Any, samples: Array) -> Array:
    (blocks,) = (
        recurro.compile(second).stream().push_many({"input_4": dtln_frames(first, samples)[1]}).values()
    )
    whole = np.zeros(len(samples) + _BLOCK)
    for n, block in enumerate(blocks):
        whole[n * _HOP :][:_BLOCK] += block.ravel()
    return whole[_BLOCK - _HOP :][: len(samples)]


def si_sdr(got: Array, clean: Array) -> float:
    """In decibels."""
    target = clean * (got @ clean) / (clean @ clean)
    return float(10 * np.log10(np.sum(target**2) / np.sum((got - target) ** 2)))


def letters(outputs: dict[str, Array]) -> list[int]:
    """Greedy CTC decoding of one line."""
    (scores,) = outputs.values()
    best = scores.argmax(-1).ravel()
    return [int(n) for n in best[np.diff(best, prepend=0) != 0] if n]
