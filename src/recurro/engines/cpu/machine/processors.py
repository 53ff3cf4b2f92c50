"""Reads the names that users give to other machines."""

import re

from recurro.engines.cpu.machine.target import TARGETS, Target, host_target
from recurro.errors import UnsupportedError

#: For each target, its own name and then the processors that it is the best choice for.
_NAMES = {
    "sse": ("x86-64-v2", "nehalem", "westmere", "sandybridge", "ivybridge", "goldmont", "tremont"),
    "avx2": ("x86-64-v3", "haswell", "broadwell", "skylake", "znver1", "znver2", "znver3"),
    "avx2-vnni": ("alderlake",),
    "avx512": ("x86-64-v4", "skylake-avx512"),
    "avx512-vnni": ("cascadelake", "icelake-server", "sapphirerapids", "znver4", "znver5"),
    "neon": ("generic", "cortex-a53", "cortex-a57", "cortex-a72"),
    "neon-dot": (
        *("neoverse-n1", "neoverse-n2", "neoverse-v1", "neoverse-v2"),
        *("cortex-a55", "cortex-a76", "cortex-a78"),
    ),
}
_TRIPLE = re.compile(r"(?:(x86[-_]64|amd64)|aarch64|arm64)(?:(?:-unknown|-pc)?-linux(?:-gnu|-musl)?)?")


def named_target(machine: str | None, cpu: str | None) -> Target:
    """`machine` is an architecture or a Linux triple. With neither, or the `cpu` "native", it is this one."""
    parsed = None if machine is None else _TRIPLE.fullmatch(machine)
    if machine is not None and not parsed:
        raise UnsupportedError(f"expected the target x86-64 or aarch64, on Linux; got {machine!r:.80}")
    if cpu is None:
        return TARGETS["avx2" if parsed[1] else "neon"] if parsed else host_target()
    known = {name: TARGETS[key] for key, names in _NAMES.items() for name in names}
    known["native"] = host_target()
    fitting = {name: x for name, x in known.items() if not parsed or x.is_x86 == bool(parsed[1])}
    if cpu not in fitting:
        what = "a CPU" if machine is None else f"a CPU of {machine}"
        raise UnsupportedError(f"expected {what}, one of {', '.join(fitting)}; got {cpu!r:.80}")
    return fitting[cpu]
