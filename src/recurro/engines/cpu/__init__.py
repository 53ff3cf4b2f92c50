"""The CPU engine: explicit vector LLVM IR, turned into machine code by llvmlite."""

from recurro.engines.cpu.engine import CpuEngine

__all__ = ["CpuEngine"]
