"""The process's one team of workers, and how many threads the process may use."""

import contextlib
import ctypes
import mmap
import os
from pathlib import Path

from recurro.runtime import abi
from recurro.runtime.loader import Library

_CGROUPS = Path("/sys/fs/cgroup")


class Team:
    """Its workers start when a task first wants them, and run its code until the process ends."""

    def __init__(self, code: bytes) -> None:
        library = Library(code, ("spread", "barrier"), imports={})
        record = abi.TeamRecord.from_buffer(
            mmap.mmap(-1, ctypes.sizeof(abi.TeamRecord), flags=mmap.MAP_PRIVATE)
        )
        self.spread, self.barrier, self.address = (
            library["spread"],
            library["barrier"],
            ctypes.addressof(record),
        )
        # Workers outlive the interpreter, so it must never free what they use.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, record)))
        os.register_at_fork(
            after_in_child=lambda: ctypes.memset(self.address, 0, ctypes.sizeof(abi.TeamRecord))
        )


def available_threads() -> int:
    """The processors that this process may run on, or its control group's quota if that is less."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([allowed, *cpu_quotas(_CGROUPS, Path("/proc/self/cgroup"))]))


def cpu_quotas(root: Path, membership: Path) -> list[int]:
    """The whole processors' worth of time allowed by the process's control group and by each one above it."""
    limits = []
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            if not controllers:
                limits.append(_read(root / folder / "cpu.max").split())
            elif "cpu" in controllers.split(","):
                limits.append([_read(root / "cpu" / folder / f"cpu.cfs_{x}_us") for x in ("quota", "period")])
    return [int(limit[0]) // int(limit[1]) for limit in limits if limit and limit[0].isdigit()]


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
