"""Runs a cell without our kernels: as a plain loop, or as the `scan` that `torch.onnx.export` can write."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._higher_order_ops.scan import scan

from recurro.errors import UnsupportedError
from recurro.frontends.torch import standard
from recurro.frontends.torch.nests import flatten, rebuild, replacing, tensors_in
from recurro.frontends.torch.scans import (
    CellLoop,
    WideningError,
    batch_axis,
    call_cell,
    checked_results,
    cleared,
)


def scanned(loop: CellLoop) -> tuple[Any, Any]:
    if torch.jit.is_tracing():
        raise UnsupportedError(
            "TorchScript cannot trace a Recurrent: use recurro.torch.export, "
            "or torch.onnx.export with dynamo=True"
        )
    return _run(loop, scan)


def looped(loop: CellLoop, *, checks: bool = True) -> tuple[Any, Any]:
    """Without `lengths`, the cell gets the caller's own state, and then just what it has returned.

    To cost no more than the user's own loop, it `checks` at most the first step. That names a mistake.
    """
    if loop.lengths is not None:
        return _run(loop, _unrolled)
    frames: Sequence[Any]
    if isinstance(loop.x, torch.Tensor):
        frames = loop.x.unbind(int(loop.batch_first))
    else:
        nest = flatten(loop.x, [])
        frames = [rebuild(nest, iter(x)) for x in _frames(loop.sequences, False)]
    ys: list[Any] = []
    cell, state, static = standard.as_step(loop.cell), loop.state, loop.static
    for x in frames[::-1] if loop.reverse else frames:
        y, state = _checked_step(loop, x) if checks and not ys else cell(x, state, *static)
        ys.append(y)
    return loop.stacked(y, _stacks(ys, loop.reverse)), state


def _checked_step(loop: CellLoop, x: Any) -> Any:
    results = call_cell(loop.cell, x, loop.state, loop.static)
    with contextlib.suppress(WideningError):
        checked_results(loop.state, results)
    return results


def _frames(sequences: list[torch.Tensor], reverse: bool) -> list[tuple[torch.Tensor, ...]]:
    frames = list(zip(*[x.unbind() for x in sequences], strict=True))
    return frames[::-1] if reverse else frames


def _stacks(ys: list[Any], reverse: bool) -> list[torch.Tensor]:
    ys = ys[::-1] if reverse else ys
    columns = [ys] if isinstance(ys[0], torch.Tensor) else zip(*map(tensors_in, ys), strict=True)
    return [torch.stack(column) for column in columns]


def _unrolled(step: Callable[..., Any], state: Any, sequences: list[torch.Tensor], reverse: bool) -> Any:
    ys = []
    for frame in _frames(sequences, reverse):
        state, y = step(state, list(frame))
        ys.append(y)
    return state, replacing(y, _stacks(ys, reverse))


def _run(loop: CellLoop, scan: Callable[..., Any]) -> tuple[Any, Any]:
    sequences, lengths = loop.sequences, loop.lengths
    count = len(sequences)
    if lengths is not None:
        inside = torch.arange(loop.steps, device=lengths.device).unsqueeze(1) < lengths
        sequences = [*(cleared(x, inside) for x in sequences), inside]
    first = tensors_in(loop.state)
    axes = [batch_axis(x, loop.batch) for x in first]

    def step(before: list[torch.Tensor], current: list[torch.Tensor]) -> tuple[Any, Any]:
        y, state = loop.step(current[:count], before)
        after, yields = tensors_in(state), tensors_in(y)
        if current[count:]:
            after = [_chosen(current[-1], *each) for each in zip(axes, after, before, strict=True)]
        return _fresh(after), replacing(y, _fresh(yields))

    last, ys = scan(step, _fresh(first), sequences, reverse=loop.reverse)
    stacks = tensors_in(ys)
    if lengths is not None:
        rows = [1 + batch_axis(y[0], loop.batch) for y in stacks]
        stacks = [cleared(y.movedim(n, 1), inside).movedim(1, n) for y, n in zip(stacks, rows, strict=True)]
    return loop.stacked(ys, stacks), replacing(loop.state, last)


def _chosen(running: torch.Tensor, axis: int, new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    return torch.where(running.reshape(-1, *[1] * (new.ndim - 1 - axis)), new, old)


def _fresh(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A scan takes no two tensors that share memory, and its carries must keep their strides."""
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]
