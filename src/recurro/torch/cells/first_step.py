"""Has torch run the first step of a cell, where that is unlike the others.

Such a step starts from a number, from None or from a narrower tensor, in the state or in an attribute. Only
the cell knows what it makes of those, so no guess at a wider state would do.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from recurro.errors import InputError
from recurro.frontends.torch.nests import constants, flatten, in_order_of, replacing, sequence_of, tensors_in
from recurro.frontends.torch.scans import CellLoop, batch_axis, call_cell, checked_pair, cleared


def holds_numbers(state: Any) -> bool:
    return any(type(x) in (bool, int, float, complex) for x in constants(flatten(state, [])))


def after_first_step(loop: CellLoop, rest: Callable[[CellLoop], tuple[Any, Any]]) -> tuple[Any, Any]:
    """The results of the loop, whose later steps `rest` runs."""
    if not loop.steps:
        raise InputError("x: expected at least one step, since the first one must widen the state")
    time, sizes = int(loop.batch_first), [loop.steps - 1, 1] if loop.reverse else [1, loop.steps - 1]
    parts = [x.split(sizes, time) for x in tensors_in(loop.x)]
    later = replace(loop, x=replacing(loop.x, [x[not loop.reverse] for x in parts]))
    if loop.lengths is not None:
        return _by_rows(loop, loop.lengths, later, rest)
    y, state = _step(loop, [x[loop.reverse].squeeze(time) for x in parts])
    first = tensors_in(loop.stacked(y, [x.unsqueeze(0) for x in tensors_in(y)]))
    if loop.steps == 1:
        return replacing(y, first), state
    ys, last = rest(replace(later, state=state))
    pairs = zip(first, tensors_in(in_order_of(y, ys)), strict=True)
    joined = [torch.cat((b, a) if loop.reverse else (a, b), time if a.ndim > 1 else 0) for a, b in pairs]
    return replacing(y, joined), last


def _step(loop: CellLoop, frame: list[torch.Tensor]) -> tuple[Any, Any]:
    try:
        returned = call_cell(loop.cell, replacing(loop.x, frame), loop.state, loop.static)
    except (TypeError, AttributeError) as error:
        if loop.state is not None:
            raise
        raise InputError(
            "state: expected a tuple of tensors, since the cell has no initial_state(batch) and fails on None"
        ) from error
    return checked_pair(returned)


def _by_rows(
    loop: CellLoop, lengths: torch.Tensor, later: CellLoop, rest: Callable[[CellLoop], tuple[Any, Any]]
) -> tuple[Any, Any]:
    """Each row starts at its own step, and one that is empty not at all."""
    runs, rows = lengths > 0, torch.arange(loop.batch, device=lengths.device)
    starts = (lengths - 1).clamp(0, loop.steps - 1) if loop.reverse else torch.zeros_like(lengths)
    y, state = _step(loop, [cleared(x[starts, rows][None], runs[None])[0] for x in loop.sequences])
    state = _kept_unless(runs, state, loop.state)
    first, stacks = tensors_in(y), [x.new_zeros((1, *x.shape)) for x in tensors_in(y)]
    if loop.steps > 1:
        ys, state = rest(replace(later, state=state, lengths=lengths - runs.to(lengths.dtype)))
        pairs = zip(stacks, replace(loop, x=in_order_of(y, ys)).sequences, strict=True)
        stacks = [torch.cat((b, a) if loop.reverse else (a, b)) for a, b in pairs]
    is_first = (torch.arange(loop.steps, device=lengths.device).unsqueeze(1) == starts) & runs
    return loop.stacked(y, [_where(is_first, *pair) for pair in zip(first, stacks, strict=True)]), state


def _kept_unless(runs: torch.Tensor, new: Any, old: Any) -> Any:
    """The new state in the rows that run. In the others it is the old, or zero where that has no values."""
    if isinstance(new, torch.Tensor):
        return _where(runs, new, 0 if old is None or (torch.is_tensor(old) and not old.numel()) else old)
    if isinstance(new, dict):
        return {
            key: _kept_unless(runs, x, old[key] if isinstance(old, dict) else old) for key, x in new.items()
        }
    if isinstance(new, (tuple, list)):
        olds = old if isinstance(old, (tuple, list)) else [old] * len(new)
        return sequence_of(type(new), [_kept_unless(runs, *pair) for pair in zip(new, olds, strict=True)])
    return new


def _where(rows: torch.Tensor, new: torch.Tensor, old: Any) -> torch.Tensor:
    """The last axis of `rows` is the batch's, and any other comes before those of `new`."""
    shape = [1] * max(new.ndim, 1)
    shape[batch_axis(new, rows.shape[-1])] = -1
    return torch.where(rows.reshape(*rows.shape[:-1], *shape), new, old)
