"""Runs the Graph API's tests on every engine. The CUDA engine's also run on the emulator, if marked so."""

import shutil

import pytest


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    pytest.importorskip("cuda.bindings")
    from support.gpu_emulator import EmulatedDevice

    if not shutil.which("g++"):
        pytest.skip("the GPU emulator needs g++")
    return EmulatedDevice(tmp_path_factory.mktemp("emulator"))


@pytest.fixture(params=["reference", "cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_device(request, monkeypatch):
    if request.param != "emulated":
        return request.param
    device = request.getfixturevalue("emulator")
    for module in ("engines.cuda.engine", "engines.cuda.schedules", "runtime.cuda.arrays"):
        monkeypatch.setattr(f"recurro.{module}.open_device", lambda index: device)
    # The emulator finishes each launch before it returns.
    monkeypatch.setattr(device, "mark", lambda stream: None, raising=False)
    monkeypatch.setattr(device, "has_passed", lambda mark: True, raising=False)
    return "cuda"
