"""Lays out the tables and paragraphs of reports, within the width of a terminal."""

import re
import textwrap
from collections.abc import Sequence
from itertools import zip_longest

from recurro.printable import printable

#: The columns that a report may take.
WIDTH = 120
_INDENT = "    "


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shortened(names: Sequence[str], room: int = 44) -> str:
    """The first distinct names, as many as have `room` but at least one, and how many others there are."""
    names, shown = list(dict.fromkeys(names)), 1
    while shown < len(names) and len(", ".join(names[: shown + 1])) <= room:
        shown += 1
    return ", ".join(names[:shown]) + f" and {len(names) - shown:,} more" * (len(names) > shown)


def wrapped(text: str, indent: str = "") -> str:
    """One paragraph, made printable and broken into lines that fit the width."""
    return textwrap.fill(
        printable(text), WIDTH, initial_indent=indent, subsequent_indent=f"{indent}  ", break_on_hyphens=False
    )


def table(header: Sequence[str], rows: Sequence[Sequence[str]], notes: Sequence[str] = ()) -> str:
    """A table that fits the width, with each row's note beneath it. Long cells are wrapped, not cut."""
    cells = [[printable(cell) for cell in row] for row in [header, *rows]]
    widths = [min(max(map(len, column)), WIDTH) for column in zip(*cells, strict=True)]
    while sum(widths) + 2 * (len(widths) - 1) > WIDTH:
        widths[widths.index(max(widths))] -= 1
    lines = []
    for row, note in zip_longest(cells, ["", *notes], fillvalue=""):
        pieces = ([x] if len(x) <= n else textwrap.wrap(x, n) for x, n in zip(row, widths, strict=True))
        lines += ["  ".join(map(str.ljust, x, widths)).rstrip() for x in zip_longest(*pieces, fillvalue="")]
        clauses = [note] if len(_INDENT + note) <= WIDTH else re.split("; |, (?=or )", note)
        lines += [wrapped(clause, _INDENT) for clause in clauses if clause]
    return "\n".join(lines)
