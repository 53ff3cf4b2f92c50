"""Calls torch.nn's own cells, which return only their state, as `Recurrent` calls any other."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from recurro.errors import InputError
from recurro.frontends.torch.nests import replacing, tensors_in

#: Each with the number of tensors in its state.
_CELLS = {torch.nn.LSTMCell: 2, torch.nn.GRUCell: 1, torch.nn.RNNCell: 1}


def step(cell: Any, x: Any, state: Any, static: Sequence[Any]) -> Any:
    if not (count := _states(cell)):
        return cell(x, state, *static)
    given = tensors_in(state)
    if len(given) != count:
        raise InputError(f"state: expected {'(h, c)' if count == 2 else '(h,)'} for {type(cell).__name__}")
    following = tensors_in(cell(x, tuple(given) if count == 2 else given[0], *static))
    return following[0], replacing(state, following)


def as_step(cell: Any) -> Any:
    """A function of (x_t, state, *static), which is the cell itself if that is the user's."""
    return (lambda x, state, *static: step(cell, x, state, static)) if _states(cell) else cell


def initial_state(cell: Any, batch: int) -> Any:
    """None if the cell has no `initial_state(batch)`. Its first step may then make a state for itself."""
    if hasattr(cell, "initial_state") and not _takes_a_tensor(type(cell)):
        return cell.initial_state(batch)
    return tuple([cell.weight_ih.new_zeros(batch, cell.hidden_size) for _ in range(_states(cell))]) or None


@torch.compiler.assume_constant_result
def _takes_a_tensor(kind: type) -> bool:
    """Whether a class's `initial_state` is annotated so. It is then the cell's own helper, for an input."""
    method = inspect.unwrap(getattr(kind, "initial_state", len))
    if not inspect.isfunction(method):
        return False
    first = [name for name in method.__code__.co_varnames if name != "self"][:1]
    return any(method.__annotations__.get(name) in (torch.Tensor, "torch.Tensor", "Tensor") for name in first)


def _states(cell: Any) -> int:
    """Zero for a cell of the user's, which a subclass with its own `forward` is."""
    for kind, count in _CELLS.items():
        if isinstance(cell, kind) and type(cell).forward is kind.forward:
            return count
    return 0
