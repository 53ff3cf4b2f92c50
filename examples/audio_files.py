"""Finds, reads and writes recordings of any rate and channel count, for models that take 16 kHz."""

import io
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from audio_containers import check_length, recordings_in
from recurro.plan.atomic import replacing

RATE = 16000
SUFFIXES = {".aif", ".aiff", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".wav"}
#: libsndfile's Vorbis encoder takes stack in proportion to the samples of one write.
WRITTEN_AT_ONCE = 1 << 15
READ_AT_ONCE = 1 << 16
#: What libsndfile gives for the samples of a file that does not count them.
UNKNOWN_LENGTH = (1 << 63) - 1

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


class _Sound(soundfile.SoundFile):  # type: ignore[misc]
    """It is read from start to end. soundfile would seek after each read, which fails in some files."""

    def seekable(self) -> bool:
        return False


def read(path: Path) -> Recording:
    """Gives the whole recording, or raises an AudioError that names the file."""
    try:
        parts, forms = zip(*map(_decoded, recordings_in(path.read_bytes())), strict=True)
        if len({form[:2] for form in forms}) > 1:
            raise ValueError("its rate or its channels change on the way")
        samples, (rate, _, format, subtype) = np.concatenate([x for part in parts for x in part]), forms[0]
        if not len(samples) or not np.isfinite(samples).all():
            raise AudioError(f"{str(path)!r} holds no samples, or some that are not finite")
        return Recording(soxr.resample(samples, rate, RATE).T, rate, len(samples), format, subtype)
    except OSError as error:
        raise AudioError(f"cannot read {str(path)!r}: {error.strerror}") from error
    except soundfile.LibsndfileError as error:
        raise AudioError(f"cannot read {str(path)!r} as audio: {error.error_string}") from error
    except (ValueError, MemoryError) as error:
        raise AudioError(f"cannot read {str(path)!r} whole: {error}") from error


def _decoded(data: bytes) -> tuple[list[Floats], tuple[int, int, str, str]]:
    """Gives blocks of samples, with their rate, channel count, format and subtype."""
    with _Sound(io.BytesIO(data)) as sound:
        blocks, count = list[Floats](), 0
        while not blocks or (len(blocks[-1]) and count < sound.frames):
            blocks.append(sound.read(min(READ_AT_ONCE, sound.frames - count), "float32", always_2d=True))
            count += len(blocks[-1])
        check_length(data, sound.format, None if sound.frames == UNKNOWN_LENGTH else sound.frames, count)
        return blocks, (sound.samplerate, sound.channels, sound.format, sound.subtype)


def write(path: Path, channels: Floats, like: Recording) -> None:
    """At the rate and length, and in the format, of `like`. The file appears whole or not at all."""
    samples = soxr.resample(channels.T, RATE, like.rate)[: like.length]
    samples = np.pad(samples, ((0, like.length - len(samples)), (0, 0)))
    form = (like.rate, len(channels), like.subtype)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            replacing(path) as file,
            soundfile.SoundFile(file.fileno(), "w", *form, format=like.format, closefd=False) as sound,
        ):
            for start in range(0, len(samples), WRITTEN_AT_ONCE):
                sound.write(samples[start : start + WRITTEN_AT_ONCE])
    except (OSError, ValueError, soundfile.LibsndfileError) as error:
        raise AudioError(f"cannot write {str(path)!r}: {error}") from error


def in_frames(samples: Floats, size: int) -> Floats:
    """The last axis cut into frames. Silence fills the last one."""
    padded = np.pad(samples, [*[(0, 0)] * (samples.ndim - 1), (0, -samples.shape[-1] % size)])
    return padded.reshape(*samples.shape[:-1], -1, size)


def exit_with(failures: list[AudioError]) -> None:
    """Reports the files that were left out, if any, and then exits with status 1."""
    if failures:
        sys.exit("\n".join(map(str, failures)))
