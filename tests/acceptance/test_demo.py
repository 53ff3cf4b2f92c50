"""The demo reads any recording, and finds its speech."""

import re
import sys

import numpy as np
import pytest

soundfile = pytest.importorskip("soundfile")
find_speech = pytest.importorskip("find_speech")


def run_demo(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["find_speech.py", *map(str, arguments)])
    find_speech.main()


def test_segments_bridge_short_silences_and_drop_short_sounds():
    runs = [(0.0, 10), (0.9, 10), (0.1, 2), (0.9, 3), (0.4, 5), (0.0, 10), (0.9, 3), (0.0, 10), (0.4, 20)]
    probabilities = [probability for probability, count in [*runs, (0.6, 9)] for _ in range(count)]
    frames = np.array(find_speech.speech_segments(probabilities)) / find_speech.FRAME_SECONDS
    np.testing.assert_allclose(frames, [(10, 30), (73, 82)])


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (16000, 1), (44100, 2), (48000, 6)])
def test_any_rate_and_channel_count_becomes_mono_at_16_khz(tmp_path, rate, channels):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "tone.wav", np.tile(tone(rate)[:, None], channels), rate)
    frames = find_speech.read_frames(tmp_path / "tone.wav")
    assert (frames.shape, frames.dtype) == ((32, 1, 512), np.float32)
    np.testing.assert_allclose(frames.ravel()[500:15500], tone(16000)[500:15500], atol=1e-3)


@pytest.mark.parametrize("content", [None, b"not audio", "no samples"])
def test_a_missing_foreign_or_empty_file_is_refused_by_name(tmp_path, monkeypatch, capsys, content):
    path = tmp_path / "bad.wav"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content:
        soundfile.write(path, np.zeros(0), 8000)
    with pytest.raises(SystemExit, match="2"):
        run_demo(monkeypatch, path)
    assert "bad.wav" in capsys.readouterr().err


def test_the_demo_finds_speech_only_where_it_is(shared, tmp_path, monkeypatch, capsys):
    speech, rate = soundfile.read(shared / "models/audio/clean.wav", frames=64000)
    soundfile.write(tmp_path / "padded.wav", np.pad(speech, 2 * rate), rate)
    run_demo(monkeypatch, tmp_path / "padded.wav", "--model", shared / "models/silero-vad/model.onnx")
    segments = np.array(re.findall(r"([\d.]+) s to +([\d.]+) s", capsys.readouterr().out), float)
    assert 2 <= segments.min() < segments.max() <= 6.3
    assert np.diff(segments).sum() > 2
