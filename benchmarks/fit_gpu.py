"""Fits the constants of the GPU's cost model, `GpuCosts`, to timings of forced schedules.

    python benchmarks/fit_gpu.py time times.json    # needs the GPU; adds what the file lacks
    python benchmarks/fit_gpu.py fit times.json     # needs none; prints a record for engines/cuda/gpus.py

A layer's regret is how much slower the schedule that a record chooses is than the quickest that was timed.
New constants may choose schedules that were not. So paste the record, and run both commands again.
Keep a file to one model of GPU: only their capabilities, processors and shared memory are compared.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import random
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from problems.gpu_recurrences import FittedLayer, spread_of_layers
from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.contraction.bulk.costs import BulkCosts
from recurro.engines.cuda.gpus import GpuCosts, costs_of
from recurro.engines.cuda.jobs import Job, parted
from recurro.engines.cuda.launches import LaunchLister
from recurro.engines.cuda.recurrence.jobs import scheduled_jobs
from recurro.engines.cuda.recurrence.schedule.costs import Estimate, StepCostModel
from recurro.engines.cuda.recurrence.schedule.schedule import GpuSchedule
from recurro.engines.cuda.recurrence.schedule.search import ranked_schedules
from recurro.engines.cuda.recurrence.schedule.slots import StepSlots
from recurro.errors import DeviceError, RecurroError
from recurro.ir.dims import evaluate
from recurro.ir.dtype import Array, DType
from recurro.plan.atomic import replacing
from recurro.runtime.cuda.commands import Command, GpuTarget, Launch, all_commands

#: The fields that are fitted. The ints are capacities and thresholds.
FITTED = [field.name for field in fields(GpuCosts) if field.type is float]
#: What is timed of each layer: the schedules that are expected to be best, the best of each kind of exchange,
#: and a sample of those that are expected to be at most `FARTHEST` times slower than the best.
BEST, SAMPLED, FARTHEST = 8, 6, 2.5
#: The runs of each schedule, of which the first only warms up, and the most processes that compile.
ROUNDS, COMPILERS = 4, 16
#: Changing a constant by a factor of e counts as much as this error in the log of one time. It keeps those
#: about which the timings say little near their old values.
STIFFNESS = 0.3
NOISE_ELEMENTS = 1 << 22

#: For each layer's name, the cycles of each schedule, by its `repr`.
Times = dict[str, dict[str, float]]
Record = TypeVar("Record", GpuCosts, BulkCosts)


class Trial(NamedTuple):
    """A schedule's commands without the projections and packing before them."""

    schedule: object
    commands: tuple[Command, ...]
    #: The type and the bytes of each place.
    places: list[tuple[DType, int]]
    sources: dict[str, str]
    #: Whether its float16 are the parts of split factors.
    is_split: bool

    @staticmethod
    def of(schedule: object, jobs: Sequence[Job], context: CudaContext, is_split: bool) -> "Trial":
        lister = LaunchLister(context, None)
        commands = lister.commands_for(jobs, 0)
        places = [(x.dtype, evaluate(x.size, {}) * x.dtype.itemsize) for x in lister.places]
        return Trial(schedule, commands, places, lister.sources, is_split)


def worth_timing(ranked: Sequence[tuple[float, GpuSchedule]]) -> list[GpuSchedule]:
    schedules = [schedule for _, schedule in ranked]
    of_kind = {
        (x.exchange, x.sections > 1, x.is_split, x.is_grouped, x.has_couriers): x
        for cycles, x in ranked[::-1]
        if cycles < 8 * ranked[0][0]
    }
    near = [x for cycles, x in ranked[BEST:] if cycles < FARTHEST * ranked[0][0]]
    sample = random.Random(0).sample(near, min(SAMPLED, len(near)))
    return list(dict.fromkeys([*schedules[:BEST], *of_kind.values(), *sample]))


