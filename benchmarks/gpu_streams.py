"""Times one tick of a pool of many streams on an NVIDIA GPU, with the frames already on the card.

Its answer is checked against the CPU's. The models are the stream models in $RECURRO_SHARED/models.
"""

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

import recurro
from harness.command import announced, argument_parser, models_folder, positive, publish, select
from harness.gpu import gpu_machine
from harness.page import Comparison, Machine, Page, markdown_table, span
from problems.streams import StreamProblem, stream_problems
from recurro.bench.agreement import Tolerance, compare

CHECKED_STREAMS, CHECKED_TICKS = 64, 3
COLUMNS = [
    "model",
    "precision",
    "tick, ms",
    "of which the host's",
    "with an array of ids",
    "back to back",
    "with streams coming and going",
]


def milliseconds(problem: StreamProblem, streams: int, ticks: int, precision: str) -> list[float]:
    """The time of a tick, measured in the five ways that the columns name."""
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
    return [seconds * 1e3 for seconds in (steady, host, arrayed, back_to_back, statistics.median(changing))]


def page(machine: Machine, streams: int, ticks: Mapping[tuple[str, str], Sequence[float]]) -> Page:
    rows = [[*row, *(f"{x:.2f}" for x in figures)] for row, figures in ticks.items()]
    result = f"{span(figures[0] for figures in ticks.values())} ms"
    line = Comparison(f"a tick of {streams:,} streams", "", len(rows), result, is_headline=True)
    return Page("gpu-streams", machine, [line], {"streams": streams, "rows": markdown_table(COLUMNS, rows)})


def main() -> None:
    parser = argument_parser(__doc__, "'silero*'", rounds=100)
    parser.add_argument("--streams", type=positive, default=10_000)
    parser.add_argument("--precision", nargs="+", default=["fp32"], choices=["fp32", "tf32", "fp16", "bf16"])
    arguments = parser.parse_args()
    problems, machine = stream_problems(models_folder()), gpu_machine()
    ticks = {
        (name, precision): milliseconds(problems[name], arguments.streams, arguments.rounds, precision)
        for name in announced(select(problems, arguments.rows))
        for precision in arguments.precision
    }
    publish(page(machine, arguments.streams, ticks), arguments.page)


if __name__ == "__main__":
    main()
