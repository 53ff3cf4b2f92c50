"""Trains a spiking network to tell words apart by the timing of their spikes, with recurro and with torch.

The model is plain PyTorch, with a loop in `forward` and a surrogate gradient.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from side_by_side import Run, both_runs, draw_curve, parse, train

CHANNELS, WORDS, BATCH = 40, 10, 32


class Spike(torch.autograd.Function):
    """A step at zero, which passes back the slope of a fast sigmoid."""

    @staticmethod
    def forward(ctx: Any, v: Tensor) -> Tensor:
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (v,) = ctx.saved_tensors
        return gradient / (1 + 5 * v.abs()) ** 2


class Listener(nn.Module):
    """Recurrent leaky integrate-and-fire neurons, whose firing rates score each word."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.from_x, self.from_spikes = nn.Linear(CHANNELS, hidden), nn.Linear(hidden, hidden, bias=False)
        self.score = nn.Linear(hidden, WORDS)
        self.decay = nn.Parameter(torch.linspace(0.5, 3, hidden))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        v = spikes = x.new_zeros(x.shape[1], len(self.decay))
        decay, history = self.decay.sigmoid(), []
        for x_t in x:
            v = decay * v * (1 - spikes.detach()) + self.from_x(x_t) + self.from_spikes(spikes)
            spikes = Spike.apply(v - 1)
            history.append(spikes)
        trains = torch.stack(history)
        return self.score(10 * trains.mean(0)), trains


def spoken(onsets: Tensor, length: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """A batch of spike trains, and their words. In every word each channel bursts once, so counts of spikes
    tell nothing. Each utterance has its own start and pace, and noise."""
    options = {"generator": generator, "device": onsets.device}
    words = torch.randint(WORDS, (BATCH,), **options)
    start, pace = torch.rand(2, BATCH, 1, **options)
    bursts = 0.05 + 0.2 * start + (0.5 + 0.2 * pace) * onsets[words]
    time = torch.linspace(0, 1, length, device=onsets.device)[:, None, None]
    chances = 0.03 + 0.6 * torch.exp(-(((time - bursts) / 0.03) ** 2))
    return torch.bernoulli(chances, generator=generator), words


def plot(runs: dict[str, Run], x: Tensor, path: Path) -> None:
    figure = Figure(figsize=(10, 6), layout="constrained")
    top, bottom = figure.subplots(2, 2)
    for axes, curve in zip(top, ("loss", "accuracy"), strict=True):
        draw_curve(axes, runs, curve, "step")
    with torch.no_grad():
        hidden = runs["recurro"].model(x)[1]
    for axes, trains, unit in zip(bottom, (x, hidden), ("input channel", "trained neuron"), strict=True):
        axes.scatter(*trains[:, 0].cpu().nonzero().T, s=8, marker="|", color="black")
        axes.set(xlabel="time in one word", ylabel=unit, xlim=(-1, len(x)))
    figure.suptitle(f"A spiking network learns {WORDS} words")
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> dict[str, Run]:
    options = parse(__doc__, arguments, "spikes.png", steps=400, hidden=64, length=100)
    onsets = torch.rand(WORDS, CHANNELS).to(options.device)
    runs = both_runs(Listener(options.hidden).to(options.device), 5e-3, options.seed)

    def step(run: Run) -> dict[str, float]:
        """Every batch is new, so its accuracy is that on unseen words."""
        x, words = spoken(onsets, options.length, run.generator)
        point = {}

        def loss_of(forward: Callable[..., Any]) -> Tensor:
            scores, trains = forward(x)
            point["accuracy"] = float((scores.argmax(-1) == words).float().mean())
            return nn.functional.cross_entropy(scores, words) + trains.mean()

        point["loss"] = run.learn(loss_of)
        return point

    train(runs, step, options.steps)
    plot(runs, spoken(onsets, options.length, runs["recurro"].generator)[0], options.plot)
    print(f"The curves and the spikes are in {options.plot}.")
    return runs


if __name__ == "__main__":
    main()
