"""Runs an example as a program, and gives it recordings as users have them."""

import sys

import numpy as np
import pytest


@pytest.fixture
def run(monkeypatch):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *map(str, arguments)])
        pytest.importorskip(name).main()

    return run_example


@pytest.fixture
def clip(shared):
    """The first four seconds of a clip, at 16 kHz."""
    soundfile = pytest.importorskip("soundfile")
    return lambda name: soundfile.read(shared / f"models/audio/{name}.wav", 64000, dtype="float32")[0]


@pytest.fixture
def save(tmp_path):
    """Writes channels at 16 kHz to a file of another rate, in the folder `in`."""
    soundfile, soxr = pytest.importorskip("soundfile"), pytest.importorskip("soxr")

    def save_as(name, rate, *channels, subtype=None):
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, soxr.resample(np.stack(channels, 1), 16000, rate), rate, subtype)
        return path

    return save_as
