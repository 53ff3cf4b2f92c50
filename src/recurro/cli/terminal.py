"""Writes text and JSON to the terminal, with no control character from a model in either."""

import json
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from recurro.printable import printable_lines, table


def say(text: str) -> None:
    print(printable_lines(text))


def complain(text: str) -> None:
    print(printable_lines(text), file=sys.stderr)


def say_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(table(header, rows))


def say_json(document: Mapping[str, Any]) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def json_number(value: float | None) -> float | None:
    """JSON has no NaN and no infinity, so they become null."""
    return value if value is not None and math.isfinite(value) else None


def array_type(array: NDArray[Any]) -> str:
    return f"{array.dtype}{list(array.shape)}"
