"""Follows torch's switches that let a GPU multiply float32 values as tf32.

torch has one for cuDNN's recurrent layers, one for its convolutions, and one for matrix products. By default
the first two are on. Without cuDNN, layers and convolutions are made of matrix products.
"""

import os

import torch

from recurro.ir.source import Source

#: For each op of a source graph that multiplies, torch's name for the switch that governs it.
_SWITCHES = {
    "layer": "rnn",
    "conv": "conv",
    "conv_transpose": "conv",
    "matmul": "matmul",
    "wide_matmul": "matmul",
}


def switches_of(source: Source) -> frozenset[str]:
    """The switches that govern the source's products. If there are none, it never uses tf32."""
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":  # NVIDIA's libraries then ignore torch's switches.
        return frozenset()
    return frozenset(_SWITCHES[node.op] for node in source.graph.walk() if node.op in _SWITCHES)


def precision_by(switches: frozenset[str]) -> str | None:
    """The precision that they now ask for. torch's getter also sees its older and its broader settings."""
    allowed = {switch for switch in switches if _allows(switch)}
    if allowed and allowed == switches:
        return "tf32"
    return "tf32-conv" if "conv" in allowed else None


def _allows(switch: str) -> bool:
    governing = switch if torch._C._get_cudnn_enabled() else "matmul"
    return bool(torch._C._get_fp32_precision_getter("cuda", governing) == "tf32")
