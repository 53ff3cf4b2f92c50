"""Large results ask for huge pages."""

import re
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from recurro.torch import Recurrent  # noqa: E402

pytestmark = pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages here"
)


def flags_at(address):
    maps = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text())
    [flags] = [flags for start, end, flags in maps if int(start, 16) <= address < int(end, 16)]
    return flags.split()


def test_a_large_result_asks_for_huge_pages():
    x = torch.ones(64, 128, 1024)
    y, _ = Recurrent(lambda x, h: (x + h, x + h))(x, torch.zeros(128, 1024))
    assert y.equal(x.cumsum(0))
    assert "hg" in flags_at(y[1].data_ptr()) and "hg" in flags_at(y[-1].data_ptr())
