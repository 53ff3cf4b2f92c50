"""With the defaults, real models keep their quality in int8, on data that they were not calibrated on."""

import numpy as np
import pytest

import recurro
from problems import speech_and_text as tasks
from problems.real_models import model_feeds, model_path
from recurro.quantization import DEFAULT_MAX_ERROR
from recurro.quantization.quantizer import quantized
from recurro.quantization.writing import Level
from support.peer import onnxruntime_runner

pytestmark = pytest.mark.usefixtures("warm_cache")


def small(path, feeds, recurrent):
    """`recurrent` is a part of the names of the products that must be in integers."""
    model, report = quantized(path, feeds, "int8", DEFAULT_MAX_ERROR, False, None, None, 1, measured=False)
    assert report.share(Level.WEIGHTS) >= 0.7
    assert {x.level for x in report.layers if x.runs and recurrent in x.name} == {Level.INTEGER}
    return model


def downloaded(shared, name):
    entry = tasks.entry_of(shared / "models", name)
    if not (path := model_path(shared / "models", entry)).exists():
        pytest.skip("not downloaded; benchmarks/models.py --fetch does that")
    return path, model_feeds(shared / "models", entry)


def test_silero_decides_alike_on_clean_speech_after_hearing_only_noisy_speech(shared):
    folder, path = shared / "models", shared / "models/silero-vad/model.onnx"
    frames = tasks.silero_frames(tasks.clip(folder, "noisy"))
    model = small(path, [{"input": x, "sr": tasks.RATE} for x in frames], "rnn/Gemm")
    samples = np.concatenate([tasks.clip(folder, name) for name in ("clean", "second-speaker")])
    assert np.mean(tasks.speech(model, samples) == tasks.speech(path, samples)) >= 0.99


@pytest.mark.slow
def test_dtln_denoises_as_well(shared):
    folder = shared / "models"
    paths = [folder / f"dtln-{n}/model.onnx" for n in (1, 2)]
    sizes, blocks = tasks.dtln_frames(paths[0], tasks.clip(folder, "second-speaker"))
    models = [
        small(paths[0], [{"input_2": x} for x in sizes], " R"),
        small(paths[1], [{"input_4": x} for x in blocks], "lstm"),
    ]
    noisy, clean = (tasks.clip(folder, name) for name in ("noisy", "clean"))
    before, after = (tasks.si_sdr(tasks.denoised(*pair, noisy), clean) for pair in (paths, models))
    assert before > 13 and before - after <= 0.3


@pytest.mark.slow
def test_a_text_recogniser_reads_the_same_text(shared):
    path, feeds = downloaded(shared, "ppocr-v2-rec")
    model = small(path, [{"x": np.ascontiguousarray(feeds["x"][..., ::-1])}], "LSTM")
    want = tasks.letters(onnxruntime_runner(path)(feeds))
    assert tasks.letters(recurro.compile(model, fallback=False).run(feeds)) == want and len(want) > 20


def test_a_model_that_onnx_runtime_quantized_reads_the_same_text(shared, native_device):
    path, feeds = downloaded(shared, "ddddocr-int8")
    want = tasks.letters(onnxruntime_runner(path)(feeds))
    got = recurro.compile(path, device=native_device, fallback=False).run(feeds)
    assert tasks.letters(got) == want and len(want) == 6
