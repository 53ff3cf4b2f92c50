"""The script that fits the GPU's cost model finds the constants behind a set of timings."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

import fit_gpu
from problems.gpu_recurrences import FittedLayer, spread_of_layers
from recurro.engines.cuda.gpus import GpuCosts, costs_of
from support.gpu_emulator import H100

TRUTH = GpuCosts(mma=9.0, cluster_latency=500.0, grid_latency=300.0, start=7000.0)
LAYERS = [
    FittedLayer("lstm", "fp16", False, 256, 4, 256),
    FittedLayer("gru", "fp32", False, 32, 1, 128),
    FittedLayer("gru", "tf32", False, 32, 16, 512),
    FittedLayer("lstm", "fp16", True, 256, 1, 128),
]


def timed_by(truth, layer):
    timed = fit_gpu.TimedLayer.of(layer, H100, {})
    schedules = timed.schedules[:8] + timed.schedules[8 :: len(timed.schedules) // 12]
    cycles = (estimate.cycles(layer.steps) for estimate in timed.estimates(truth, schedules))
    return replace(timed, cycles=dict(zip(schedules, cycles, strict=True)))


def test_known_constants_are_recovered_and_the_unused_ones_stay():
    layers = [timed_by(TRUTH, layer) for layer in LAYERS]
    assert max(np.abs(layer.errors(GpuCosts())).max() for layer in layers) > 0.2
    fitted = fit_gpu.fit(layers, GpuCosts(), stiffness=0.003)
    for name in ("mma", "cluster_latency", "grid_latency"):
        assert getattr(fitted, name) == pytest.approx(getattr(TRUTH, name), rel=0.03)
    # Timings tell only the sum of these two, unless a kernel takes its rows in turns.
    assert fitted.launch + fitted.start == pytest.approx(TRUTH.launch + TRUTH.start, rel=0.01)
    assert (fitted.row_fold, fitted.l2_bytes) == (TRUTH.row_fold, TRUTH.l2_bytes)
    assert max(np.abs(layer.errors(fitted)).max() for layer in layers) < 0.01
    assert max(layer.regret(fitted) for layer in layers) < 1.01


def test_saved_timings_give_a_record_that_can_be_pasted(tmp_path, capsys):
    layers = [timed_by(TRUTH, layer) for layer in spread_of_layers(2)]
    times = {x.layer.name: {repr(s): cycles for s, cycles in list(x.cycles.items())[:6]} for x in layers}
    fit_gpu.write_times(tmp_path / "times.json", H100, times)
    assert fit_gpu.read_times(tmp_path / "times.json") == (H100, times)
    fit_gpu.fit_layers(tmp_path / "times.json", 2)
    printed = capsys.readouterr().out
    pasted = eval(printed[printed.index("GpuCosts(") :])
    before, after = (sum(sum(x.errors(gpu)[:6] ** 2) for x in layers) for gpu in (costs_of(H100), pasted))
    assert "12 schedules of 2 layers" in printed and after < before / 2


def test_a_file_of_something_else_is_refused(tmp_path):
    (tmp_path / "times.json").write_text("[]")
    with pytest.raises(SystemExit, match="was not written by"):
        fit_gpu.read_times(tmp_path / "times.json")


def test_a_trial_holds_the_recurrence_alone_and_runs(emulator):
    first, *others = fit_gpu.trials_of(layer := FittedLayer("gru", "fp16", False, 2, 1, 16), H100, ())
    assert [x.function.partition("_")[0] for x in first.commands] == ["recurrence"]
    assert fit_gpu.Stopwatch(emulator).seconds(first, {}) > 0
    remaining = fit_gpu.trials_of(layer, H100, {repr(first.schedule)})
    assert [x.schedule for x in remaining] == [x.schedule for x in others]
