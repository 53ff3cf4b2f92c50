"""Races `push_many` and a pool against Python loops over ONNX Runtime and OpenVINO, on one thread.

It also measures the memory of a long recording, and how even a pool's ticks are while streams come and go.
The models are the stream models in $RECURRO_SHARED/models.
"""

import functools
import importlib.metadata
import os
import statistics
import time
import tracemalloc
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

import recurro
from harness.page import write_part
from harness.scoreboard import argument_parser, markdown_table, microseconds, select
from problems.streams import Array, Feeds, Step, StreamProblem, stream_problems
from recurro.bench.agreement import Tolerance, compare
from recurro.bench.contest import OWN, Contestant, Outcome, contest
from recurro.engines.cpu.machine.target import host_target
from recurro.runtime.race import Race

FRAMES, STREAMS = 1000, 256
#: A peer's loop costs the same for each frame, so it is timed on this many.
LOOPED = 32
LIVE_STREAMS, NEW_IN_A_TICK, TICKS = 1000, 20, 500
#: Six minutes and an hour, at 32 ms a frame.
SHORT_RECORDING, LONG_RECORDING = 11_250, 112_500
PEERS = ("onnxruntime", "openvino")

SPEEDS = """Microseconds a frame, on one core of a {cpu}, over {rounds} rounds. Peers: {versions}.
A peer runs one frame a call in a Python loop, or all the pool's streams at once where the file has a batch
axis. Batched, a model's time is mostly that of its multiply-adds, so a peer that can batch comes close."""
STEADINESS = f"""Next, the memory that `push_many` takes besides its inputs and outputs, for six minutes and
for an hour of Silero's frames. With it are {TICKS} ticks of about {LIVE_STREAMS:,} streams, in each of which
{NEW_IN_A_TICK} close and about as many open."""

Peer = Callable[[Feeds], Step]


def raced(
    own: Callable[[], Array], peer: Callable[[Peer], Callable[[], Array]], problem: StreamProblem, rounds: int
) -> Outcome:
    """In seconds a frame. The first answer of each is held against ONNX Runtime's."""
    counts: dict[str, int] = {}

    def entered(name: str, call: Callable[[], Array]) -> Contestant:
        def answer() -> dict[str, Array]:
            counts[name] = len(outputs := call())
            return {problem.output: outputs[:LOOPED].reshape(LOOPED, -1)}

        return Contestant(call, answer)

    want = entered("", peer(problem.onnxruntime)).answer()
    result = contest(
        entered(OWN, own),
        {
            name: functools.partial(lambda name: entered(name, peer(getattr(problem, name))), name)
            for name in PEERS
        },
        lambda got: compare(got, want, Tolerance()),
        rounds=rounds,
    )
    samples = {name: [x / counts[name] for x in times] for name, times in result.race.samples.items()}
    return replace(result, race=Race(samples))


def race_recording(problem: StreamProblem, rounds: int) -> Outcome:
    stream, frames, fixed = compiled(problem).stream(problem.pairs), problem.frames(FRAMES), problem.fixed

    def looped(peer: Peer) -> Callable[[], Array]:
        step, feeds = peer(problem.feeds), dict(problem.feeds)

        def call() -> Array:
            outputs = []
            for feeds[problem.input] in frames[:LOOPED]:
                outputs.append(step(feeds))
            return np.stack(outputs)

        return call

    return raced(
        lambda: stream.push_many({problem.input: frames}, fixed)[problem.output], looped, problem, rounds
    )


def race_pool(problem: StreamProblem, rounds: int) -> Outcome:
    pool, frames, fixed = (
        compiled(problem).pool(STREAMS, problem.pairs),
        problem.frames(STREAMS),
        problem.fixed,
    )
    ids = [pool.open() for _ in range(STREAMS)]

    def looped(peer: Peer) -> Callable[[], Array]:
        if problem.is_batchable:
            return functools.partial(peer(feeds := problem.batched(frames)), feeds)
        step, streams = peer(problem.feeds), [problem.feeds | {problem.input: x} for x in frames[:LOOPED]]
        return lambda: np.stack([step(feeds) for feeds in streams])

    return raced(
        lambda: pool.push(ids, {problem.input: frames}, fixed)[problem.output], looped, problem, rounds
    )


def scratch_bytes(problem: StreamProblem, count: int) -> int:
    """The most that the first `push_many` of a compiled model takes, besides its inputs and outputs."""
    stream, frames = compiled(problem).stream(problem.pairs), problem.frames(100)
    stream.push_many({problem.input: frames[:0]}, problem.fixed)
    frames = np.resize(frames, (count, *frames.shape[1:]))
    tracemalloc.start()
    outputs = stream.push_many({problem.input: frames}, problem.fixed)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return int(peak - outputs[problem.output].nbytes)


