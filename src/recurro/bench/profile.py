"""Times each kernel of a model beside the whole call, so that the parts can be checked against the whole."""

import statistics
from dataclasses import dataclass

from recurro.api.inspection import twin_of
from recurro.api.model import Model
from recurro.bench.agreement import Arrays
from recurro.bench.ceilings import fma_rate
from recurro.bench.floors import Floor, floor
from recurro.compiler.segments.report import Explanation, KernelEntry
from recurro.compiler.segments.segment import Spent
from recurro.runtime.os import available_threads
from recurro.runtime.race import race

#: As short as the bursts that time the kernels, so that other processes disturb both equally seldom.
_BURST_SECONDS = 5e-4


@dataclass(frozen=True)
class TimedKernel:
    """A kernel's median time in one call. It has a `floor` if it ran on the CPU and its work is known."""

    kernel: KernelEntry
    seconds: float
    floor: Floor | None


@dataclass(frozen=True)
class Profile:
    """The `kernels` in the order in which they run, and the median time of an ordinary call."""

    explanation: Explanation
    kernels: list[TimedKernel]
    call_seconds: float
    #: The CPU threads that the floors count on.
    threads: int

    @property
    def kernel_seconds(self) -> float:
        return sum(x.seconds for x in self.kernels)


def profile(model: Model, feeds: Arrays, rounds: int) -> Profile:
    """Ordinary calls and timed ones take turns, so that the machine's drift falls on both alike."""
    fresh = twin_of(model, profiled=True)  # Saved or cached code has no clocks.
    runner, inputs = fresh.core.checked_feeds(feeds, None)
    explanation, _ = runner.profile(inputs)  # The first one compiles the code with clocks.
    samples: list[list[Spent]] = []
    calls = {"call": lambda: fresh.run(feeds), "kernels": lambda: samples.append(runner.profile(inputs)[1])}
    call_seconds = race(calls, rounds=rounds, burst=_BURST_SECONDS).median("call")
    threads, kernels = model.core.options.threads or available_threads(), []
    peak = fma_rate() * threads
    for kernel, *spent in zip(explanation.kernels, *samples, strict=False):
        seconds, work = statistics.median(x.seconds for x in spent), spent[0].work
        kernels.append(TimedKernel(kernel, seconds, floor(work, peak, threads) if work and seconds else None))
    return Profile(explanation, kernels, call_seconds, threads)
