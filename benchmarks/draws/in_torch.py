"""Runs a draw in torch: with torch's own layers or a cell in a loop, or with recurro's in their place."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import recurro.torch
from draws.problem import Entrant, Layer, Problem, State, joined

_TORCH_CELLS = (torch.nn.LSTMCell, torch.nn.GRUCell)


def enter_torch(
    problem: Problem, *, replaced: bool = False, exact: bool = False, nudge: float = 0
) -> Entrant:
    """With `replaced` it uses recurro. With `exact` it computes in float64, to give the right answer.

    The `nudge` is added to a layer's input biases.
    """
    draw, dtype = problem.draw, torch.float64 if exact else problem.dtype
    module, is_cell = problem.module(draw.device, dtype), draw.interface == "recurrent"
    for name, parameter in module.named_parameters():
        parameter.data += nudge * name.startswith("bias_ih")
    is_packed = problem.lengths is not None and not is_cell

    def given(tensor: Any) -> Any:
        tensor = tensor.to(draw.device, dtype, copy=True)
        if is_packed:
            return pack_padded_sequence(tensor, problem.lengths, enforce_sorted=False).data
        return tensor.transpose(0, 1).contiguous() if draw.batch_first else tensor

    xs = [given(x).requires_grad_(bool(draw.training)) for x in problem.xs]
    state = tuple(x.to(draw.device, dtype) for x in problem.state)
    layer = _cell(problem, module, replaced) if is_cell else _layer(problem, module, replaced)
    if is_packed:
        order = pack_padded_sequence(problem.xs[0].to(draw.device), problem.lengths, enforce_sorted=False)[1:]
        layer = partial(_packed, layer, order)
    forward, parameters = problem.looped(layer, xs, state), list(module.parameters())
    dys = [given(dy) for dy in problem.dys] if draw.training else []
    autocasts = draw.autocast and not exact
    mode = (
        partial(torch.autocast, draw.device, getattr(torch, draw.dtype))
        if autocasts
        else contextlib.nullcontext
    )

    def infer() -> tuple[list[Any], State]:
        with mode():
            return forward()

    def train() -> tuple[list[Any], State]:
        torch.autograd.graph.increment_version(parameters)  # as an optimiser's step does
        ys, _ = infer()
        return ys, torch.autograd.grad(ys, xs + parameters, dys)

    def whole(sequences: Sequence[Any]) -> Any:
        if is_packed:
            return pad_packed_sequence(PackedSequence(sequences[0].detach(), *order))[0]
        return joined([x.transpose(0, 1) if draw.batch_first else x for x in sequences])

    def results(result: tuple[list[Any], State]) -> list[Any]:
        ys, rest = result
        return [whole(ys), whole(rest[: len(xs)]), *rest[len(xs) :]] if draw.training else [whole(ys), *rest]

    return Entrant(train if draw.training else infer, results)


def _packed(layer: Layer, order: Sequence[Any], x: Any, state: State) -> tuple[Any, State]:
    y, state = layer(PackedSequence(x, *order), state)
    return y.data, state


def _layer(problem: Problem, module: Any, replaced: bool) -> Layer:
    module.flatten_parameters()
    layer: Layer = recurro.torch.replace(module) if replaced else module
    return layer if problem.draw.cell == "lstm" else partial(_with_one_state, layer)


def _with_one_state(layer: Layer, x: Any, state: State) -> tuple[Any, State]:
    y, h = layer(x, state[0])
    return y, (h,)


def _cell(problem: Problem, cell: Any, replaced: bool) -> Layer:
    draw = problem.draw
    lengths = None if problem.lengths is None else problem.lengths.to(draw.device)
    if replaced:
        recurrent: Any = recurro.torch.Recurrent(cell, batch_first=bool(draw.batch_first))
        layer = partial(recurrent, lengths=lengths)
        return partial(_with_one_state, layer) if draw.cell == "grucell" else layer

    def step(x: Any, state: State) -> tuple[Any, State]:
        state = (cell(x, state[0]),) if draw.cell == "grucell" else cell(x, state)
        return state[0], state

    call = step if isinstance(cell, _TORCH_CELLS) else cell

    def loop(x: Any, state: State) -> tuple[Any, State]:
        ys = []
        for t, x_t in enumerate(x.unbind(draw.batch_first)):
            y, new = call(x_t, state)
            if lengths is not None:
                is_live = (t < lengths)[:, None]
                y, new = y * is_live, tuple(map(partial(torch.where, is_live), new, state))
            state = new
            ys.append(y)
        return torch.stack(ys, draw.batch_first), state

    return loop
