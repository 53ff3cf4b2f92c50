"""Runs a draw with the layer primitive, `recurro.RNN`."""

from typing import Any

import torch

import recurro
from draws.problem import Entrant, Problem, State, inferred, joined


def enter_rnn(problem: Problem) -> Entrant:
    draw, native = problem.draw, problem.native
    rnn = recurro.RNN(
        draw.cell.partition("-")[0],
        draw.inputs,
        draw.hidden,
        draw.layers,
        "bi_concat" if draw.directions == 2 else "l2r",
        draw.dtype,
        draw.device,
        activation="relu" if draw.cell == "rnn-relu" else None,
        projection_size=draw.projection,
        threads=draw.threads or None,
    )
    weights = {name: native(x) for name, x in problem.module("cpu", problem.dtype).state_dict().items()}
    xs, first = [native(x) for x in problem.xs], tuple(native(x) for x in problem.state)
    # torch takes the lengths on the host too.
    lengths, is_pair = None if problem.lengths is None else problem.lengths.numpy(), len(first) == 2
    if not draw.training:
        packed = rnn.pack(weights)

        def layer(x: Any, state: State) -> tuple[Any, State]:
            y, last = rnn.forward(packed, x, state if is_pair else state[0], lengths)
            return y, last if is_pair else (last,)

        return Entrant(problem.looped(layer, xs, first), inferred)

    workspace = native(torch.empty(rnn.workspace_size(draw.steps, draw.batch), dtype=torch.uint8))
    dys, state = [native(dy) for dy in problem.dys], first if is_pair else first[0]

    def train() -> tuple[list[Any], list[Any], Any]:
        packed, ys, dxs, grads = (
            rnn.pack(weights),
            [],
            [],
            None,
        )  # the weights change at each step of training
        for x, dy in zip(xs, dys, strict=True):
            y, _ = rnn.forward(packed, x, state, lengths, workspace)
            dx, _, grads = rnn.backward(packed, x, state, y, dy, None, workspace, grads=grads)
            ys.append(y)
            dxs.append(dx)
        return ys, dxs, grads

    return Entrant(train, lambda got: [joined(got[0]), joined(got[1]), *(got[2][name] for name in weights)])
