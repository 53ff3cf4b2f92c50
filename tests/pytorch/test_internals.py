"""A torch that lacks a private part that the layers need is refused by that part's name."""

import runpy

import pytest

torch = pytest.importorskip("torch")
import recurro  # noqa: E402
from recurro.torch import internals  # noqa: E402


def test_a_missing_private_hook_is_refused_by_name(monkeypatch):
    monkeypatch.delattr(torch, "_remove_batch_dim")
    with pytest.raises(recurro.UnsupportedError, match=r"needs torch\._remove_batch_dim, which torch \d"):
        runpy.run_path(internals.__file__)
