"""The script that fits a CPU's costs finds the record that its timings came from. Nothing here is timed."""

import itertools
from dataclasses import fields, replace

import numpy as np
import pytest

import fit_cpu
import recurro
from problems import cpu_probes
from recurro.engines.cpu import engine
from recurro.engines.cpu.machine.microarchitectures import Microarchitecture
from recurro.engines.cpu.machine.target import host_target
from support.compare import assert_outputs_match
from support.layers import Layer

TODAY = Microarchitecture()


def timings_by(truth, predictions):
    return [fit_cpu.Timing(predict, predict(truth)) for predict in predictions]


def test_the_costs_of_meetings_are_recovered_and_fields_that_they_ignore_are_left_out():
    truth = replace(TODAY, barrier_cycles=900, member_cycles=120, line_cycles=20)
    sizes = itertools.product((2, 4, 8, 16, 32), (0, 64, 512, 4096, 32768))
    timings = timings_by(truth, [lambda costs, size=size: costs.meeting_cycles(*size) for size in sizes])
    found = fit_cpu.fit(TODAY, [*fit_cpu.FITTED["meetings"], "l2_rate"], timings)
    assert found == pytest.approx({"barrier_cycles": 900, "member_cycles": 120, "line_cycles": 20}, rel=0.1)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("tiles", {"tile_cycles": 40, "contention": 0.4}),
        ("maps", {"instructions_per_cycle": 4, "halving": 9}),
    ],
)
def test_the_engine_s_own_models_are_fitted_to_the_times_of_another_machine(kind, changes):
    target = replace(host_target(), costs=TODAY)
    probes = list(itertools.islice(getattr(cpu_probes, kind)(target), 16))
    for probe in probes:
        probe.run()
    timings = timings_by(replace(TODAY, **changes), [probe.predict for probe in probes])
    fitted = replace(TODAY, **fit_cpu.fit(TODAY, fit_cpu.FITTED[kind], timings))
    before, after = (np.abs(fit_cpu.errors(costs, timings)).mean() for costs in (TODAY, fitted))
    assert after < 0.03 and before > 0.15


def test_l2_is_usable_until_its_rate_first_falls():
    found = fit_cpu.cache_costs([128, 60, 59, 55, 40, 58, 30, 10], vector_bytes=64)
    assert found == {
        "loads_per_cycle": 2,
        "l2_rate": 60,
        "l3_rate": 10,
        "l2_usable": 0.7,
        "has_quick_l3": False,
    }


def test_each_field_is_either_measured_or_named_as_policy(monkeypatch):
    monkeypatch.setattr(fit_cpu, "cycles_of", lambda probes, _: [(probe.run(), 1)[1] for probe in probes])
    measured = fit_cpu.measure_core(host_target()) | fit_cpu.measure_caches(host_target())
    names = [*measured, *itertools.chain(*fit_cpu.FITTED.values()), *fit_cpu.POLICY]
    assert sorted(names) == sorted(field.name for field in fields(Microarchitecture))


def test_the_printed_entry_is_a_record_that_the_engine_can_compile_with(monkeypatch):
    values = {"fmas_per_cycle": 3.9, "barrier_cycles": 412.7, "halving": 0.2, "instructions_per_cycle": 3.14}
    found = fit_cpu.updated(TODAY, values)
    assert found == replace(
        TODAY, fmas_per_cycle=4, barrier_cycles=410, halving=1, instructions_per_cycle=3.1
    )
    assert eval(f"{{{fit_cpu.entry('new', found)}}}") == {"new": found}
    monkeypatch.setattr(engine, "host_target", lambda: replace(host_target(), costs=found))
    layer = Layer("LSTM", 40, 190)
    feeds = layer.feeds(20, 3)
    model = recurro.compile(layer.model(), threads=2, fallback=False)
    assert_outputs_match(model.run(feeds), layer.expected(feeds))
