"""Races replaced layers and a `Recurrent` against torch's layer on a PackedSequence, and a dense batch."""

import copy
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import recurro.torch
from harness.command import argument_parser, publish, select
from harness.host import host_machine
from harness.page import Machine, Page, markdown_table, mean_speedup, microseconds, times
from harness.scoreboard import Score, Scoreboard, Scores, matching, speedups
from recurro.bench.agreement import Tolerance, compare
from recurro.bench.contest import Contestant, contest
from recurro.runtime.race import race

LENGTHS = {
    "skewed": [4000, *[8] * 255],
    "spread": [1 + n * 99 // 63 for n in range(64)],
    "close": [100 - n // 2 for n in range(32)],
    "tiny": [3, 1, 2],
}


class PackedProblem(NamedTuple):
    lengths: list[int]
    layer: Any
    trains: bool
    #: Whether ours is a `Recurrent` of the layer's cell.
    is_cell: bool = False

    def enter(self, layer: Any, x: Any) -> Contestant:
        is_packed, like = isinstance(x, PackedSequence), next(layer.parameters())
        x = x.to(like.device, like.dtype)
        leaves = [(x.data if is_packed else x).requires_grad_(), *layer.parameters()]

        def call() -> list[Any]:
            with torch.set_grad_enabled(self.trains):
                y = layer(x)[0].data if is_packed else layer(x)[0]
            gradients = torch.autograd.grad(y, leaves, y.detach()) if self.trains else ()
            if like.is_cuda:
                torch.cuda.synchronize()
            return [y, *gradients]

        return Contestant(
            call, lambda: {str(n): y.detach().float().cpu().numpy() for n, y in enumerate(call())}
        )

    def score(self, device: str, rounds: int) -> Score:
        theirs, batch, width = self.layer.to(device), len(self.lengths), self.layer.input_size
        ours = as_recurrent(theirs) if self.is_cell else recurro.torch.replace(copy.deepcopy(theirs))
        x = pack_sequence([torch.randn(n, width) for n in self.lengths], enforce_sorted=False)
        want, own = self.enter(copy.deepcopy(theirs).double(), x).answer(), self.enter(ours, x)
        tolerance = Tolerance(precision="fp32" if device == "cpu" else "tf32")
        peers = {"torch": lambda: self.enter(theirs, x)}
        result = contest(own, peers, lambda got: compare(got, want, tolerance), rounds=rounds)
        dense = self.enter(ours, torch.randn(round(sum(self.lengths) / batch), batch, width))
        cost = race({"packed": own.call, "dense": dense.call}, rounds=rounds).speedup("dense", over="packed")
        return Score(result, {"of dense": times(cost)})


def as_recurrent(layer: torch.nn.LSTM) -> Any:
    cell = torch.nn.LSTMCell(layer.input_size, layer.hidden_size, device=layer.weight_ih_l0.device)
    cell.load_state_dict({name.removesuffix("_l0"): x for name, x in layer.state_dict().items()})
    return recurro.torch.Recurrent(cell)


def problems() -> dict[str, PackedProblem]:
    torch.manual_seed(0)
    layers = {
        "lstm-64x128": torch.nn.LSTM(64, 128),
        "lstmcell-64x128": torch.nn.LSTM(64, 128),
        "bigru-256x384": torch.nn.GRU(256, 384, bidirectional=True),
    }
    return {
        f"{use}-{layer}-{spread}": PackedProblem(lengths, layers[layer], use == "train", "cell" in layer)
        for use in ("run", "train")
        for layer in layers
        for spread, lengths in LENGTHS.items()
        # Torch's backward pass on a CPU is quadratic in the longest row, and would take a minute here.
        if (use, spread) != ("train", "skewed") or layer.startswith("lstm")
    }


def page(machine: Machine, scores: Scores) -> Page:
    rows = [
        [
            row,
            microseconds(x.seconds()),
            microseconds(x.seconds("torch")),
            times(x.speedup()),
            *x.extras.values(),
        ]
        for row, x in scores.items()
    ]
    lines = [
        mean_speedup(measure, "torch", speedups(matching(scores, pattern)), is_headline=True)
        for pattern, measure in (("run-*", "inference"), ("train-*", "training"))
    ]
    table = markdown_table(["row", "recurro", "torch", "speed-up", "of dense"], rows)
    return Page("packed", machine, lines, {"rows": table})


def main() -> None:
    parser = argument_parser(__doc__, "'run-*'")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments, rows, board = parser.parse_args(), problems(), Scoreboard()
    torch.set_num_threads(1)
    scores = board.run(
        "inputs x hidden, and the rows' lengths: microseconds",
        select(rows, arguments.rows),
        lambda row: rows[row].score(arguments.device, arguments.rounds),
        ["torch"],
        ["of dense"],
    )
    board.exit_if_failed()
    if arguments.page and arguments.device == "cpu":
        publish(page(host_machine(["torch"]), scores), arguments.page)


if __name__ == "__main__":
    main()
