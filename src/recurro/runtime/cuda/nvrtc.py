"""Compiles CUDA C++ to machine code, which needs no GPU."""

import functools
from pathlib import Path

from cuda.bindings import nvrtc

from recurro.errors import DeviceError

#: The headers that generated code includes.
INCLUDE = Path(__file__).parent / "include"


@functools.lru_cache(maxsize=1024)
def compile_cubin(source: str, capability: int) -> bytes:
    """Models repeat their layers, and variants their kernels, so results are remembered."""
    try:
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"recurro.cu", 0, [], [])
    except RuntimeError as error:
        raise DeviceError("device 'cuda' needs NVRTC: pip install 'recurro[cuda]'") from error
    try:
        options = [
            f"-arch=sm_{capability}".encode(),
            b"-I" + bytes(INCLUDE),
            b"-std=c++20",
            b"-default-device",
        ]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(f"NVRTC failed for sm_{capability}: {log[:-1].decode(errors='replace')}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
