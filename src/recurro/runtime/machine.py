"""Finds what this machine offers to saved CPU code, without importing LLVM.

Code carries a set of words, its needs, and runs on any machine that offers them all.
"""

import functools
import sys

from recurro.runtime.os import PLATFORM, ask_for_matrix_registers, cpu_description

#: The entry from Python reads objects' fields, which lie further on in a free-threaded build.
PYTHON_BUILD = f"object-header-{object.__basicsize__}"


@functools.cache
def offers() -> frozenset[str]:
    """The words that this machine offers. They are also the needs of code written just for it.

    NumPy asks the processor itself, which is right under an emulator too. Linux knows of more features.
    AMX is offered only if the operating system lets the process use it, which is asked here, once.
    """
    detected = sys.modules["numpy._core._multiarray_umath"].__cpu_features__
    listed = cpu_description().get("flags") or cpu_description().get("Features", "")
    words = frozenset({PLATFORM, PYTHON_BUILD, *filter(detected.get, detected), *listed.split()})
    is_refused = "amx_tile" in words and not ask_for_matrix_registers()
    return frozenset(x for x in words if not x.startswith("amx")) if is_refused else words


def processor() -> tuple[str | None, ...]:
    """Facts that tell processors with the same features apart, since schedules follow their caches."""
    return tuple(map(cpu_description().get, ("model name", "cpu family", "model", "cache size", "CPU part")))
