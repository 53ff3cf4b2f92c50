"""The manual's table of ops says what the registry holds."""

import re
from pathlib import Path

from recurro.ops import composites  # noqa: F401
from recurro.ops.composite import COMPOSITES

#: The importer rewrites these as Resize and ScatterElements.
RENAMED = {"Upsample", "Scatter"}


def test_the_manual_lists_exactly_the_ops_that_have_a_builder():
    manual = (Path(__file__).parents[3] / "docs" / "operators.md").read_text(encoding="utf-8")
    table = manual.partition("## Ops with a builder")[2].partition("##")[0]
    listed = set(re.findall(r"\b[A-Z]\w+", re.sub(r"(?m)^\|[^|]*", "", table)))
    assert listed - RENAMED == {c.onnx.removeprefix("com.microsoft.") for c in COMPOSITES.values() if c.onnx}
