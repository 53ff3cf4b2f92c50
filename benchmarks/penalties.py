"""Races a gradient penalty on recurro.torch's layers against torch's layer and a loop of its cell."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import recurro.torch
from harness.command import argument_parser, publish, select
from harness.host import host_machine
from harness.page import Machine, Page, markdown_table, mean_speedup, microseconds, times
from harness.scoreboard import Score, Scoreboard, Scores, speedups
from problems.layers import CELLS
from recurro.bench.agreement import Tolerance, compare
from recurro.bench.contest import Contestant, contest

SHAPES = [(20, 4, 32), (100, 8, 128), (100, 32, 256), (50, 64, 512)]
PEERS = ["torch", "loop"]


class PenaltyProblem(NamedTuple):
    cell: str
    steps: int
    batch: int
    hidden: int

    def score(self, device: str, rounds: int) -> Score:
        torch.manual_seed(0)
        theirs = getattr(torch.nn, self.cell.upper())(self.hidden, self.hidden).to(device)
        x = torch.randn(self.steps, self.batch, self.hidden, device=device)
        want = enter(copy.deepcopy(theirs).double(), x.double(), without_cudnn).answer()
        own = enter(recurro.torch.replace(copy.deepcopy(theirs)), x, lambda layer, x: layer(x)[0])
        peers = {
            "torch": partial(enter, theirs, x, without_cudnn),
            "loop": partial(enter, cell_of(theirs), x, looped),
        }
        tolerance = Tolerance(precision="fp32" if device == "cpu" else "tf32")
        return Score(contest(own, peers, lambda got: compare(got, want, tolerance), rounds=rounds), {})


def enter(module: Any, x: Any, run: Callable[[Any, Any], Any]) -> Contestant:
    """The penalty of a Wasserstein critic: each row's slope is to have the norm 1."""
    x, weights = x.detach().requires_grad_(), list(module.parameters())

    def call() -> tuple[Any, ...]:
        (slope,) = torch.autograd.grad(run(module, x).mean(0).sum(), x, create_graph=True)
        gradients = torch.autograd.grad((slope.norm(dim=(0, 2)) - 1).square().mean(), weights)
        if x.is_cuda:
            torch.cuda.synchronize()
        return tuple(gradients)

    return Contestant(call, lambda: {str(n): y.float().cpu().numpy() for n, y in enumerate(call())})


def without_cudnn(layer: Any, x: Any) -> Any:
    """cuDNN has no second derivative."""
    with torch.backends.cudnn.flags(enabled=False):
        return layer(x)[0]


def cell_of(layer: Any) -> Any:
    cell = getattr(torch.nn, f"{layer.mode}Cell")(layer.input_size, layer.hidden_size)
    cell.load_state_dict({name.removesuffix("_l0"): x for name, x in layer.state_dict().items()})
    return cell.to(layer.weight_ih_l0.device)


def looped(cell: Any, xs: Any) -> Any:
    state, ys = None, []
    for x in xs.unbind():
        state = cell(x, state)
        ys.append(state[0] if isinstance(state, tuple) else state)
    return torch.stack(ys)


def page(machine: Machine, scores: Scores) -> Page:
    rows = [
        [
            row,
            microseconds(x.seconds()),
            *(microseconds(x.seconds(peer)) for peer in PEERS),
            times(x.speedup()),
        ]
        for row, x in scores.items()
    ]
    line = mean_speedup("gradient penalties", "torch", speedups(scores), is_headline=True)
    table = markdown_table(["row", "recurro", *PEERS, "speed-up"], rows)
    return Page("penalties", machine, [line], {"rows": table})


def main() -> None:
    parser = argument_parser(__doc__, "'lstm-*'")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments, board = parser.parse_args(), Scoreboard()
    rows = {f"{x}-{'x'.join(map(str, shape))}": PenaltyProblem(x, *shape) for x in CELLS for shape in SHAPES}
    torch.set_num_threads(1)
    scores = board.run(
        "steps x batch x hidden: microseconds for the penalty and its gradients",
        select(rows, arguments.rows),
        lambda row: rows[row].score(arguments.device, arguments.rounds),
        PEERS,
    )
    board.exit_if_failed()
    if arguments.page and arguments.device == "cpu":
        publish(page(host_machine(["torch"]), scores), arguments.page)


if __name__ == "__main__":
    main()
