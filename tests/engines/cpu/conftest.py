"""Fixtures for the CPU engine's tests."""

from dataclasses import replace

import pytest

from recurro.engines.cpu import engine


@pytest.fixture
def small_l2(monkeypatch):
    """Small sizes then get the schedules of large ones."""
    target = replace(engine.host_target(), l2_bytes=32 << 10)
    monkeypatch.setattr(engine, "host_target", lambda: target)
