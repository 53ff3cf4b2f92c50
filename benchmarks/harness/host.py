"""Describes the CPU that a benchmark is running on, and the software that it races."""

import importlib.metadata
import platform
import statistics
import time
from collections.abc import Iterable

from harness.page import Machine
from recurro.bench import ceilings
from recurro.engines.cpu.machine.target import host_target
from recurro.runtime.os import available_threads, cpu_description
from recurro.runtime.race import Call, wall_time

PAUSE_SECONDS, _PAUSED_CALLS = 1e-3, 7


def host_machine(packages: Iterable[str] = (), peak: float | None = None) -> Machine:
    """Given a core's `peak` in FLOPs a second, it also measures how fast the core reads its caches."""
    target, limits = host_target(), ""
    name = cpu_description().get("model name", "A processor")
    versions = [f"{package} {importlib.metadata.version(package)}" for package in packages]
    if peak:
        limits = core_limits(peak, [ceilings.read_rate(size << 10) for size in (16, 256, 4096)])
    return Machine(
        f"{name} ({target.cpu}), {available_threads()} cores",
        ", ".join([*versions, f"Python {platform.python_version()}"]),
        {16: "128-bit vectors", 32: "AVX2", 64: "AVX-512"}[target.vector_bytes],
        limits,
    )


def core_limits(peak: float, read_rates: Iterable[float]) -> str:
    rates = ", ".join(f"{rate / 1e9:.0f}" for rate in read_rates)
    return f"one core peaks at {peak / 1e9:.0f} GFLOP/s, and reads 16 KiB, 256 KiB and 4 MiB at {rates} GB/s"


def after_pauses(call: Call, count: int) -> float:
    """Times calls that each come after the workers have gone to sleep. A few stand for any number."""
    seconds = []
    for _ in range(_PAUSED_CALLS):
        time.sleep(PAUSE_SECONDS)
        seconds.append(wall_time(call, 1))
    return statistics.median(seconds) * count
