"""Trains one model through recurro's back end for torch.compile, and its copy in eager torch, in turns."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress
from torch import Tensor, nn


class Run:
    """A model as it learns, with its curves. `forward` is the model, compiled or not."""

    def __init__(self, model: nn.Module, forward: Callable[..., Any], rate: float, seed: int) -> None:
        self.model, self.forward = model, forward
        self.optimiser = torch.optim.Adam(model.parameters(), rate)
        #: Both runs draw the same numbers from theirs.
        self.generator = torch.Generator(next(model.parameters()).device).manual_seed(seed)
        self.curves: dict[str, list[float]] = {}
        self.seconds: list[float] = []

    def learn(self, loss_of: Callable[..., Tensor], *batch: Any) -> float:
        """Takes one timed step of the optimiser, and returns the loss."""
        start = time.perf_counter()
        loss = loss_of(self.forward, *batch)
        self.optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimiser.step()
        value = float(loss.detach())
        self.seconds.append(time.perf_counter() - start)
        return value


def both_runs(model: nn.Module, rate: float, seed: int) -> dict[str, Run]:
    twin = copy.deepcopy(model)
    return {
        "recurro": Run(twin, torch.compile(twin, backend="recurro"), rate, seed),
        "torch": Run(model, model, rate, seed),
    }


def train(runs: dict[str, Run], step: Callable[[Run], dict[str, float]], steps: int) -> None:
    """Each `step` gives a point of each curve. The progress bar shows the first curve."""
    with Progress() as progress:
        task = progress.add_task("compiling", total=steps)
        for _ in range(steps):
            for run in runs.values():
                for name, value in step(run).items():
                    run.curves.setdefault(name, []).append(value)
            shown = next(iter(runs["torch"].curves))
            latest = ", ".join(f"{name} {run.curves[shown][-1]:.2f}" for name, run in runs.items())
            progress.update(task, advance=1, description=f"{shown}: {latest}")
    for name, run in runs.items():
        first, last = run.curves[shown][0], statistics.mean(run.curves[shown][-10:])
        pace = f"{statistics.median(run.seconds) * 1e3:.1f} ms a step, {run.seconds[0]:.1f} s for the first"
        print(f"{name:<8} {shown} {first:.2f} to {last:.2f}, {pace}")


def draw_curve(axes: Any, runs: dict[str, Run], curve: str, unit: str) -> None:
    for (name, run), style in zip(runs.items(), ("-", ":"), strict=True):
        axes.plot(run.curves[curve], style, label=name)
    axes.set(xlabel=unit, ylabel=curve)
    axes.legend()


def parse(about: str | None, arguments: list[str] | None, plot: str, **sizes: int) -> argparse.Namespace:
    """Reads the common options, and one for each of `sizes`, and seeds torch."""
    parser = argparse.ArgumentParser(description=about)
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"by default {default}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("-o", "--plot", type=Path, default=Path(plot))
    options = parser.parse_args(arguments)
    for name in sizes:
        if getattr(options, name) < 1:
            parser.error(f"--{name}: expected a positive number")
    if not options.plot.parent.is_dir() or options.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error("--plot: expected a .png, .svg or .pdf file in a folder that exists")
    torch.manual_seed(options.seed)
    return options
