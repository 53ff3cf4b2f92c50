"""Races random uses of recurro against what each user would run instead, and lists the worst."""

import argparse
import itertools
import random
import time
import warnings
from collections.abc import Mapping
from dataclasses import replace

from draws import racing
from draws.draw import INTERFACES, Draw, draws, read_pins
from draws.running import FAILED, Timing, run, run_in_processes
from harness.command import argument_parser, positive, publish
from harness.gpu import gpu_machine, host_time
from harness.host import host_machine
from harness.page import Machine, Page, markdown_table, mean_speedup
from harness.scoreboard import CPU_PEERS, Score
from recurro.runtime.race import wall_time

WORST = 15
MEASURES = {
    "model": "`Model.run`",
    "session": "`InferenceSession`",
    "stream": "streams",
    "pool": "pools",
    "graph": "`Graph.execute`",
    "rnn": "`RNN`",
    "torch": "`replace`",
    "recurrent": "`Recurrent`",
}


def page(machine: Machine, scores: Mapping[Draw, Score], seed: int) -> Page:
    ranked = {f"row {n}": x for n, x in enumerate(sorted(scores, key=lambda x: scores[x].speedup()), 1)}
    groups = {"all draws": INTERFACES} | {measure: (name,) for name, measure in MEASURES.items()}
    lines = []
    for measure, interfaces in groups.items():
        rows = {row: draw for row, draw in ranked.items() if draw.interface in interfaces}
        peers = ", ".join(sorted({CPU_PEERS[draw.peer] for draw in rows.values()}))
        line = mean_speedup(measure, peers, {row: scores[draw].speedup() for row, draw in rows.items()})
        lines.append(line._replace(is_headline=measure in ("all draws", MEASURES["torch"])))
    losses = sum(score.speedup() < 1 for score in scores.values())
    worst = [
        [row, *scores[draw].against_fastest(), f"`python benchmarks/sweep.py --one {draw}`"]
        for row, draw in itertools.islice(ranked.items(), max(WORST, losses))
    ]
    table = markdown_table(["row", "recurro", "peer", "speed-up", "command"], worst, numbers=False)
    return Page("sweep", machine, lines, {"seed": seed, "rows": table})


def parser() -> argparse.ArgumentParser:
    parser = argument_parser(__doc__, rounds=7)
    add = parser.add_argument
    add(
        "pins", nargs="*", metavar="FIELD=VALUES", help="narrow the draws, as in device=cuda or cell=lstm,gru"
    )
    add("--one", action="store_true", help="run one draw, whose other fields have their defaults")
    add("--draws", type=positive, help="by default 200 on the CPU, and 60 on a GPU")
    add("--seed", type=int, default=random.randrange(10**6), help="by default a fresh one")
    add("--seconds", type=float, default=float("inf"), help="start no draw after this time")
    add("--cpu-time", action="store_true", help="for a busy machine: draw one thread, and count its CPU time")
    add("--processes", type=positive, help="compile all the draws in this many, and then time them in turn")
    return parser


def main() -> None:
    arguments = parser().parse_intermixed_args()
    try:
        pins = read_pins(arguments.pins + ["threads=1"] * arguments.cpu_time)
        on_gpu = pins.get("device", ["cpu"]) != ["cpu"]
        if arguments.one:
            chosen = [Draw(**{name: values[0] for name, values in pins.items()})]
        else:
            chosen = list(
                itertools.islice(draws(arguments.seed, pins), arguments.draws or (60 if on_gpu else 200))
            )
    except ValueError as error:
        raise SystemExit(str(error)) from None
    warnings.filterwarnings("ignore", category=UserWarning, module="torch")  # that a layer has no fast kernel
    if not arguments.one:
        print(f"Seed {arguments.seed}. To repeat a row, put its words after --one.", flush=True)
    timer = host_time if on_gpu else racing.cpu_time if arguments.cpu_time else wall_time
    timing, count = Timing(arguments.rounds, timer, time.monotonic() + arguments.seconds), arguments.processes
    results = run_in_processes(chosen, timing, count) if count else run(chosen, timing)
    scores = {draw: x for draw, x in results.items() if isinstance(x, Score)}
    failures = list(results.values()).count(FAILED)
    if scores and not arguments.one:
        # A process that has touched the GPU cannot fork, so this comes last.
        machine = replace(gpu_machine(), vectors="CUDA") if on_gpu else host_machine(["onnxruntime", "torch"])
        publish(page(machine, scores, arguments.seed), None if failures else arguments.page)
    if failures:
        raise SystemExit(f"recurro failed {failures} draws")


if __name__ == "__main__":
    main()
