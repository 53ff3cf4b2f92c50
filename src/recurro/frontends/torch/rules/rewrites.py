"""Functions of torch's that are written again here, since the ops that they dispatch cannot be traced."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true
from torch.nn import functional

from recurro.frontends.torch.sketch import Size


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


def rrelu(
    input: torch.Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> torch.Tensor:
    """torch's own writes its slopes to an operand."""
    slope = torch.empty_like(input).uniform_(lower, upper) if training else (lower + upper) / 2
    y = torch.where(input > 0, input, input * slope)
    return input.copy_(y) if inplace else y


def fake_slice(x: torch.Tensor, dim: int = 0, start: Size = None, end: Size = None, step: int = 1) -> Any:
    """`aten.slice`. Where a bound may lie past a free size, torch 2.11 gives a size that nothing can use."""
    size, shape, strides = x.shape[dim], list(x.shape), list(x.stride())
    if step <= 0:
        raise RuntimeError("slice step must be positive")
    first = 0 if start is None else _within(start, size)
    last = size if end is None or statically_known_true(end == sys.maxsize) else _within(end, size)
    offset = x.storage_offset() + first * strides[dim]
    shape[dim], strides[dim] = (_greater(last - first, 0) + step - 1) // step, strides[dim] * step
    return torch.ops.aten.as_strided.default(x, shape, strides, offset)


def _within(index: Size, size: Size) -> Size:
    if index < 0:
        return _greater(index + size, 0)
    return (
        index
        if guard_or_false(index <= size)
        else size
        if guard_or_false(index > size)
        else torch.sym_min(index, size)
    )


def _greater(a: Size, b: Size) -> Size:
    return a if guard_or_false(a >= b) else b if guard_or_false(a < b) else torch.sym_max(a, b)


def _is_valid(verdicts: torch.Tensor) -> bool:
    """A distribution asks this of its arguments and samples. As under `torch.compile`, they go unchecked."""
    return True


REWRITES: dict[Any, Callable[..., Any]] = {
    torch.bilinear: bilinear,
    functional.one_hot: one_hot,
    functional.rrelu: rrelu,
    torch._is_all_true: _is_valid,
    torch.Tensor._is_all_true: _is_valid,
}
