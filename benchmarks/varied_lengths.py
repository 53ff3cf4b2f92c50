"""Races the sequence models through `InferenceSession`, with another length in every call.

It also times each session's first call, and the longest stall in any later one. The peers keep the free dims
too. benchmarks/README.md describes the folder of models.
"""

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import recurro
from harness.command import argument_parser, models_folder, publish, select
from harness.host import host_machine
from harness.page import Machine, Page
from harness.scoreboard import Score, Scoreboard, Scores, against_cpu_peers, cpu_table, raced_peers
from problems.real_models import Entry, is_quantized, model_feeds, model_path
from recurro.bench.agreement import Tolerance, compare
from recurro.bench.contest import Contestant, contest
from recurro.bench.contestants import onnxruntime_session, openvino_request
from recurro.runtime.race import wall_time

#: The lengths that are raced, and those that are only checked for stalls, as parts of the model's own feed's.
RACED, OTHERS = (0.53, 1.31, 0.77, 1.49, 0.61, 1.13, 0.89, 1.0), (0.1, 0.21, 2.3)
FIRST_CALL, STALL = "first call, s", "longest stall, ms"

Feeds = dict[str, Any]
Run = Callable[[Feeds], Sequence[Any]]


def stretched(entry: Entry, feeds: Feeds, part: float) -> Feeds:
    """The feeds, cut or repeated along their length. That is the longest of the free dims."""
    free = [
        (x["name"], axis, feeds[x["name"]].shape[axis])
        for x in entry["inputs"]
        for axis, dim in enumerate(x["shape"])
        if not isinstance(dim, int) or dim < 0
    ]
    old = max(size for _, _, size in free)
    new, result = max(1, round(old * part)), dict(feeds)
    for name, axis, size in free:
        if size == old:
            result[name] = np.take(result[name], np.arange(new) % old, axis)
    # An input may hold the length itself.
    return {name: np.full_like(x, new) if x.tolist() == [old] else x for name, x in result.items()}


def enter(run: Run, calls: Sequence[Feeds]) -> Contestant:
    def call() -> list[Sequence[Any]]:
        return [run(feeds) for feeds in calls]

    return Contestant(call, lambda: {f"{n} {m}": y for n, ys in enumerate(call()) for m, y in enumerate(ys)})


def openvino_run(path: Path, feeds: Feeds, threads: int) -> Run:
    request, names = openvino_request(path, feeds, threads, reshapes=False)
    return lambda feeds: request.infer([feeds[name] for name in names], share_inputs=True).to_tuple()


def score(folder: Path, entry: Entry, threads: int, rounds: int) -> Score:
    path, feeds = model_path(folder, entry), model_feeds(folder, entry)
    calls, others = ([stretched(entry, feeds, part) for part in parts] for parts in (RACED, OTHERS))
    start = time.perf_counter()
    run = partial(
        recurro.InferenceSession(path, recurro.SessionOptions(intra_op_num_threads=threads)).run, None
    )
    run(feeds)
    first_call = time.perf_counter() - start
    later = (partial(run, x) for x in (*calls, *others))
    stall = max(0, *(wall_time(x, 1) - wall_time(x, 1) for x in later))

    peer = enter(partial(onnxruntime_session(path, threads).run, None), calls)
    peers: Mapping[str, Callable[[], Contestant]] = {
        "onnxruntime": lambda: peer,
        "openvino": lambda: enter(openvino_run(path, feeds, threads), calls),
    }
    want = peer.answer()
    result = contest(
        enter(run, calls), peers, lambda got: compare(got, want, Tolerance()), rounds=rounds, threads=threads
    )
    return Score(result, {FIRST_CALL: f"{first_call:.2f}", STALL: f"{stall * 1e3:.1f}"}, steps=len(calls))


def page(machine: Machine, scores: Scores) -> Page:
    lines = against_cpu_peers("varied lengths", {1: scores})
    return Page("varied-lengths", machine, lines, {"rows": cpu_table({1: scores}, [FIRST_CALL, STALL])})


def main() -> None:
    arguments = argument_parser(__doc__, "'deepfilternet*'", threads=True).parse_args()
    os.environ["RECURRO_CACHE"] = os.devnull  # Compiling is timed.
    folder, board = models_folder(), Scoreboard()
    manifest = json.loads((folder / "manifest.json").read_text())
    entries = {x["name"]: x for x in manifest if x["kind"] == "sequence" and not is_quantized(x)}
    rows = []
    for name in select(entries, arguments.rows):
        if model_path(folder, entries[name]).exists():
            rows.append(name)
        else:
            print(f"{name} is skipped: it is not in the folder, and models.py --fetch downloads it")
    scores = board.run(
        f"Varied lengths, {arguments.threads} thread(s): microseconds a call",
        rows,
        lambda name: score(folder, entries[name], arguments.threads, arguments.rounds),
        ("onnxruntime", "openvino"),
        [FIRST_CALL, STALL],
    )
    board.exit_if_failed()
    if arguments.page:
        publish(page(host_machine(raced_peers(scores)), scores), arguments.page)


if __name__ == "__main__":
    main()
