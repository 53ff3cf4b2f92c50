"""Races `push_many` and a pool against Python loops over ONNX Runtime and OpenVINO, on one thread.

It also measures the memory of a long recording, and how even a pool's ticks are while streams come and go.
The models are the stream models in $RECURRO_SHARED/models.
"""

import functools
import time
import tracemalloc
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

import recurro
from harness.command import announced, argument_parser, models_folder, publish, select
from harness.host import host_machine
from harness.page import Machine, Page, markdown_table, times
from harness.scoreboard import Score, Scores, against_cpu_peers, raced_peers
from problems.streams import Array, Feeds, Step, StreamProblem, stream_problems
from recurro.bench.agreement import Tolerance, compare
from recurro.bench.contest import OWN, Contestant, Outcome, contest
from recurro.runtime.race import Race

FRAMES, STREAMS = 1000, 256
#: A peer's loop costs the same for each frame, so it is timed on this many.
LOOPED = 32
LIVE_STREAMS, NEW_IN_A_TICK, TICKS = 1000, 20, 500
#: Six minutes and an hour, at 32 ms a frame.
SHORT_RECORDING, LONG_RECORDING = 11_250, 112_500
PEERS = ("onnxruntime", "openvino")

Peer = Callable[[Feeds], Step]


def raced(
    own: Callable[[], Array], peer: Callable[[Peer], Callable[[], Array]], problem: StreamProblem, rounds: int
) -> Outcome:
    """Checks each contestant's first answer against ONNX Runtime's, and gives times in seconds a frame."""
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


def steadiness(problem: StreamProblem) -> list[str]:
    short, long = (f"{scratch_bytes(problem, n) / 2**10:,.0f}" for n in (SHORT_RECORDING, LONG_RECORDING))
    median, late = np.percentile(tick_seconds(problem), [50, 99])
    return [short, long, f"{median * 1e3:.1f}", f"{late * 1e3:.1f}", times(late / median)]


def page(
    machine: Machine,
    recordings: Scores,
    pools: Scores,
    batched: Collection[str],
    steady: Sequence[Sequence[str]],
) -> Page:
    recording, pool = f"`push_many` of {FRAMES:,} frames", f"a pool of {STREAMS} streams"
    rows = [
        [name, *score.against_fastest(), *pools[name].against_fastest(", batched" * (name in batched))]
        for name, score in recordings.items()
    ]
    memory = [f"KiB for {count:,} frames" for count in (SHORT_RECORDING, LONG_RECORDING)]
    versus = ("fastest peer", "speed-up")
    fields = {
        "rows": markdown_table(["model", recording, *versus, pool, *versus], rows),
        "steady": markdown_table(["model", *memory, "median tick, ms", "99th percentile", "ratio"], steady),
    }
    lines = against_cpu_peers(recording, {1: recordings}) + against_cpu_peers(pool, {1: pools})
    return Page(
        "streams", machine, lines, {"ticks": TICKS, "live": LIVE_STREAMS, "new": NEW_IN_A_TICK, **fields}
    )


def main() -> None:
    parser = argument_parser(__doc__, "'silero*'")
    parser.add_argument("--steady", default="silero-vad", help="the pattern of the rows for memory and ticks")
    arguments = parser.parse_args()
    problems, recordings, pools = stream_problems(models_folder()), {}, {}
    chosen, steady_ones = select(problems, arguments.rows), select(problems, [arguments.steady])
    for name in announced(chosen):
        recordings[name] = Score(race_recording(problems[name], arguments.rounds))
        pools[name] = Score(race_pool(problems[name], arguments.rounds))
    steady = [[name, *steadiness(problems[name])] for name in steady_ones]
    batched = [name for name in chosen if problems[name].is_batchable]
    machine = host_machine(raced_peers(recordings, pools))
    publish(page(machine, recordings, pools, batched, steady), arguments.page)


if __name__ == "__main__":
    main()
