"""Puts one machine's results on the performance page."""

import importlib.metadata
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from recurro.bench import ceilings
from recurro.engines.cpu.machine.target import host_target
from recurro.runtime.threads import available_threads


def write_part(page: Path, key: str, paragraphs: Sequence[str]) -> None:
    """Replaces what is between the markers of `key`, or else appends to the page."""
    start, end = f"<!-- {key} -->", f"<!-- /{key} -->"
    before, _, rest = (page.read_text() if page.exists() else "# Performance\n").partition(start)
    part, after = "\n\n".join(paragraphs), rest.partition(end)[2] or "\n"
    page.write_text(f"{before.rstrip()}\n\n{start}\n{part}\n{end}{after}")


def save_chart(figure: Any, path: Path) -> None:
    """The same figure gives the same bytes."""
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": path.name}):
        figure.savefig(path, metadata={"Date": None})


def host_vectors() -> tuple[str, str]:
    """The name of this machine's vectors, in a heading and in a key."""
    name = {16: "128-bit vectors", 32: "AVX2", 64: "AVX-512"}[host_target().vector_bytes]
    return name, re.sub(r"\W", "", name.lower())


def processor_name() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else "A processor"


def machine(peak: float, peers: Sequence[str]) -> str:
    versions = ", ".join(f"{peer} {importlib.metadata.version(peer)}" for peer in peers)
    rates = ", ".join(f"{ceilings.read_rate(size << 10) / 1e9:.0f}" for size in (16, 256, 4096))
    return (
        f"{processor_name()} ({host_target().cpu}), {available_threads()} cores.\n"
        f"One core peaks at {peak / 1e9:.0f} GFLOP/s, and reads 16 KiB, 256 KiB and 4 MiB at {rates} GB/s.\n"
        f"Peers: {versions}."
    )
