"""A recording is read whole, or its file is named."""

import io

import numpy as np
import pytest

soundfile, audio_files = pytest.importorskip("soundfile"), pytest.importorskip("audio_files")

COUNT = 80_000
TONE = np.sin(np.arange(COUNT) / 5) / 3
#: The noise makes the first frames of an MP3 the largest, so its length cannot be guessed from them.
SOUND = TONE + np.random.default_rng(0).normal(0, 0.01, COUNT) * (np.arange(COUNT) < COUNT // 4)
TAG = b"TAG" + bytes(125)


def encoded(format, subtype=None, rate=16000):
    soundfile.write(file := io.BytesIO(), SOUND, rate, subtype, format=format)
    return file.getvalue()


def patched(data, place, new):
    return data[:place] + new + data[place + len(new) :]


WAV, FLAC, OGG, MP3 = map(encoded, ("WAV", "FLAC", "OGG", "MP3"))
OPUS = encoded("OGG", "OPUS")
#: Each has so many copies of the sound.
WHOLE = {
    "GSM": (encoded("WAV", "GSM610"), 1),
    "WAV from a pipe": (patched(WAV, 40, b"\xff" * 4), 1),
    "WAV with a chunk after its samples": (WAV + b"note\x03\0\0\0abc\0" + TAG, 1),
    "RF64": (encoded("RF64"), 1),
    "AIFF": (encoded("AIFF"), 1),
    "FLAC of unknown length": (patched(FLAC, 22, bytes(4)), 1),
    "FLAC with a tag": (FLAC + TAG, 1),
    "joined FLAC": (FLAC * 2, 2),
    "chained Vorbis": (OGG + encoded("OGG") + OGG, 3),
    "Vorbis chained to Opus": (OGG + OPUS, 2),
    "MP3 with a tag": (MP3 + TAG, 1),
}
PARTIAL = {
    "WAV that outgrew its header": patched(WAV, 40, (4000).to_bytes(4, "little")),
    "joined WAV": WAV * 2,
    "short WAV": WAV[:-999],
    "short FLAC": FLAC[:-999],
    "short FLAC of unknown length": patched(FLAC, 22, bytes(4))[:-99],
    "short Ogg": OGG[:-99],
    "Ogg with a damaged last page": patched(OGG, len(OGG) - 99, b"damage"),
    "Ogg with something between its links": OGG + b"something else" + OGG,
    "Ogg that changes its rate": OGG + encoded("OGG", rate=8000),
    "short MP3": MP3[:-999],
    "joined MP3": MP3 * 2,
    "MP3 that does not state its length": MP3[MP3.index(MP3[:2], 4) :],
}


@pytest.mark.parametrize("name", WHOLE)
def test_an_odd_file_is_read_whole_and_written_again(tmp_path, name):
    data, copies = WHOLE[name]
    (path := tmp_path / "in.wav").write_bytes(data)
    recording = audio_files.read(path)
    assert recording.length == copies * COUNT
    assert np.std(recording.mono - np.tile(SOUND, copies)) < 0.03
    audio_files.write(tmp_path / "out.wav", recording.channels, recording)
    assert audio_files.read(tmp_path / "out.wav").length == copies * COUNT


@pytest.mark.parametrize("name", PARTIAL)
def test_a_file_that_would_be_read_in_part_is_named(tmp_path, name):
    (path := tmp_path / "odd.wav").write_bytes(PARTIAL[name])
    with pytest.raises(audio_files.AudioError, match=r"cannot read '\S*odd\.wav'"):
        audio_files.read(path)
