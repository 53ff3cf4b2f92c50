"""Measures this machine, and prints its record for engines/cpu/machine/microarchitectures.py.

Run it on a quiet machine; it takes about a minute. Rates and latencies come from microbenchmarks. The other
costs are fitted by least squares, so that the engine's own models predict the times of forced schedules.

A record that predicts times better need not choose better schedules. Compare benchmarks/cpu_layers.py before
and after pasting it.
"""

import argparse
import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any, NamedTuple

import numpy as np

from problems import cpu_probes
from problems.cpu_probes import Probe
from recurro.engines.cpu.machine.microarchitectures import Microarchitecture
from recurro.engines.cpu.machine.target import Target, host_target
from recurro.ir.dtype import Array, DType
from recurro.runtime.os import available_threads
from recurro.runtime.race import Call, Timer, race, wall_time

#: These weigh a gain against a risk or against other programs, so no timing of an idle machine settles them.
POLICY = (
    "cycles_per_thread",
    "cycles_per_waking",
    "cycles_per_region",
    "patient_cycles",
    "least_saving",
    "wavefront_slowdown",
)
#: The fields that each kind of probe is fitted for.
FITTED = {
    "tiles": (
        *("tile_cycles", "product_cycles", "fetch_rate", "contention", "stall_cycles"),
        *("wide_load_cycles", "wide_loads_per_fma"),
    ),
    "matrix_tiles": ("matrix_product_cycles", "matrix_store_cycles", "matrix_switch_cycles"),
    "maps": (
        *("instructions_per_cycle", "gathered_lane", "strided_lane", "shuffled_load"),
        *("transposed_vector", "halving"),
    ),
    "meetings": ("barrier_cycles", "member_cycles", "line_cycles"),
}
ROUNDS = 7
#: Changing a field by a factor of e counts as much as this error in the log of one time. It keeps the fields
#: about which the timings say little near their old values.
STIFFNESS = 0.2
#: The change in the log of a field by which its slope is found, and the most that one iteration changes it.
NUDGE, LONGEST_STEP = 0.02, 0.5
MOST_ITERATIONS = 30
#: The shares of L2 that are read.
L2_SHARES = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
#: Data still fits L2 while it is read at this share of L2's rate. L3 is quick if it has that share.
STILL_IN_L2, QUICK_L3 = 0.8, 1 / 3
#: Narrower vectors for float16, and pairs of bfloat16, must take less than this share of the time.
CLEAR_GAIN = 0.9
#: The machine is busy if work takes this much longer than its own time on the core.
BUSY = 1.2

_TYPES: Mapping[str, Any] = {field.name: field.type for field in fields(Microarchitecture)}


class Timing(NamedTuple):
    """What a record predicts for some work, and the cycles that it took."""

    predict: Callable[[Microarchitecture], float]
    cycles: float


def errors(costs: Microarchitecture, timings: Sequence[Timing]) -> Array:
    """The logs of the predictions over the times. A wild record may predict no time at all."""
    return np.log([max(x.predict(costs), 1e-9) / x.cycles for x in timings])


def fit(start: Microarchitecture, names: Iterable[str], timings: Sequence[Timing]) -> dict[str, float]:
    """The values of some fields that predict the timings best, by Gauss-Newton steps in their logs.

    A field that no prediction depends on is left out.
    """

    def moved(logs: Mapping[str, float]) -> dict[str, Any]:
        return {name: getattr(start, name) * math.exp(log) for name, log in logs.items()}

    def residuals(logs: Array) -> Array:
        record = replace(start, **moved(dict(zip(free, logs, strict=True))))
        return np.concatenate([errors(record, timings), STIFFNESS * logs])

    before = errors(start, timings)
    free = [name for name in names if (errors(replace(start, **moved({name: 1})), timings) != before).any()]
    now = residuals(logs := np.zeros(len(free)))
    for _ in range(MOST_ITERATIONS if free else 0):
        slopes = np.stack([(residuals(logs + nudge) - now) / NUDGE for nudge in NUDGE * np.eye(len(free))], 1)
        step = np.linalg.lstsq(slopes, -now)[0]
        step *= LONGEST_STEP / max(np.abs(step).max(), LONGEST_STEP)
        tries = ((x, residuals(x)) for x in (logs + step / 2**n for n in range(5)))
        if (better := next(((x, r) for x, r in tries if r @ r < 0.9999 * (now @ now)), None)) is None:
            break
        logs, now = better
    return moved(dict(zip(free, logs, strict=True)))


def updated(costs: Microarchitecture, values: Mapping[str, float]) -> Microarchitecture:
    """The record with `values`, rounded to two digits and to their fields' types. None is rounded to 0."""
    rounded: dict[str, Any] = {}
    for name, value in values.items():
        short = float(f"{value:.2g}")
        rounded[name] = {float: short, bool: bool(value), int: max(round(short), int(value > 0))}[
            _TYPES[name]
        ]
    return replace(costs, **rounded)


def thread_time(call: Call, count: int) -> float:
    """A timer that leaves out the time for which other programs had the core."""
    start = time.thread_time()
    for _ in range(count):
        call()
    return time.thread_time() - start


