"""Prints the stages of compiling, as far as RECURRO_DEBUG asks."""

import os
import sys
from collections.abc import Callable

from recurro.errors import InputError
from recurro.printable import printable_lines

PASSES, GRAPHS, CODE = 1, 2, 3


def debug_level() -> int:
    setting = os.environ.get("RECURRO_DEBUG") or "0"
    if setting not in ("0", "1", "2", "3"):
        raise InputError(f"RECURRO_DEBUG: expected 0, 1, 2 or 3, got {setting!r}")
    return int(setting)


def trace(level: int, text: Callable[[], str]) -> None:
    if debug_level() >= level:
        print(printable_lines(text()), file=sys.stderr)