def trials_of(layer: FittedLayer, target: GpuTarget, known: Container[str]) -> Iterator[Trial]:
    """The layer's schedules that are worth timing, apart from those whose `repr` is `known`."""
    recurrence, context = layer.recurrence(target), layer.context(target)
    kernel = recurrence.form(layer.feeds).kernel
    ranked = list(ranked_schedules(kernel, recurrence.cores, layer.rows, target, context.splits))
    for schedule in worth_timing(ranked):
        if repr(schedule) not in known:
            _, jobs = parted(scheduled_jobs(recurrence, schedule, context))
            yield Trial.of(schedule, jobs, context, schedule.cores is None)


class Stopwatch:
    """Times trials on a GPU, inside `Device.current`. Their memory holds small random numbers."""

    def __init__(self, device: Any) -> None:
        self._device, self._stream = device, device.own_stream.handle
        values = np.random.default_rng(0).uniform(-1 / 32, 1 / 32, NOISE_ELEMENTS)
        self._noise = {}
        # The parts of split weights fill the range of float16. Smaller ones would be multiplied again.
        for dtype, is_split in itertools.product((DType.F16, DType.F32), (False, True)):
            array = (values * (2**20 if is_split and dtype is DType.F16 else 1)).astype(dtype.numpy)
            self._noise[dtype, is_split] = device.reserve(array.nbytes), array.nbytes
            device.upload(self._noise[dtype, is_split][0].handle, array, self._stream)
            device.wait(self._stream)

    def seconds(self, trial: Trial, cubins: Mapping[str, bytes]) -> float:
        """The median time of the trial as a graph. Functions that have no cubin are compiled."""
        from recurro.runtime.cuda.call import GpuCall
        from recurro.runtime.cuda.faults import FaultRecord

        device, faults, loaded = self._device, FaultRecord(self._device, ()), {}
        for launch in (x for x in all_commands(trial.commands) if isinstance(x, Launch)):
            name = launch.function
            loaded[name] = device.load(trial.sources[name], name, launch.geometry, cubins.get(name))
        memory = [self._filled(dtype, size, trial.is_split) for dtype, size in trial.places]

        def enqueue(stream: int) -> None:
            addresses = [x.handle for x in memory]
            call = GpuCall(device, lambda launch, _: loaded[launch.function], addresses, {}, faults, stream)
            call.enqueue(trial.commands)

        times = []
        for _ in range(ROUNDS):
            times.append(device.time(enqueue, self._stream))
            faults.raise_any()
        return float(np.median(times[1:]))

    def _filled(self, dtype: DType, size: int, is_split: bool) -> Any:
        memory = self._device.reserve(size)
        noise, length = self._noise[DType.F16 if dtype is DType.F16 else DType.F32, is_split]
        for start in range(0, size, length):
            self._device.copy(memory.handle + start, noise.handle, min(length, size - start), self._stream)
        return memory


def time_layers(path: Path, count: int) -> None:
    time_trials(path, {layer.name: partial(trials_of, layer) for layer in spread_of_layers(count)})


def time_trials(
    path: Path, layers: Mapping[str, Callable[[GpuTarget, Container[str]], Iterator[Trial]]]
) -> None:
    """Other processes compile while the GPU times. The file is saved after each layer."""
    from recurro.runtime.cuda.driver.device import open_device
    from recurro.runtime.cuda.nvrtc import compile_cubin

    device = open_device(0)
    target, times = read_times(path) if path.exists() else (device.target, {})
    if target != device.target:
        raise SystemExit(f"{path} has the timings of another GPU: {target}")
    compilers = ProcessPoolExecutor(min(os.cpu_count() or 1, COMPILERS), multiprocessing.get_context("spawn"))
    try:
        trials, cubins, failures = {}, {}, 0
        for layer, untimed in layers.items():
            trials[layer] = list(untimed(target, times.setdefault(layer, {})))
            for name, source in (x for trial in trials[layer] for x in trial.sources.items()):
                if name not in cubins:
                    cubins[name] = compilers.submit(compile_cubin, source, target.capability)
        with device.current():
            stopwatch, hertz = Stopwatch(device), 1e3 * device.attribute("CLOCK_RATE")
            for name, of_layer in trials.items():
                for trial in of_layer:
                    try:
                        seconds = stopwatch.seconds(trial, {x: cubins[x].result() for x in trial.sources})
                        times[name][repr(trial.schedule)] = round(seconds * hertz)
                    except DeviceError as error:
                        failures += 1
                        print(f"{name}: {trial.schedule!r} failed: {error}", file=sys.stderr)
                write_times(path, target, times)
                print(f"{name}: timed {len(of_layer)} schedules", file=sys.stderr)
    finally:
        compilers.shutdown(cancel_futures=True)
    if failures:
        raise SystemExit(f"{failures} schedules failed, and have no timing")


