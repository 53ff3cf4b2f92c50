"""Runs the Graph API's tests on every engine. The CUDA engine's also run on the emulator, if marked so."""

import pytest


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
