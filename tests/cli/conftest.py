"""Runs the command line in this process."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from recurro.cli import main
from support.plans import LAYER


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    """Runs the command line in a folder that holds layer.onnx and its feeds.npz."""
    monkeypatch.chdir(tmp_path)
    onnx.save(LAYER.model(), "layer.onnx")
    np.savez("feeds.npz", **LAYER.feeds(steps=6, batch=3))

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        out, err = capfd.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run
