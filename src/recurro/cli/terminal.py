"""Writes to the terminal. Names come from untrusted files, so nothing written can be an escape sequence."""

import json
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray


def printable(text: str) -> str:
    """The text, with every control character spelled out as Python spells it."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str) -> None:
    print(*map(printable, text.split("\n")), sep="\n")


def complain(text: str) -> None:
    print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr)


def say_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [[printable(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def say_json(document: Mapping[str, Any]) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def json_number(value: float | None) -> float | None:
    """JSON has no NaN and no infinity, so they become null."""
    return value if value is not None and math.isfinite(value) else None


def array_type(array: NDArray[Any]) -> str:
    return f"{array.dtype}{list(array.shape)}"
