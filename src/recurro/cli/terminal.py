"""Writes text and JSON to the terminal, with no control character from a model in either."""

import json
import math
import sys
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from recurro.printable import printable_lines


def say(text: str) -> None:
    print(printable_lines(text))


def complain(text: str) -> None:
    print(printable_lines(text), file=sys.stderr)


def say_json(document: Mapping[str, Any]) -> None:
    print(json.dumps(_finite(document), indent=2, allow_nan=False))


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(x) for key, x in value.items()}
    if isinstance(value, list):
        return [_finite(x) for x in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def array_type(array: NDArray[Any]) -> str:
    return f"{array.dtype}{list(array.shape)}"
