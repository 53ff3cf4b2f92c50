"""Trains a character model with recurro and with torch from one seed, and plots both loss curves."""

import argparse
import copy
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from rich.progress import Progress
from torch import Tensor, nn

import recurro.torch
from cells import CELLS, State, looped
from matrix_cells import MATRIX_CELLS

LAYERS = {"LSTM": nn.LSTM, "GRU": nn.GRU}
OWN_CELLS = CELLS | MATRIX_CELLS
LENGTH, BATCH, EMBEDDING = 100, 32, 64


class Looped(nn.Module):
    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        return looped(self.cell, x, state)


class Writer(nn.Module):
    """Scores each next character."""

    def __init__(self, cell: str, characters: int, hidden: int) -> None:
        super().__init__()
        self.embed, self.score = nn.Embedding(characters, EMBEDDING), nn.Linear(hidden, characters)
        is_torchs = cell in LAYERS
        self.layer = (
            LAYERS[cell](EMBEDDING, hidden) if is_torchs else Looped(OWN_CELLS[cell](EMBEDDING, hidden))
        )

    def forward(self, codes: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        y, last = self.layer(self.embed(codes), state)
        return self.score(y), last


def with_recurro(model: Writer) -> Writer:
    model = copy.deepcopy(model)
    if isinstance(model.layer, Looped):
        model.layer = recurro.torch.Recurrent(model.layer.cell)
    return recurro.torch.replace(model)


class Run:
    def __init__(self, model: Writer) -> None:
        self.model, self.optimiser = model, torch.optim.Adam(model.parameters(), 5e-3)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, codes: Tensor) -> None:
        start = time.perf_counter()
        loss = nn.functional.cross_entropy(self.model(codes[:-1])[0].flatten(0, 1), codes[1:].flatten())
        self.optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimiser.step()
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - start)


def train(runs: dict[str, Run], codes: Tensor, steps: int) -> None:
    """All the runs see the same batches."""
    with Progress() as progress:
        task = progress.add_task("compiling", total=steps)
        for _ in range(steps):
            batch = codes[torch.randint(len(codes) - LENGTH, (BATCH,)) + torch.arange(LENGTH + 1)[:, None]]
            for run in runs.values():
                run.step(batch)
            losses = ", ".join(f"{name} {run.losses[-1]:.3f}" for name, run in runs.items())
            progress.update(task, advance=1, description=f"loss: {losses}")


def written(model: Writer, first: Tensor, count: int) -> list[int]:
    code, state, codes = first.view(1, 1), None, []
    with torch.no_grad():
        for _ in range(count):
            scores, state = model(code, state)
            code = torch.multinomial((scores[0] / 0.7).softmax(-1), 1)
            codes.append(int(code))
    return codes


def plot(runs: dict[str, Run], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (name, run), style in zip(runs.items(), ("-", ":"), strict=True):
        axes.plot(run.losses, style, label=name)
    axes.set(title=title, xlabel="step", ylabel="cross-entropy, nats a character")
    axes.legend()
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> dict[str, Run]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", help="a UTF-8 file; by default Python's own help")
    parser.add_argument("--cell", choices=[*LAYERS, *OWN_CELLS], default="LSTM")
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("-o", "--plot", type=Path, default=Path("losses.png"))
    options = parser.parse_args(arguments)
    try:
        text = options.text.read_text("utf-8-sig") if options.text else "".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text}: {error}")
    if len(text) <= LENGTH or min(options.steps, options.hidden) < 1:
        parser.error(f"expected more than {LENGTH} characters of text, and positive --steps and --hidden")
    if not options.plot.parent.is_dir() or options.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error("--plot: expected a .png, .svg or .pdf file in a folder that exists")

    alphabet = {character: code for code, character in enumerate(sorted(set(text)))}
    codes = torch.tensor([alphabet[character] for character in text], device=options.device)
    torch.manual_seed(options.seed)
    try:
        model = Writer(options.cell, len(alphabet), options.hidden).to(options.device)
    except ValueError as error:
        parser.error(f"--hidden: {error}")
    runs = {"recurro": Run(with_recurro(model)), "torch": Run(model)}
    train(runs, codes, options.steps)
    plot(runs, f"A character model: {options.cell}, {options.hidden} units", options.plot)

    for name, run in runs.items():
        median = sorted(run.seconds)[len(run.seconds) // 2]
        print(f"{name:<8} loss {run.losses[0]:.3f} to {run.losses[-1]:.3f}, {median * 1e3:.1f} ms a step")
    characters = [x if x.isprintable() or x == "\n" else " " for x in alphabet]
    sample = "".join(characters[code] for code in written(runs["recurro"].model, codes[0], 300))
    print(f"\nThe curves are in {options.plot}. recurro's model writes:\n\n{sample}")
    return runs


if __name__ == "__main__":
    main()
