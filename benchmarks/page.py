"""Puts one machine's results on the performance page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any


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
