"""Times one tick of a pool of many streams on an NVIDIA GPU, with the frames already on the card.

Its answer is checked against the CPU's. The models are the stream models in $RECURRO_SHARED/models.
"""

import os
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import recurro
from harness.page import write_part
from harness.scoreboard import argument_parser, markdown_table, positive, select
from problems.streams import StreamProblem, stream_problems
from recurro.bench.agreement import Tolerance, compare

CHECKED_STREAMS, CHECKED_TICKS = 64, 3
METHOD = """One tick of a pool of {streams:,} streams on an {gpu}, with the frames already on the card.
It is timed by the host's clock, from a list of ids to the GPU's end. Back to back, the host prepares a tick
during the one before. In the last column 1% of the streams are new in each tick, and their number changes."""
COLUMNS = [
    "model",
    "precision",
    "tick, ms",
    "of which the host's",
    "with an array of ids",
    "back to back",
    "with streams coming and going",
]


def row(problem: StreamProblem, streams: int, ticks: int, precision: str) -> list[str]:
    model = recurro.compile(problem.path, device="cuda", precision=precision, fallback=False)
    pool, hosted, fixed = model.pool(streams, problem.pairs), problem.frames(streams), problem.fixed
    ids, frames = [pool.open() for _ in range(streams)], {problem.input: torch.from_numpy(hosted).cuda()}

    judge = recurro.compile(problem.path).pool(CHECKED_STREAMS, problem.pairs)
    sample = np.linspace(0, streams - 1, CHECKED_STREAMS).astype(int)
    theirs = [judge.open() for _ in sample]
    for _ in range(CHECKED_TICKS):
        got = {name: y.to_host()[sample] for name, y in pool.push(ids, frames, fixed).items()}
        want = judge.push(theirs, {problem.input: hosted[sample]}, fixed)
        for difference in compare(got, want, Tolerance(precision=precision)):
            if not difference.ok:
                raise SystemExit(f"{problem.path}: {difference}")

    def tick(ids: Any) -> tuple[float, float]:
        own = {name: x[: len(ids)] for name, x in frames.items()}
        start = time.perf_counter()
        pool.push(ids, own, fixed)
        queued = time.perf_counter()
        torch.cuda.synchronize()
        return time.perf_counter() - start, queued - start

    steady, host = map(statistics.median, zip(*(tick(ids) for _ in range(ticks)), strict=True))
    array = np.array(ids)
    arrayed = statistics.median(tick(array)[0] for _ in range(ticks))
    start = time.perf_counter()
    for _ in range(ticks):
        pool.push(ids, frames, fixed)
    torch.cuda.synchronize()
    back_to_back = (time.perf_counter() - start) / ticks

    rng, changing = np.random.default_rng(0), []
    for _ in range(ticks):
        for place in rng.choice(streams, max(streams // 100, 1), replace=False):
            pool.close(ids[place])
            ids[place] = pool.open()
        changing.append(tick(ids[: streams - int(rng.integers(streams // 100 + 1))])[0])
    return [
        f"{seconds * 1e3:.2f}"
        for seconds in (steady, host, arrayed, back_to_back, statistics.median(changing))
    ]


def main() -> None:
    parser = argument_parser(__doc__, "'silero*'")
    parser.add_argument("--streams", type=positive, default=10_000)
    parser.add_argument("--precision", nargs="+", default=["fp32"], choices=["fp32", "tf32", "fp16", "bf16"])
    parser.add_argument("--page", type=Path, help="the performance page to write")
    parser.set_defaults(rounds=100)
    arguments = parser.parse_args()
    if not os.environ.get("RECURRO_SHARED"):
        parser.error("set RECURRO_SHARED")
    problems, rows = stream_problems(Path(os.environ["RECURRO_SHARED"], "models")), []
    for name in select(problems, arguments.rows):
        for precision in arguments.precision:
            rows.append(
                [name, precision, *row(problems[name], arguments.streams, arguments.rounds, precision)]
            )
            print(*rows[-1], flush=True)
    print(table := markdown_table(COLUMNS, rows))
    if arguments.page:
        method = METHOD.format(streams=arguments.streams, gpu=torch.cuda.get_device_name())
        command = "    python benchmarks/gpu_streams.py --page docs/performance.md"
        write_part(arguments.page, "gpu-streams", ["## Streams on the GPU", method, command, table])


if __name__ == "__main__":
    main()
