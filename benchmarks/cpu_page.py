"""Runs every CPU suite, and writes this kind of machine's part of the performance page, with its chart."""

import argparse
import os
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

import cpu_layers
import cpu_self
import memory
import models
from harness.page import host_vectors, machine, save_chart, write_part
from harness.scoreboard import Score, markdown_table, microseconds, positive, speedup
from problems.real_models import float_entries
from recurro.bench import ceilings
from recurro.bench.contest import OWN
from recurro.runtime.race import ROUNDS
from recurro.runtime.threads import available_threads

Scores = dict[str, Score]

PEERS = ("onnxruntime", "openvino", "torch")


def measured(rows: Iterable[str], score: Callable[[str], Score]) -> Scores:
    scores = {}
    for row in rows:
        scores[row] = score(row)
        print(f"{row}: {speedup(scores[row]):.2f}x", flush=True)
    return scores


def layer_scores(shapes: Sequence[tuple[int, int, int]], threads: int, rounds: int) -> Scores:
    problems = cpu_layers.layer_problems(shapes)
    torch.set_num_threads(threads)
    return measured(problems, lambda row: cpu_layers.score(problems[row], threads, rounds))


def model_scores(folder: Path, kind: str, threads: int, rounds: int) -> Scores:
    entries = {entry["name"]: entry for entry in float_entries(folder) if entry["kind"] == kind}
    return measured(entries, lambda row: models.score(folder, entries[row], threads, rounds))


def own_scores(rows: Mapping[str, cpu_self.Row], rounds: int) -> Scores:
    return measured(rows, lambda row: cpu_self.score(rows[row], "rival", rounds))


def summary(suites: Mapping[str, Scores]) -> str:
    rows = []
    for title, scores in suites.items():
        ratios = {row: speedup(score) for row, score in scores.items()}
        lowest = min(ratios, key=ratios.__getitem__)
        mean = statistics.geometric_mean(ratios.values())
        rows.append([title, str(len(ratios)), f"{mean:.2f}x", f"{ratios[lowest]:.2f}x, {lowest}"])
    return markdown_table(["suite", "rows", "mean", "lowest"], rows)


def details(scores: Scores, threaded: Scores, cores: int) -> str:
    """The peer is each row's fastest."""
    extras = list(next(iter(scores.values())).extras)
    rows = []
    for row, score in scores.items():
        race, peer = score.result.race, str(score.result.fastest_peer)
        cells = [row, microseconds(race.median(OWN)), f"{microseconds(race.median(peer))}, {peer}"]
        cells += [f"{speedup(score):.2f}x", *score.extras.values()]
        if threaded:
            cells += [microseconds(threaded[row].result.race.median(OWN)), f"{speedup(threaded[row]):.2f}x"]
        rows.append(cells)
    on_all = [f"{OWN}, {cores} threads", "speed-up"] if threaded else []
    return markdown_table(["row", OWN, "fastest peer", "speed-up", *extras, *on_all], rows)


def share_of_peak(layers: Scores, peak: float) -> float:
    problems = cpu_layers.layer_problems(cpu_layers.SHAPES).values()
    return statistics.geometric_mean(
        cpu_layers.flops(p) / peak / layers[p.name].result.race.median(OWN)
        for p in problems
        if p.steps > 1 and p.batch >= 8
    )


def memory_line(folder: Path) -> str:
    growth = max(round(long / short, 1) for _, short, long in memory.scratch_rows())
    ratios = [own / peer for _, own, peer in memory.peak_rows(folder)]
    return (
        f"A layer's scratch memory at 2,000 steps is at most {growth:.1f} times that at 200.\n"
        f"A process that loads a plan and runs it peaks at {min(ratios):.2f} to {max(ratios):.2f} times "
        "the memory of one with ONNX Runtime."
    )


def draw(path: Path, panels: Mapping[str, Scores]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 6), layout="constrained")
    for axes, (title, scores) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        bars = axes.barh(list(scores), [speedup(score) - 1 for score in scores.values()], left=1)
        axes.bar_label(bars, [f"{speedup(score):.1f}" for score in scores.values()], padding=2, fontsize=8)
        axes.set(title=title, xscale="log", xlabel="speed-up over the fastest peer, one thread")
        axes.set_xticks([1, 2, 5, 10, 30], ["1", "2", "5", "10", "30"])
        axes.minorticks_off()
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    save_chart(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("--rounds", type=positive, default=ROUNDS)
    arguments = parser.parse_args()
    if not os.environ.get("RECURRO_SHARED"):
        parser.error("set RECURRO_SHARED")
    os.environ["RECURRO_CACHE"] = os.devnull  # Compiling is timed.
    folder, rounds, cores = (
        Path(os.environ["RECURRO_SHARED"], "models"),
        arguments.rounds,
        available_threads(),
    )
    vectors, key = host_vectors()

    peak = ceilings.fma_rate()
    layers, odd = (layer_scores(shapes, 1, rounds) for shapes in (cpu_layers.SHAPES, cpu_layers.ODD_SHAPES))
    streams, sequences = (model_scores(folder, kind, 1, rounds) for kind in ("stream", "sequence"))
    peak = max(peak, ceilings.fma_rate())
    threaded = layer_scores(cpu_layers.SHAPES, cores, rounds) | model_scores(
        folder, "sequence", cores, rounds
    )
    suites = {
        "layers": layers,
        "odd sizes": odd,
        "stream models": streams,
        "sequence models": sequences,
        f"layers and sequence models, {cores} threads each": threaded,
        "`threads=None` against recurro's `threads=1`": own_scores(cpu_self.thread_rows(), rounds),
        "an LSTM as a `Scan` or `Loop` against recurro's LSTM node": own_scores(cpu_self.loop_rows(), rounds),
    }
    draw(arguments.page.with_name(f"cpu-{key}.svg"), {"layers": layers, "models": streams | sequences})
    raced = {peer for score in layers.values() for peer in score.result.race.samples}
    parts = [
        f"## On the CPU, with {vectors}",
        f"{machine(peak, [x for x in PEERS if x in raced])} Each row had {rounds} rounds.",
        summary(suites),
        f"Layers of 8 rows or more, over many steps, run at {share_of_peak(layers, peak):.0%} of the peak.",
        memory_line(folder),
        f"![recurro's speed-up over the fastest peer, for each layer and model](cpu-{key}.svg)",
        details(layers, threaded, cores),
        details(streams, {}, cores),
        details(sequences, threaded, cores),
    ]
    write_part(arguments.page, key, parts)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
