"""Unedited packages that import onnxruntime give the same results after `patch_onnxruntime`."""

import logging

import numpy as np
import pytest

import recurro


@pytest.fixture
def before_and_after(caplog, monkeypatch):
    """Calls a function twice, and checks that the second time all its sessions ran on recurro's code."""
    sessions, run = set(), recurro.InferenceSession.run
    monkeypatch.setattr(recurro.InferenceSession, "run", lambda s, *rest: sessions.add(s) or run(s, *rest))

    def both(work, session_count):
        before = work()
        with recurro.patch_onnxruntime(), caplog.at_level(logging.WARNING, "recurro"):
            after = work()
        assert not [record.message for record in caplog.records if record.name == "recurro"]
        assert len(sessions) == session_count
        for session in sessions:
            assert {kernel["engine"] for kernel in session.model.explain().to_dict()["kernels"]} == {"cpu"}
        return before, after

    return both


@pytest.fixture
def speech(shared):
    samples, _ = pytest.importorskip("soundfile").read(shared / "models/audio/clean.wav", dtype="float32")
    return np.pad(samples[: 512 * 150], 512 * 30)


def picture_of(text, size):
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", size, "white")
    ImageDraw.Draw(picture).text((12, 6), text, "black", font_size=36)
    return picture


@pytest.mark.filterwarnings("ignore:path is deprecated")
def test_silero_vad_finds_the_same_speech(before_and_after, speech):
    torch, silero_vad = pytest.importorskip("torch"), pytest.importorskip("silero_vad")

    def work():
        model, audio = silero_vad.load_silero_vad(onnx=True), torch.from_numpy(speech)
        return silero_vad.get_speech_timestamps(audio, model), model.audio_forward(audio, 16000).numpy()

    before, after = before_and_after(work, 1)
    assert after[0] == before[0] != []
    np.testing.assert_allclose(after[1], before[1], atol=1e-4)


def test_faster_whispers_detector_finds_the_same_speech(before_and_after, speech):
    vad = pytest.importorskip("faster_whisper.vad")

    def work():
        vad.get_vad_model.cache_clear()
        return vad.get_speech_timestamps(speech), vad.get_vad_model()(speech.copy())

    before, after = before_and_after(work, 1)
    assert after[0] == before[0] != []
    np.testing.assert_allclose(after[1], before[1], atol=1e-4)


def test_ddddocr_reads_the_same_text(before_and_after):
    ddddocr = pytest.importorskip("ddddocr")
    picture = picture_of("k7w3", (120, 54))
    before, after = before_and_after(lambda: ddddocr.DdddOcr(show_ad=False).classification(picture), 1)
    assert after == before == "k7w3"


@pytest.mark.slow
def test_rapidocr_finds_and_reads_the_same_text(before_and_after):
    rapidocr = pytest.importorskip("rapidocr_onnxruntime")
    picture = picture_of("Recurrent", (224, 64))
    before, after = before_and_after(lambda: rapidocr.RapidOCR(det_limit_side_len=64)(picture)[0], 3)
    assert [line[:2] for line in after] == [line[:2] for line in before]
    assert after[0][1] == "Recurrent"
    np.testing.assert_allclose([line[2] for line in after], [line[2] for line in before], atol=1e-4)