def write_times(path: Path, target: GpuTarget, times: Times) -> None:
    with replacing(path) as file:
        file.write(json.dumps({"target": asdict(target), "cycles": times}, indent=1).encode())


def read_times(path: Path) -> tuple[GpuTarget, Times]:
    try:
        saved = json.loads(path.read_text())
        target = GpuTarget(**saved["target"])
        return replace(target, clusters=tuple((a, b) for a, b in target.clusters)), dict(saved["cycles"])
    except (ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"{path} was not written by `fit_gpu.py time`: {error!r}") from None


@dataclass
class TimedLayer:
    """A layer's schedules, the cycles of those that were timed, and its cost models."""

    layer: FittedLayer
    schedules: list[GpuSchedule]
    cycles: dict[GpuSchedule, float]
    #: By whether a schedule scatters its products.
    models: dict[bool, StepCostModel]

    @staticmethod
    def of(layer: FittedLayer, target: GpuTarget, cycles: dict[str, float]) -> "TimedLayer":
        recurrence = layer.recurrence(target)
        kernel, cores = recurrence.form(layer.feeds).kernel, recurrence.cores
        splits = layer.context(target).splits
        schedules = [x for _, x in ranked_schedules(kernel, cores, layer.rows, target, splits)]
        models = {x: StepCostModel(StepSlots(kernel, cores, x), target, splits) for x in (False, True)}
        return TimedLayer(
            layer, schedules, {x: cycles[repr(x)] for x in schedules if repr(x) in cycles}, models
        )

    def estimates(self, gpu: GpuCosts, schedules: Sequence[GpuSchedule]) -> Iterator[Estimate]:
        for model in self.models.values():
            model.gpu = gpu
        return (self.models[x.sections > 1].estimate(x, self.layer.rows) for x in schedules)

    def errors(self, gpu: GpuCosts) -> Array:
        """The log of each timed schedule's estimate over its time."""
        expected = [x.cycles(self.layer.steps) for x in self.estimates(gpu, list(self.cycles))]
        return np.log(np.divide(expected, list(self.cycles.values())))

    def choice(self, gpu: GpuCosts, among: Sequence[GpuSchedule]) -> GpuSchedule:
        return among[int(np.argmin([x.merit(self.layer.steps) for x in self.estimates(gpu, among)]))]

    def regret(self, gpu: GpuCosts) -> float:
        """The time of the record's choice among the timed schedules, over that of the quickest."""
        return self.cycles[self.choice(gpu, list(self.cycles))] / min(self.cycles.values())


def fit(layers: Sequence[TimedLayer], start: GpuCosts, stiffness: float = STIFFNESS) -> GpuCosts:
    return least_squares(start, FITTED, lambda gpu: [x for y in layers for x in y.errors(gpu)], stiffness)