def tick_seconds(problem: StreamProblem) -> list[float]:
    """Each tick closes some streams, opens some, and pushes all that are open."""
    pool, rng = compiled(problem).pool(LIVE_STREAMS + NEW_IN_A_TICK, problem.pairs), np.random.default_rng(0)
    ids, frames, fixed = (
        [pool.open() for _ in range(LIVE_STREAMS)],
        problem.frames(pool.capacity),
        problem.fixed,
    )
    pool.push([], {problem.input: frames[:0]}, fixed)
    seconds = []
    for _ in range(TICKS):
        leaving = sorted(rng.choice(len(ids), NEW_IN_A_TICK, replace=False), reverse=True)
        count = LIVE_STREAMS + int(rng.integers(-NEW_IN_A_TICK // 4, NEW_IN_A_TICK // 4 + 1))
        start = time.perf_counter()
        for place in leaving:
            pool.close(ids.pop(place))
        ids += [pool.open() for _ in range(count - len(ids))]
        pool.push(ids, {problem.input: frames[:count]}, fixed)
        seconds.append(time.perf_counter() - start)
    return seconds


def compiled(problem: StreamProblem) -> recurro.Model:
    return recurro.compile(problem.path, threads=1, fallback=False)


def speeds(problems: Mapping[str, StreamProblem], rounds: int) -> str:
    rows, speedups = [], list[list[float]]()
    for name, problem in problems.items():
        results = [race(problem, rounds) for race in (race_recording, race_pool)]
        cells = [name]
        for result, note in zip(results, ("", ", batched" * problem.is_batchable), strict=True):
            if (peer := result.fastest_peer) is None:
                raise SystemExit(f"no peer ran {name}: {result.left_out}")
            own, theirs = (microseconds(result.race.median(x)) for x in (OWN, peer))
            cells += [own, f"{theirs}, {peer}{note}", f"{result.speedup:.2f}x"]
        rows.append(cells)
        speedups.append([result.speedup or 0 for result in results])
        print(*cells, sep="  ", flush=True)
    means = [f"**{statistics.geometric_mean(column):.2f}x**" for column in zip(*speedups, strict=True)]
    columns = [
        f"`push_many` of {FRAMES:,}",
        "fastest peer",
        "speed-up",
        f"a pool of {STREAMS}",
        "fastest peer",
        "speed-up",
    ]
    return markdown_table(["model", *columns], [*rows, ["mean", "", "", means[0], "", "", means[1]]])


def steadiness(problems: Mapping[str, StreamProblem]) -> str:
    rows = []
    for name, problem in problems.items():
        short, long = (f"{scratch_bytes(problem, n) / 2**10:,.0f}" for n in (SHORT_RECORDING, LONG_RECORDING))
        median, late = np.percentile(tick_seconds(problem), [50, 99])
        rows.append([name, short, long, f"{median * 1e3:.1f}", f"{late * 1e3:.1f}", f"{late / median:.2f}x"])
    memory = [f"KiB for {count:,} frames" for count in (SHORT_RECORDING, LONG_RECORDING)]
    return markdown_table(["model", *memory, "median tick, ms", "99th percentile", "ratio"], rows)


def main() -> None:
    parser = argument_parser(__doc__, "'silero*'")
    parser.add_argument("--steady", default="silero-vad", help="the pattern of the rows for memory and ticks")
    parser.add_argument("--page", type=Path, help="the performance page to write")
    arguments = parser.parse_args()
    if not os.environ.get("RECURRO_SHARED"):
        parser.error("set RECURRO_SHARED")
    problems = stream_problems(Path(os.environ["RECURRO_SHARED"], "models"))
    raced_ones, steady_ones = (
        {n: problems[n] for n in select(problems, x)} for x in (arguments.rows, [arguments.steady])
    )
    versions = ", ".join(f"{peer} {importlib.metadata.version(peer)}" for peer in PEERS)
    parts = [
        "## Streams on the CPU",
        "    python benchmarks/streams.py --page docs/performance.md",
        SPEEDS.format(cpu=host_target().cpu, rounds=arguments.rounds, versions=versions),
        speeds(raced_ones, arguments.rounds),
        STEADINESS,
        steadiness(steady_ones),
    ]
    print(*parts[2:], sep="\n\n")
    if arguments.page:
        write_part(arguments.page, "streams", parts)


if __name__ == "__main__":
    main()
