"""Races real models on the CPU against OpenVINO and ONNX Runtime, whose answer is taken as right.

benchmarks/README.md describes the folder of models.
"""

import json
import os
import time
from pathlib import Path

import recurro
from harness.command import argument_parser, models_folder, publish, select, thread_counts
from harness.host import host_machine
from harness.page import Machine, Page
from harness.scoreboard import (
    Runs,
    Score,
    Scoreboard,
    Scores,
    against_cpu_peers,
    cpu_table,
    raced_peers,
    speedups,
)
from problems.real_models import Entry, fetch, is_quantized, model_feeds, model_path
from recurro.bench.agreement import Tolerance, compare
from recurro.bench.contest import contest
from recurro.bench.contestants import enter_onnxruntime, enter_recurro, onnx_peers

TITLES = {"stream": "Stream models, one frame", "sequence": "Sequence models, one sequence"}
# ONNX Runtime's integer products saturate on some CPUs, so it judges a quantized model only roughly, and
# such a model stays out of the mean.
QUANTIZED_TOLERANCE = Tolerance(rtol=0.1)
COMPILING = "compile, s"


def score(folder: Path, entry: Entry, threads: int, rounds: int) -> Score:
    path = model_path(folder, entry)
    feeds = model_feeds(folder, entry)
    start = time.perf_counter()
    model = recurro.compile(path, threads=threads, fallback=False)
    model.prepare(feeds)
    compile_seconds = time.perf_counter() - start

    quantized = is_quantized(entry)
    tolerance = QUANTIZED_TOLERANCE if quantized else Tolerance()
    want = enter_onnxruntime(path, feeds, threads).answer()
    result = contest(
        enter_recurro(model, feeds),
        onnx_peers(path, feeds, threads),
        lambda got: compare(got, want, tolerance),
        rounds=rounds,
        threads=threads,
    )
    return Score(result, {COMPILING: f"{compile_seconds:.1f}"}, in_mean=not quantized)


def page(machine: Machine, streams: Scores, sequences: Runs) -> Page:
    lines = against_cpu_peers("stream models", {1: streams}) + against_cpu_peers("sequence models", sequences)
    tables = {"streams": cpu_table({1: streams}, [COMPILING]), "sequences": cpu_table(sequences, [COMPILING])}
    chart = {"speed-up over the fastest peer, on one thread": speedups(streams | sequences[1])}
    return Page("cpu-models", machine, lines, tables, chart)


def main() -> None:
    parser = argument_parser(__doc__, "'silero*'", threads=True)
    parser.add_argument("--folder", type=Path, help="the models; by default $RECURRO_SHARED/models")
    parser.add_argument("--kind", choices=TITLES, help="run one suite only")
    parser.add_argument("--fetch", action="store_true", help="download the models that are not in the folder")
    arguments = parser.parse_args()
    os.environ["RECURRO_CACHE"] = os.devnull  # Compiling is timed.
    folder, board = arguments.folder or models_folder(), Scoreboard()
    manifest = json.loads((folder / "manifest.json").read_text())
    entries = {entry["name"]: entry for entry in manifest if arguments.kind in (None, entry["kind"])}

    rows = []
    for name in select(entries, arguments.rows):
        path = model_path(folder, entries[name])
        if arguments.fetch and not path.exists():
            fetch(entries[name], path)
        if not path.exists():
            print(f"{name} is skipped: it is not in the folder, and --fetch downloads it")
        elif not (arguments.page and is_quantized(entries[name])):  # low_precision.py has those on its page.
            rows.append(name)

    def run(kind: str, threads: int) -> Scores:
        return board.run(
            f"{TITLES[kind]}, {threads} thread(s): microseconds a call",
            [name for name in rows if entries[name]["kind"] == kind],
            lambda name: score(folder, entries[name], threads, arguments.rounds),
            ("onnxruntime", "openvino"),
            [COMPILING],
        )

    counts = thread_counts(arguments)
    streams, sequences = run("stream", counts[0]), {threads: run("sequence", threads) for threads in counts}
    board.exit_if_failed()
    if arguments.page:
        publish(page(host_machine(raced_peers(streams, sequences[1])), streams, sequences), arguments.page)


if __name__ == "__main__":
    main()
