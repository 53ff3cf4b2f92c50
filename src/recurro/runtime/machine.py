"""What this machine offers to saved CPU code, found without importing LLVM.

Code carries a set of words, its needs, and runs on any machine that offers them all.
"""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Mapping
from pathlib import Path

_V2 = frozenset({"linux-x86_64", "SSSE3", "SSE42", "POPCNT"})
_V3 = _V2 | {"AVX2", "FMA3", "F16C", "bmi1", "bmi2", "abm", "movbe"}
_V4 = _V3 | {"AVX512_SKX", "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL"}
_ARM = frozenset({"linux-aarch64", "ASIMD"})
#: For each CPU that code can be shipped for, by LLVM's name, the features that LLVM may use for it, by
#: NumPy's names or Linux's. A faster level has more of them, since that is how a plan's code is chosen.
_LEVELS = {
    "x86-64-v2": _V2,
    "x86-64-v3": _V3,
    "alderlake": _V3 | {"avx_vnni", "gfni"},
    "x86-64-v4": _V4,
    "cascadelake": _V4 | {"AVX512_CLX"},
    "generic": _ARM,
    "neoverse-n1": _ARM | {"ASIMDHP", "ASIMDDP", "atomics", "lrcpc"},
}
#: The entry from Python reads objects' fields, which lie further on in a free-threaded build.
_PYTHON = f"object-header-{object.__basicsize__}"


def needs_of_level(cpu: str) -> frozenset[str]:
    return _LEVELS[cpu] | {_PYTHON}


@functools.cache
def offers() -> frozenset[str]:
    """These are also the needs of code that is written for this very machine.

    NumPy asks the processor itself, which is right under an emulator too. Linux knows of more features.
    """
    detected = sys.modules["numpy._core._multiarray_umath"].__cpu_features__
    listed = _description().get("flags") or _description().get("Features", "")
    system = f"{sys.platform}-{os.uname().machine}"
    return frozenset({system, _PYTHON, *filter(detected.get, detected), *listed.split()})


def processor() -> tuple[str | None, ...]:
    """Tells processors with the same features apart, since schedules follow their caches."""
    return tuple(map(_description().get, ("model name", "cpu family", "model", "cache size", "CPU part")))


@functools.cache
def _description() -> Mapping[str, str]:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as file:
        lines = (line.partition(":") for line in itertools.takewhile(str.strip, file))
        return {key.strip(): value.strip() for key, _, value in lines}
    return {}
