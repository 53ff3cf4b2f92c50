"""A torch that lacks a private part that the layers need is refused by that part's name."""

import re
import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
import recurro  # noqa: E402
from recurro.frontends.torch import internals  # noqa: E402


def test_a_missing_private_hook_is_refused_by_name(monkeypatch):
    monkeypatch.delattr(torch, "_remove_batch_dim")
    with pytest.raises(recurro.UnsupportedError, match=r"needs torch\._remove_batch_dim, which torch \d"):
        runpy.run_path(internals.__file__)


def test_every_private_part_that_the_source_names_is_listed():
    listed = {f"{module}.{name}" for module, names in internals.NEEDED.items() for name in names.split()}
    source = "\n".join(path.read_text() for path in Path(recurro.__file__).parent.glob("**/torch/**/*.py"))
    imports = re.findall(r"from (torch\S*) import (.+)", source)
    used = {f"{module}.{name.split()[0]}" for module, names in imports for name in names.split(", ")}
    used |= set(re.findall(r"(?<![\w.])torch\.[\w.]*\w", source))
    private = {re.sub(r"\.__\w+", "", name) for name in used if re.search(r"\._[^_]", name)}
    missing = {name for name in private if not any(f"{x}.".startswith(f"{name}.") for x in listed)}
    # Only a torch that was built for CUDA has these.
    assert missing == {"torch._C._cuda_getCurrentRawStream", "torch._C._cuda_getDevice"}
