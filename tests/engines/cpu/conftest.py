"""Fixtures for the CPU engine's tests."""

import shutil
from dataclasses import replace

import pytest

from recurro.engines.cpu import engine
from support.matrix_unit import EmulatedMatrixUnit


@pytest.fixture(autouse=True)
def _vector_registers(request, monkeypatch):
    """The schedules of vector registers are checked on a machine with a matrix unit too."""
    if "matrix_unit" not in request.fixturenames:
        target = engine.host_target().without_matrix_unit()
        monkeypatch.setattr(engine, "host_target", lambda: target)


@pytest.fixture(scope="session")
def emulated_matrix_unit(common_folder):
    if not shutil.which("g++") or engine.host_target().isa.matrix_unit is None:
        pytest.skip("the emulation of AMX needs g++ and x86-64")
    return EmulatedMatrixUnit(common_folder)


@pytest.fixture
def matrix_unit(request, monkeypatch, _quick_compiling):
    """Sends every product that can go there to this machine's AMX, or else to an emulation of it."""
    monkeypatch.setattr("recurro.engines.cpu.contraction.matrix.schedule._MARGIN", 0)
    if engine.host_target().matrix_products:
        yield
        return
    unit = request.getfixturevalue("emulated_matrix_unit")
    unit.install(monkeypatch)
    before = unit.products_done()
    yield
    assert unit.take_faults() == 0 and unit.products_done() > before


@pytest.fixture
def small_l2(monkeypatch):
    """Small sizes then get the schedules of large ones."""
    target = replace(engine.host_target(), l2_bytes=32 << 10)
    monkeypatch.setattr(engine, "host_target", lambda: target)
