"""The engine that writes CUDA C++ for NVIDIA GPUs."""

from recurro.engines.cuda.engine import CudaEngine

__all__ = ["CudaEngine"]
