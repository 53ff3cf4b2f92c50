"""Writes what is neither arithmetic nor memory: the clock, spin loops and the floating-point mode."""

import time

from recurro.engines.cpu.llvm.types import INDEX, WORD
from recurro.engines.cpu.llvm.writer import Index, LlvmValue, Writer
from recurro.ir.dtype import DType


def clock(code: Writer) -> LlvmValue:
    """Reads the C library's monotonic clock, in nanoseconds."""
    cells = code.stack(DType.I64, 2, 8)
    code.call("clock_gettime", WORD, code.constant(time.CLOCK_MONOTONIC, DType.I32), cells)
    return code.load(cells, DType.I64) * 10**9 + code.member(cells, 8, DType.I64)


def pause(code: Writer) -> None:
    """Tells the processor that this is a spin loop."""
    isa = code.target.isa
    code.call_void(isa.pause, *(code.constant(n, DType.I32) for n in isa.pause_arguments))


def float_mode(code: Writer) -> LlvmValue:
    """Reads the thread's floating-point mode, as an int64."""
    if not code.target.isa.mode_in_memory:
        return code.call(code.target.isa.read_mode, INDEX)
    cell = code.stack(DType.I32, 1, 4)
    code.call_void(code.target.isa.read_mode, cell)
    return code.cast(code.load(cell, DType.U32), DType.I64)


def set_float_mode(code: Writer, mode: Index) -> None:
    if code.target.isa.mode_in_memory:
        cell = code.stack(DType.I32, 1, 4)
        code.store(code.cast(code.value(mode), DType.I32), cell)
        mode = cell
    code.call_void(code.target.isa.write_mode, mode)


def flush_denormals(code: Writer) -> None:
    """Sets the mode that kernels run in: round to nearest, no traps, and denormals are zero."""
    set_float_mode(code, code.target.isa.flushing_denormals)
