"""Runs code for AMX on any machine, by turning its instructions into calls of the functions in `amx.cpp`."""

import ctypes
import re
import subprocess
from dataclasses import replace
from pathlib import Path

from recurro.engines.cpu import engine
from recurro.engines.cpu.llvm import assembler
from support.remembering import remembered

FEATURES = frozenset({"amx-tile", "amx-bf16", "amx-int8"})
_SOURCE = Path(__file__).with_name("amx.cpp")
_CALL = re.compile(r"call void @llvm\.x86\.(ldtilecfg|tile\w+|tdp\w+)\(")


class EmulatedMatrixUnit:
    def __init__(self, folder):
        def make(library):
            options = ["-O3", "-march=native", "-ffp-contract=off", "-shared", "-fPIC"]
            subprocess.run(["g++", *options, _SOURCE, "-o", library], check=True)

        self._library = ctypes.CDLL(str(remembered(folder, _SOURCE.read_text(), make)))
        self.take_faults, self.products_done = self._library.take_faults, self._library.products_done

    def install(self, patch):
        """Gives this machine the unit, and the caches of a processor that has one."""
        host, assemble = engine.host_target(), assembler._assemble
        target = replace(
            host, features=host.features | FEATURES, absent=host.absent - FEATURES, l2_bytes=2 << 20
        )
        patch.setattr(engine, "host_target", lambda: target)
        patch.setattr(
            assembler, "_assemble", lambda text, target: assemble(_CALL.sub(self._call, text), target)
        )

    def _call(self, match):
        address = ctypes.cast(getattr(self._library, match[1]), ctypes.c_void_p).value
        return f"call void inttoptr (i64 {address} to ptr)("
