"""Finds, reads and writes recordings of any rate and channel count, for models that take 16 kHz."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

RATE = 16000
SUFFIXES = {".aif", ".aiff", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".wav"}
#: libsndfile's Vorbis encoder takes stack in proportion to the samples of one write.
WRITTEN_AT_ONCE = 1 << 15

Floats = NDArray[np.float32]


class AudioError(Exception):
    """A file cannot be read or written as audio."""


@dataclass(frozen=True)
class Recording:
    """`channels` has a row of samples at 16 kHz for each. The other fields are those of the file."""

    channels: Floats
    rate: int
    length: int
    format: str
    subtype: str

    @property
    def mono(self) -> Floats:
        return np.asarray(self.channels.mean(axis=0))


def audio_files(folder: Path) -> list[Path]:
    """Those in the folder and below it. Hidden files, such as macOS's `._talk.wav`, are left out."""
    found = (path for path in folder.rglob("[!.]*") if path.suffix.lower() in SUFFIXES)
    return sorted(path for path in found if not path.is_dir())


def read(path: Path) -> Recording:
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            samples = sound.read(dtype="float32", always_2d=True)
    except OSError as error:
        raise AudioError(f"cannot read {str(path)!r}: {error.strerror}") from error
    except soundfile.LibsndfileError as error:
        raise AudioError(f"cannot read {str(path)!r} as audio: {error.error_string}") from error
    if not len(samples) or not np.isfinite(samples).all():
        raise AudioError(f"{str(path)!r} holds no samples, or some that are not finite")
    channels = soxr.resample(samples, sound.samplerate, RATE).T
    return Recording(channels, sound.samplerate, len(samples), sound.format, sound.subtype)


def write(path: Path, channels: Floats, like: Recording) -> None:
    """At the rate and length, and in the format, of `like`. The file appears whole or not at all."""
    samples = soxr.resample(channels.T, RATE, like.rate)[: like.length]
    samples = np.pad(samples, ((0, like.length - len(samples)), (0, 0)))
    partial, form = path.with_name(f".{path.name}"), (like.rate, len(channels), like.subtype)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with soundfile.SoundFile(bytes(partial), "w", *form, format=like.format) as sound:
            for start in range(0, len(samples), WRITTEN_AT_ONCE):
                sound.write(samples[start : start + WRITTEN_AT_ONCE])
        partial.replace(path)
    except (OSError, ValueError, soundfile.LibsndfileError) as error:
        if partial.exists():
            partial.unlink()
        raise AudioError(f"cannot write {str(path)!r}: {error}") from error


def in_frames(samples: Floats, size: int) -> Floats:
    """The last axis cut into frames. Silence fills the last one."""
    padded = np.pad(samples, [*[(0, 0)] * (samples.ndim - 1), (0, -samples.shape[-1] % size)])
    return padded.reshape(*samples.shape[:-1], -1, size)


def exit_with(failures: list[AudioError]) -> None:
    """Reports the files that were left out, if any, and then exits with status 1."""
    if failures:
        sys.exit("\n".join(map(str, failures)))
