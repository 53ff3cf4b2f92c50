"""Reads the reference cases in the folder that RECURRO_SHARED names."""

import json
import os
from pathlib import Path

import numpy as np
import pytest


def index_of(collection, **wanted):
    """The matching entries of a collection's index, as test parameters."""
    folder = os.environ.get("RECURRO_SHARED")
    if not folder:
        return [pytest.param(None, id="all")]  # the `shared` fixture then skips the test by name
    entries = json.loads((Path(folder) / collection / "index.json").read_text())
    return [pytest.param(entry, id=entry["name"]) for entry in entries if wanted.items() <= entry.items()]


def data_sets(folder):
    """(feeds, right outputs) for each data file of a case."""
    paths = sorted(folder.glob("data_*.npz"))
    assert paths, f"{folder} holds no data"
    for path in paths:
        with np.load(path) as data:
            yield tuple(
                {key.removeprefix(prefix): data[key] for key in data if key.startswith(prefix)}
                for prefix in ("in:", "out:")
            )
