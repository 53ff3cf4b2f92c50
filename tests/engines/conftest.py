"""The engines are tested on fixed sizes as well as on symbols."""

import pytest

from recurro.compiler.variants.free_sizes import FreeSizes


@pytest.fixture(autouse=True)
def sizes_are_fixed_until_they_change(monkeypatch):
    """A model's first call compiles for its own sizes, whatever the model declares."""
    monkeypatch.setattr("recurro.compiler.segments.runner.FreeSizes", lambda _, named: FreeSizes({}, named))
    monkeypatch.setattr("recurro.compiler.variants.building.companion_symbols", lambda *_: None)
