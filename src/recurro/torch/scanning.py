"""Runs a cell as torch's own `scan`, which `torch.onnx.export` writes as ONNX's."""

from typing import Any

import torch
from torch._higher_order_ops.scan import scan

from recurro.errors import UnsupportedError
from recurro.frontends.torch.nests import replacing, tensors_in
from recurro.frontends.torch.scans import Loop, cleared


def scanned(loop: Loop) -> tuple[Any, Any]:
    if torch.jit.is_tracing():
        raise UnsupportedError(
            "TorchScript cannot trace a Recurrent: use recurro.torch.export, "
            "or torch.onnx.export with dynamo=True"
        )
    sequences, lengths = loop.sequences, loop.lengths
    count = len(sequences)
    if lengths is not None:
        inside = torch.arange(loop.steps, device=lengths.device).unsqueeze(1) < lengths
        sequences = [*(cleared(x, inside) for x in sequences), inside]
    cell, static, like_x, like_state = loop.cell, loop.static, loop.x, loop.state

    def step(before: list[torch.Tensor], current: list[torch.Tensor]) -> tuple[Any, Any]:
        y, state = cell(replacing(like_x, current[:count]), replacing(like_state, before), *static)
        after, yields = tensors_in(state), tensors_in(y)
        if current[count:]:
            after = [_chosen(current[-1], new, old) for new, old in zip(after, before, strict=True)]
            yields = [_chosen(current[-1], new, torch.zeros_like(new)) for new in yields]
        return _fresh(after), replacing(y, _fresh(yields))

    last, ys = scan(step, _fresh(tensors_in(loop.state)), sequences, reverse=loop.reverse)
    return loop.stacked(ys, tensors_in(ys)), replacing(loop.state, last)


def _chosen(running: torch.Tensor, new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    return torch.where(running.reshape(-1, *[1] * (new.ndim - 1)), new, old)


def _fresh(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A scan takes no two tensors that share memory, and its carries must keep their strides."""
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]
