"""Finds what this machine offers to saved CPU code, without importing LLVM.

Code carries a set of words, its needs, and runs on any machine that offers them all.
"""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Mapping
from pathlib import Path

#: The entry from Python reads objects' fields, which lie further on in a free-threaded build.
PYTHON_BUILD = f"object-header-{object.__basicsize__}"


@functools.cache
def offers() -> frozenset[str]:
    """The words that this machine offers. They are also the needs of code written just for it.

    NumPy asks the processor itself, which is right under an emulator too. Linux knows of more features.
    """
    detected = sys.modules["numpy._core._multiarray_umath"].__cpu_features__
    listed = _description().get("flags") or _description().get("Features", "")
    system = f"{sys.platform}-{os.uname().machine}"
    return frozenset({system, PYTHON_BUILD, *filter(detected.get, detected), *listed.split()})


def processor() -> tuple[str | None, ...]:
    """Facts that tell processors with the same features apart, since schedules follow their caches."""
    return tuple(map(_description().get, ("model name", "cpu family", "model", "cache size", "CPU part")))


@functools.cache
def _description() -> Mapping[str, str]:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as file:
        lines = (line.partition(":") for line in itertools.takewhile(str.strip, file))
        return {key.strip(): value.strip() for key, _, value in lines}
    return {}