def cycles_of(probes: Sequence[Probe], target: Target, timer: Timer = thread_time) -> list[float]:
    """The least time of one repeat of each probe, in cycles of a clock that is timed among them."""
    timed = [cpu_probes.clock(target), *probes]
    samples = race({probe.name: probe.run for probe in timed}, rounds=ROUNDS, timer=timer).samples
    cycle, *seconds = (min(samples[probe.name]) / probe.repeats for probe in timed)
    return [x / cycle for x in seconds]


def measure_core(target: Target) -> dict[str, float]:
    chains = target.registers - 4
    latency, many = cycles_of([cpu_probes.fma_chains(n) for n in (1, chains)], target)
    options = [n for n in (16, 8, 4) if n <= target.lanes(DType.F32)]
    whole, *narrower = cycles_of([cpu_probes.float16_product(target, n) for n in options], target)
    _, lanes = min([(CLEAR_GAIN * whole, 0), *zip(narrower, options[1:], strict=True)])
    paired, plain = cycles_of([cpu_probes.bfloat16_product(target, paired=x) for x in (True, False)], target)
    return {
        "fma_latency": latency,
        "fmas_per_cycle": chains / many,
        "float16_lanes": lanes,
        "has_quick_bfloat16": paired < CLEAR_GAIN * plain,
    }


def measure_caches(target: Target) -> dict[str, float]:
    sizes = [target.l1_bytes // 2, *(int(share * target.l2_bytes) for share in (*L2_SHARES, 4))]
    cycles = cycles_of([cpu_probes.reading(target, size) for size in sizes], target)
    return cache_costs([1 / x for x in cycles], target.vector_bytes)


def cache_costs(rates: Sequence[float], vector_bytes: int) -> dict[str, float]:
    """`rates` are bytes a cycle: within L1, for each of `L2_SHARES`, and well beyond L2."""
    nearest, *near, far = rates
    fitting = itertools.takewhile(lambda rate: rate >= STILL_IN_L2 * near[0], near)
    return {
        "loads_per_cycle": nearest / vector_bytes,
        "l2_rate": near[0],
        "l3_rate": far,
        "l2_usable": L2_SHARES[len(list(fitting)) - 1],
        "has_quick_l3": far > QUICK_L3 * near[0],
    }


def measure(target: Target) -> tuple[Microarchitecture, dict[str, str]]:
    """This machine's record, and how each field that it measured was found."""
    values = measure_core(target) | measure_caches(target)
    costs, sources = updated(target.costs, values), dict.fromkeys(values, "microbenchmark")
    cores = sorted(os.sched_getaffinity(0))[: available_threads()] if sys.platform == "linux" else []
    kinds = {
        "tiles": cpu_probes.tiles(target),
        "matrix_tiles": cpu_probes.matrix_tiles(target),
        "maps": cpu_probes.maps(target),
        "meetings": cpu_probes.meetings(target, cores),
    }
    for kind, lazy in kinds.items():
        if not (probes := list(lazy)):
            continue
        cycles = cycles_of(probes, target, wall_time if kind == "meetings" else thread_time)
        timings = [Timing(x.predict, n) for x, n in zip(probes, cycles, strict=True)]
        # One number of threads cannot tell a barrier's own time from what each thread adds.
        names = [name for name in FITTED[kind] if name != "member_cycles" or len(cores) > 2]
        values = fit(costs, names, timings)
        costs = updated(costs, values)
        sources |= dict.fromkeys(values, f"fitted to {kind}")
        old, new = (math.exp(np.sqrt(np.mean(errors(x, timings) ** 2))) for x in (target.costs, costs))
        print(
            f"{len(probes)} {kind}: predictions were off by {old:.2f} times, and are by {new:.2f}", flush=True
        )
    return costs, sources


def table(today: Microarchitecture, found: Microarchitecture, sources: Mapping[str, str]) -> str:
    lines = [f"{'field':24}{'today':>10}{'found':>10}  from"]
    for name in _TYPES:
        missing = "policy, not measured" if name in POLICY else "kept: this machine cannot show it"
        old, new = (str(getattr(x, name)) for x in (today, found))
        lines.append(f"{name:24}{old:>10}{new if name in sources else '':>10}  {sources.get(name, missing)}")
    return "\n".join(lines)


def entry(cpu: str, costs: Microarchitecture) -> str:
    """The lines for `MICROARCHITECTURES`, with the fields that differ from their defaults."""
    defaults = asdict(Microarchitecture())
    changed = (f"        {name}={x!r}," for name, x in asdict(costs).items() if x != defaults[name])
    return "\n".join([f'    "{cpu}": Microarchitecture(', *changed, "    ),"])


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    target = host_target()
    run = cpu_probes.clock(target).run
    if wall_time(run, 1000) > BUSY * thread_time(run, 1000):
        print("Other programs are using this machine, so do not paste what follows.", flush=True)
    costs, sources = measure(target)
    print("", table(target.costs, costs, sources), "", entry(target.cpu, costs), sep="\n")


if __name__ == "__main__":
    main()
