"""The table has the speech of every recording that can be read, whatever its form."""

import csv

import numpy as np
import pytest


def test_every_form_of_a_recording_has_the_same_speech(run, clip, save, shared, tmp_path):
    speech = np.pad(clip("clean"), 32000)
    save("plain.wav", 16000, speech)
    save("calls/stereo, $1$.FLAC", 44100, speech, speech)
    save("phone.wav", 8000, speech, subtype="ULAW")
    save("silence.ogg", 48000, 0 * speech)
    for name in ("broken.wav", "._plain.wav", "notes.txt"):
        (tmp_path / "in" / name).write_text("not audio")
    model = shared / "models/silero-vad/model.onnx"
    with pytest.raises(SystemExit, match=r"^cannot read '\S*broken\.wav' as audio: [^\n]*$"):
        run("segment_folder", tmp_path / "in", "-o", tmp_path / "out", "--model", model)

    found = {}
    for row in csv.DictReader((tmp_path / "out/speech.csv").read_text().splitlines()):
        found.setdefault(row["file"], []).append((float(row["start"]), float(row["end"])))
    assert list(found) == ["calls/stereo, $1$.FLAC", "phone.wav", "plain.wav"]
    for segments in found.values():
        assert 2 <= np.min(segments) < np.max(segments) <= 6.3
        assert np.diff(segments).sum() > 2
    np.testing.assert_allclose(found["calls/stereo, $1$.FLAC"], found["plain.wav"], atol=0.033)
    assert (tmp_path / "out/speech.png").read_bytes().startswith(b"\x89PNG")


def test_a_folder_without_audio_is_refused(run, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("segment_folder", tmp_path / "missing")
    assert "missing is not a folder with audio files" in capsys.readouterr().err
