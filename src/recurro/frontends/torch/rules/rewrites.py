"""Functions of torch's that are written again here, since the ops that they dispatch cannot be traced."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional


def bilinear(
    input1: torch.Tensor, input2: torch.Tensor, weight: torch.Tensor, bias: Any = None
) -> torch.Tensor:
    """torch's own takes only fixed sizes."""
    rows = (input1 @ weight.transpose(0, 1).flatten(1)).unflatten(-1, (len(weight), -1))
    y = (rows * input2.unsqueeze(-2)).sum(-1)
    return y if bias is None else y + bias


def one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """The gather checks the indices, as torch's assertions do."""
    classes = torch.arange(int(input.max()) + 1 if num_classes < 0 else num_classes)
    return (classes[input].unsqueeze(-1) == classes).long()


REWRITES: dict[Any, Callable[..., Any]] = {torch.bilinear: bilinear, functional.one_hot: one_hot}
