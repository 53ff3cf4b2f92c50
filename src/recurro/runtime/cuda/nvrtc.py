"""Compiles CUDA C++ to machine code, which needs no GPU."""

import functools
from importlib.resources import files

from cuda.bindings import nvrtc

from recurro.errors import DeviceError

#: The headers that generated code includes.
INCLUDE = files(__package__) / "include"


@functools.lru_cache(maxsize=1024)
def compile_cubin(source: str, capability: int) -> bytes:
    """Models repeat their layers, and variants their kernels, so results are remembered."""
    names, texts = _headers()
    try:
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"recurro.cu", len(names), texts, names)
    except RuntimeError as error:
        raise DeviceError("device 'cuda' needs NVRTC: pip install 'recurro[cuda]'") from error
    try:
        options = [
            # Only the target with an "a" has the products of warp groups.
            f"-arch=sm_{capability}{'a' * (capability == 90)}".encode(),
            # NVRTC's own cache would write the code to disk, with the small weights that are part of it.
            b"--no-cache",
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


@functools.cache
def _headers() -> tuple[list[bytes], list[bytes]]:
    """Reads their names and texts, since NVRTC could not find them in a package that is a zip file."""
    headers = [file for file in INCLUDE.iterdir() if file.name.endswith(".cuh")]
    return [file.name.encode() for file in headers], [file.read_bytes() for file in headers]
