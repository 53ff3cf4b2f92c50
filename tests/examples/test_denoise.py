"""Each composed denoiser gives what a loop over NumPy and ONNX Runtime does, in Python and in C."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import recurro
from recurro.bench.contestants import onnxruntime_session
from recurro.cli import main
from support.c_programs import STRICT, tool
from support.graphs import parse_model

soundfile, soxr = pytest.importorskip("soundfile"), pytest.importorskip("soxr")
denoisers = pytest.importorskip("denoisers")
pytestmark = pytest.mark.filterwarnings("error")
FILES = {"dtln": ["dtln-1", "dtln-2"], "gtcrn": ["gtcrn"]}


@pytest.fixture(params=FILES)
def kind(request):
    pytest.importorskip("onnxruntime")
    return request.param


@pytest.fixture
def files(kind, shared):
    return [shared / "models" / name / "model.onnx" for name in FILES[kind]]


def stateful(path):
    """A function of the model's first input, which keeps the others as its state."""
    session = onnxruntime_session(path, 1)
    first, *others = session.get_inputs()
    state = {x.name: np.zeros(x.shape, "f") for x in others}

    def step(x):
        y, *following = session.run(None, {first.name: np.float32(x).reshape(first.shape), **state})
        state.update(zip(state, following, strict=True))
        return y.ravel()

    return step


def looped(kind, files, noisy):
    """The clean samples, without their delay."""
    steps, hop = [stateful(path) for path in files], {"dtln": 128, "gtcrn": 256}[kind]
    signal, window = np.pad(noisy, (512 - hop, 1024)), np.sin(np.pi * np.arange(512) / 512)
    clean = np.zeros_like(signal)
    for start in range(0, len(signal) - 512, hop):
        block = signal[start : start + 512]
        if kind == "dtln":
            spectrum = np.fft.rfft(block)
            block = steps[1](np.fft.irfft(spectrum * steps[0](abs(spectrum))))
        else:
            block = np.fft.irfft(steps[0](np.fft.rfft(block * window).view(float)).view("F")) * window
        clean[start : start + 512] += block
    return clean[512 - hop :][: len(noisy)]


def decibels(signal, reference):
    return 10 * np.log10(np.sum(reference**2) / np.sum((signal - reference) ** 2))


def test_a_folder_comes_out_cleaner_in_the_forms_that_went_in(
    kind, files, run, clip, save, tmp_path, monkeypatch
):
    monkeypatch.setattr(pytest.importorskip("denoise"), "STREAMS", 3)
    noisy, clean = clip("noisy")[:40001], clip("clean")[:40001]
    paths = [
        save("a.wav", 16000, noisy, subtype="FLOAT"),
        save("b/stereo.flac", 44100, noisy, 0 * noisy, subtype="PCM_24"),
        save("c.ogg", 48000, noisy[:100]),
        save("e.wav", 16000, noisy, subtype="FLOAT"),
    ]
    (tmp_path / "in/d.wav").write_text("not audio")
    with pytest.raises(SystemExit, match=r"^cannot read '\S*d\.wav' as audio: [^\n]*$"):
        run("denoise", tmp_path / "in", "-o", tmp_path / "out", f"--{kind}", *files)

    written = sorted(path for path in (tmp_path / "out").rglob("*") if path.is_file())
    for before, after in zip(map(soundfile.info, paths), map(soundfile.info, written), strict=True):
        for field in ("samplerate", "channels", "frames", "format", "subtype"):
            assert getattr(after, field) == getattr(before, field)
    first, stereo, _, last = (soundfile.read(path)[0] for path in written)
    np.testing.assert_allclose([first, last], [looped(kind, files, noisy)] * 2, atol=1e-4)
    left, right = soxr.resample(stereo, 44100, 16000).T
    assert min(decibels(first, clean), decibels(left, clean)) > decibels(noisy, clean) + 5
    assert abs(right).max() < 1e-3


def test_the_noisy_files_are_never_overwritten(run, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("denoise", tmp_path, "-o", tmp_path / "new/..", "--gtcrn", "gtcrn.onnx")
    assert "could be overwritten" in capsys.readouterr().err


def test_another_model_is_refused_by_name(run, tmp_path, capsys):
    onnx.save(parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }"), path := tmp_path / "other.onnx")
    for flags in (["--gtcrn", path], ["--dtln", path, path]):
        with pytest.raises(SystemExit, match="2"):
            run("denoisers", *flags)
        assert "other.onnx is another model" in capsys.readouterr().err


def test_a_whole_recording_takes_one_call(kind, files, clip):
    denoiser, noisy = getattr(denoisers, kind)(*files), clip("noisy")[:32000]
    stream = recurro.compile(denoiser.graph).stream(denoisers.STATE)
    clean = stream.push_many({"samples": noisy.reshape(-1, denoiser.hop)})["clean"].ravel()[denoiser.delay :]
    np.testing.assert_allclose(clean, looped(kind, files, noisy)[: len(clean)], atol=1e-4)


def test_the_c_program_gives_as_many_clean_samples(kind, files, run, clip, tmp_path):
    run("denoisers", f"--{kind}", *files, "-o", plan := tmp_path / "denoiser.rcr")
    with pytest.raises(SystemExit, match="0"):
        main(["compile", str(plan), "--emit=object", "--state=next_state=state", f"--output={tmp_path}"])
    source, program = Path(denoisers.__file__).with_name("c") / "denoise.c", tmp_path / "denoise"
    subprocess.run(
        [tool("gcc"), *STRICT, "-I.", source, "denoiser.o", "-o", program], cwd=tmp_path, check=True
    )
    for noisy in (clip("noisy")[:length] for length in (0, 5, 20001)):
        done = subprocess.run(
            program, input=np.int16(noisy * 32768).tobytes(), capture_output=True, check=True
        )
        clean = np.frombuffer(done.stdout, np.int16) / np.float32(32768)
        np.testing.assert_allclose(clean, looped(kind, files, noisy), atol=1e-4, strict=True)
