"""The walkthrough of a new op works as it stands, in a copy of the tree."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.pages import ROOT, blocks

PAGE = ROOT / "docs/adding-an-op.md"


def test_the_walkthrough_adds_an_op_that_passes_its_generated_tests(tmp_path):
    flatc = next(Path(sys.prefix).glob("flatc-*/bin/flatc"), None)
    if flatc is None:
        pytest.skip("flatc is not installed: `make current` fetches it")
    for folder in ("src", "tools", "docs", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    text, (builder, usage) = PAGE.read_text(encoding="utf-8"), (block.code for block in blocks(PAGE))
    (tmp_path / re.search(r"Create\s+`(\S+)`", text)[1]).write_text(builder)

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "src")}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return done.returncode, done.stdout + done.stderr

    status, output = run("-m", "tools.generate", "--flatc", flatc, "--check")
    assert status == 1 and "make generate" in output
    status, output = run("-m", "tools.generate", "--flatc", flatc)
    written = re.findall(r"wrote (\S+)", output)
    assert (status, len(written)) == (0, 5), output
    for name in written:
        assert Path(name).name in text and "snake" in (tmp_path / name).read_text().lower()
    assert run("-c", usage) == (0, "")
    status, output = run("-m", "pytest", "-q", "tests/api/graph/test_ops.py", "-k", "snake", "-m", "not gpu")
    assert status == 0 and "3 passed" in output, output
