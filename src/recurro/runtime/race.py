"""Times contestants in turn, in short bursts, so that a machine's drift falls on all of them alike."""

import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

Call = Callable[[], object]
Timer = Callable[[Call, int], float]
"""The seconds that a number of calls take, back to back."""

ROUNDS = 21
BURST_SECONDS = 5e-3
LONGEST_SPIN = 1.0
_TIMINGS = 3


@dataclass(frozen=True)
class Race:
    """The result of a race: each contestant's seconds per call, with one sample for each round."""

    samples: Mapping[str, list[float]]

    def median(self, name: str) -> float:
        return statistics.median(self.samples[name])

    def fastest(self, names: Iterable[str]) -> str | None:
        return min(names, key=self.median, default=None)

    def speedup(self, name: str, over: str) -> float:
        """The median of the rounds' ratios, in which drift cancels as it does not in a ratio of medians."""
        rounds = zip(self.samples[name], self.samples[over], strict=True)
        return statistics.median(other / own for own, other in rounds)


def wall_time(call: Call, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return time.perf_counter() - start


def race(
    calls: Mapping[str, Call],
    *,
    rounds: int = ROUNDS,
    burst: float = BURST_SECONDS,
    timer: Timer = wall_time,
    settle: bool = False,
) -> Race:
    """Gives each contestant one turn a round, in a shuffled order.

    A turn is an untimed burst that refills the caches, and a timed one, each of about `burst` seconds. With
    `settle`, it begins only when the last contestant's workers have stopped spinning on the cores.
    """
    counts = {name: _calls_per_burst(call, timer, burst) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(calls), len(calls)):
            if settle:
                _wait_until_idle()
            timer(calls[name], counts[name])
            samples[name].append(timer(calls[name], counts[name]) / counts[name])
    return Race(samples)


def _wait_until_idle() -> None:
    for _ in range(round(LONGEST_SPIN / BURST_SECONDS)):
        before = time.process_time()
        time.sleep(BURST_SECONDS)
        if time.process_time() - before < BURST_SECONDS / 4:
            return


def _calls_per_burst(call: Call, timer: Timer, burst: float) -> int:
    """Finds how many calls fill a burst, from the quickest of several timings.

    One stall, or a first call that compiles, would otherwise leave a contestant with bursts too short to warm
    its caches and wake its threads.
    """
    count = 1
    while (seconds := min(timer(call, count) for _ in range(_TIMINGS))) < burst / 2:
        count *= 2
    return max(1, round(count * burst / seconds))