def least_squares(
    start: Record,
    names: Sequence[str],
    errors: Callable[[Record], Sequence[float]],
    stiffness: float = STIFFNESS,
) -> Record:
    """Fits those fields of a record, by Gauss-Newton steps in their logs."""

    def record(logs: Array) -> Record:
        values: dict[str, Any] = {}
        for name, log in zip(names, logs, strict=True):
            most = 1.0 if name.endswith("_fraction") else math.inf
            values[name] = min(getattr(start, name) * math.exp(log), most)
        return replace(start, **values)

    def residuals(logs: Array) -> Array:
        return np.concatenate([errors(record(logs)), stiffness * logs])

    logs, nudge = np.zeros(len(names)), 1e-3
    for _ in range(20):
        now = residuals(logs)
        slopes = np.transpose([(now - residuals(logs - nudge * x)) / nudge for x in np.eye(len(logs))])
        step = np.clip(np.linalg.lstsq(slopes, -now)[0], -1, 1)
        # The model takes maxima, so a whole step may overshoot.
        loss, share = min((np.sum(residuals(logs + x * step) ** 2), x) for x in (0, 0.1, 0.25, 0.5, 1))
        logs = logs + share * step
        if loss >= 0.998 * np.sum(now**2):
            break
    fitted = record(logs)
    rounded: dict[str, Any] = {name: float(f"{getattr(fitted, name):.3g}") for name in names}
    return replace(start, **rounded)


def accuracy(errors: Array, regrets: Array) -> str:
    """Three columns of a report: the root mean square error, the mean regret, and the worst."""
    logs = np.log(regrets)
    return "".join(f"{x:8.1%}" for x in np.expm1([np.sqrt(np.mean(errors**2)), logs.mean(), logs.max()]))


def report(layers: Sequence[TimedLayer], before: GpuCosts) -> Iterator[str]:
    """In the row "held out", each layer has constants that were fitted to the other half of the layers."""
    after, halves = fit(layers, before), [fit(layers[n::2], before) for n in (1, 0)]
    rows = {"before": [before] * 2, "after": [after] * 2, "held out": halves}
    yield f"{sum(len(x.cycles) for x in layers)} schedules of {len(layers)} layers\n"
    yield f"{'':10}{'error':>8}{'regret':>8}{'worst':>8}{'quicker':>9}{'slower':>8}{'not timed':>11}"
    old = np.array([x.regret(before) for x in layers])
    for name, records in rows.items():
        pairs = [(layer, records[n % 2]) for n, layer in enumerate(layers)]
        regrets = np.array([x.regret(gpu) for x, gpu in pairs])
        untimed = sum(x.choice(gpu, x.schedules) not in x.cycles for x, gpu in pairs)
        shares = accuracy(np.concatenate([x.errors(gpu) for x, gpu in pairs]), regrets)
        yield f"{name:10}{shares}{sum(regrets < old / 1.02):9}{sum(regrets > old * 1.02):8}{untimed:11}"
    yield "\nerror: root mean square. regret: geometric mean. quicker, slower: layers, by over 2%."
    yield "not timed: layers whose true choice has no timing, so that their regret is that of a later one.\n"
    for layer, was in zip(layers, old, strict=True):
        if abs(math.log((now := layer.regret(after)) / was)) > math.log(1.02):
            yield f"{layer.layer.name:48}regret {was - 1:6.1%} -> {now - 1:6.1%}"
    yield "\nGpuCosts("
    yield from (f"    {name}={x}," for name, x in asdict(after).items() if x != getattr(GpuCosts(), name))
    yield ")"


def fit_layers(path: Path, count: int) -> None:
    target, times = read_times(path)
    found = (TimedLayer.of(x, target, times[x.name]) for x in spread_of_layers(count) if x.name in times)
    if len(layers := [layer for layer in found if layer.cycles]) < 2:
        raise SystemExit(f"{path} has timings of fewer than two layers")
    print(f"compute capability {target.capability}, {target.processors} processors")
    print(*report(layers, costs_of(target)), sep="\n")


def run_command(
    description: str, timing: Callable[[Path, int], None], fitting: Callable[[Path, int], None]
) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["time", "fit"])
    parser.add_argument("file", type=Path, help="the timings, as JSON")
    parser.add_argument("--layers", type=int, default=96, help="how many layers to take (default: 96)")
    given = parser.parse_args()
    if given.layers < 2:
        parser.error("--layers: expected at least 2")
    try:
        (timing if given.command == "time" else fitting)(given.file, given.layers)
    except (OSError, RecurroError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    run_command(__doc__, time_layers, fit_layers)
