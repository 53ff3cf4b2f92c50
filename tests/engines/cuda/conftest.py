"""Runs the engine's tests on the emulator, and on the GPU where there is one."""

import pytest

pytest.importorskip("cuda.bindings")


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """Makes `device="cuda"` mean that device."""
    if request.param == "emulated":
        device = request.getfixturevalue("emulator")
        monkeypatch.setattr("recurro.engines.cuda.engine.open_device", lambda index: device)
    return request.param
