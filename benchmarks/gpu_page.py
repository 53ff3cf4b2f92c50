"""Writes the GPU's part of the performance page, and its chart."""

import statistics
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from harness.page import save_chart, write_part
from harness.scoreboard import Score, markdown_table
from recurro.bench.contest import OWN

CUDNN, TORCH, PLAIN = "cudnn", "torch", "plain cell"
CHART = "gpu-layers.svg"

Scores = dict[str, Score]

#: What is measured, of which rows, against whom.
_SUMMARY = [
    ("fp16 layers against torch", "fp16-*", TORCH),
    ("fp16 layers against cuDNN's best algorithm", "fp16-*", CUDNN),
    ("fp32 layers against cuDNN's best algorithm", "fp32-*", CUDNN),
    ("an LSTM with peepholes and clip against recurro's plain LSTM, fp16", "other-lstm-*", PLAIN),
    ("a classic GRU against recurro's GRU with `linear_before_reset=1`, fp16", "other-gru-*", PLAIN),
    ("odd sizes against torch, fp16", "odd-*", TORCH),
]
_INTRODUCTION = """\
## On the GPU

    python benchmarks/gpu_layers.py --page docs/performance.md

{machine}. Every contestant is replayed in a CUDA graph and timed with
events, with tf32 off. The input projection is inside the time. A shape is steps x batch x hidden size, and
the input is as wide as the state. cuDNN is called directly, with the quickest of its four algorithms for each
row; torch calls cuDNN too, and makes its own choice. Times are microseconds a step, and means are geometric.

Each row is first checked against float64. In fp16, recurro's largest error in a row is at most {error:.2f}
times cuDNN's."""
_LARGE = """\
`stack3` is three LSTM layers. The basecaller has three convolutions, five LSTMs in alternating directions
and a linear layer of 1,024 scores."""


def write_page(page: Path, machine: str, scores: Scores) -> None:
    parts = [_INTRODUCTION.format(machine=machine, error=_worst_error_ratio(scores)), _summary(scores)]
    parts.append(f"![recurro's speed-up over cuDNN's best algorithm, for each layer]({CHART})")
    for suite in ("fp16", "fp32"):
        parts += [f"### {suite} layers", _rows(scores, f"{suite}-*", [CUDNN, TORCH])]
    parts += ["### Odd sizes, fp16", _rows(scores, "odd-*", [TORCH])]
    parts += ["### Large layers and whole networks, fp16", _LARGE, _rows(scores, "large-*", [TORCH])]
    _draw(page.with_name(CHART), scores)
    write_part(page, "gpu", parts)


def _matching(scores: Scores, pattern: str) -> Scores:
    return {row.partition("-")[2]: score for row, score in scores.items() if fnmatchcase(row, pattern)}


def _speedup(score: Score, peer: str) -> float:
    return score.result.race.speedup(OWN, over=peer)


def _worst_error_ratio(scores: Scores) -> float:
    errors = (score.result.errors for row, score in scores.items() if not row.startswith(("fp32", "other")))
    return max(row[OWN] / error for row in errors for peer, error in row.items() if peer != OWN)


def _summary(scores: Scores) -> str:
    rows = []
    for title, pattern, peer in _SUMMARY:
        speedups = [_speedup(score, peer) for score in _matching(scores, pattern).values()]
        figures = (statistics.geometric_mean(speedups), min(speedups), max(speedups))
        rows.append([title, *(f"{figure:.2f}x" for figure in figures)])
    return markdown_table(["speed", "mean", "lowest", "highest"], rows)


def _rows(scores: Scores, pattern: str, peers: Sequence[str]) -> str:
    rows = []
    for name, score in _matching(scores, pattern).items():
        times = (f"{score.result.race.median(x) / score.steps * 1e6:.2f}" for x in (OWN, *peers))
        rows.append([name, *times, *(f"{_speedup(score, peer):.2f}x" for peer in peers)])
    names = [peer.replace(CUDNN, "cuDNN") for peer in peers]
    return markdown_table(["row", OWN, *names, *(f"against {name}" for name in names)], rows)


def _draw(path: Path, scores: Scores) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), layout="constrained")
    for axes, suite in zip(figure.subplots(1, 2, sharey=True), ("fp16", "fp32"), strict=True):
        for shift, cell in ((-0.2, "lstm"), (0.2, "gru")):
            rows = _matching(scores, f"{suite}-{cell}-*")
            speedups = [_speedup(score, CUDNN) for score in rows.values()]
            bars = axes.barh([n + shift for n in range(len(rows))], speedups, 0.4, label=cell.upper())
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.set_yticks(range(len(rows)), [name.partition("-")[2] for name in rows])
        axes.set(title=suite, xlabel="speed-up over cuDNN's best algorithm", ylim=(len(rows) - 0.4, -0.6))
        axes.axvline(1, color="black", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.supylabel("steps x batch x hidden", fontsize=10)
    save_chart(figure, path)
