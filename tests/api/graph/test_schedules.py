"""Schedules and knobs change the code and not the answer, and tuning remembers its winner."""

from types import SimpleNamespace

import numpy as np
import pytest

from recurro import Graph, InputError, PlanError
from recurro.api.graph import tuning
from recurro.compiler.transfers import on_host

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32) / 8


def layer(steps, batch, hidden):
    g, x = Graph(), floats(steps, batch, hidden)
    g.output(g.lstm(g.tensor(1, x.shape), *floats(2, 1, 4 * hidden, hidden))[1], 2)
    return g, x, (1, batch, hidden)


def one_row():
    """Its weights outgrow any L1 and fit any L2, and its sums leave room even among 16 registers."""
    g, x = Graph(), floats(60, 1, 80)
    g.output(g.gru(g.tensor(1, x.shape), *floats(2, 1, 240, 80), linear_before_reset=True)[1], 2)
    return g, x, (1, 1, 80)


def convolution():
    g, x = Graph(), floats(1, 64, 32, 32)
    g.output(g.conv(g.tensor(1, x.shape), floats(64, 64, 3, 3)), 2)
    return g, x, (1, 64, 30, 30)


def product():
    g, x = Graph(), floats(24, 32)
    g.output(g.matmul(g.tensor(1, x.shape), floats(32, 48)), 2)
    return g, x, (24, 48)


def result(plan, x, shape):
    y = np.empty(shape, np.float32)
    plan.execute({1: x, 2: y})
    return y


def code_of(plan):
    return plan._first.code


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (one_row(), {"chunked"}),
        (layer(20, 9, 64), {"tall-tiles", "wide-tiles"}),
        (convolution(), {"direct-convolution"}),
    ],
)
def test_each_schedule_has_code_of_its_own_and_the_same_answer(native_device, problem, expected):
    g, x, shape = problem
    schedules, want = g.schedules(native_device), result(g.build("reference"), x, shape)
    assert schedules[0].name == "auto"
    assert native_device != "cpu" or expected <= {schedule.name for schedule in schedules}
    plans = [g.build(native_device, schedule=schedule.id) for schedule in schedules]
    assert [plan.schedule for plan in plans] == schedules
    assert len(set(map(code_of, plans))) == len(plans)
    for plan in plans:
        np.testing.assert_allclose(result(plan, x, shape), want, atol=2e-5)


def test_each_knob_changes_the_code_and_not_the_answer():
    g, x, shape = layer(20, 17, 64)
    usual = g.build()
    for knob in usual.schedule.knobs:
        value = min(filter(None, knob.values))
        plan = g.build(knobs={knob.name: value})
        assert plan.knobs == usual.knobs | {knob.name: value}
        assert value == knob.default or code_of(plan) != code_of(usual) or knob.name == "tile_vectors"
        np.testing.assert_allclose(result(plan, x, shape), result(usual, x, shape), atol=2e-6)
    assert (
        "2 rows by 1 vectors" in product()[0].build(knobs={"tile_rows": 2, "tile_vectors": 1}).kernels[0].note
    )


def test_the_list_serialises_and_its_ids_are_stable(any_device):
    g = layer(3, 2, 8)[0]
    schedules = g.schedules(any_device)
    data = schedules.to_bytes()
    assert type(schedules).from_bytes(data) == schedules
    assert (
        schedules[0].id
        == {"cpu": 0x2E8D1591C1C7F3E, "cuda": 0x149F787F934EFA0, "reference": 0x6C9195EC55B38B13}[any_device]
    )
    for other in (data[:-1], g.to_bytes(), "text"):
        with pytest.raises(PlanError, match="cannot read the schedules"):
            type(schedules).from_bytes(other)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"schedule": "chunked"}, "schedule: expected one of 'auto'.*got 'chunked'"),
        ({"schedule": 5}, "got 5"),
        ({"knobs": {"block_rows": 4}}, "has .*'tile_rows'.*got 'block_rows'"),
        ({"knobs": {"tile_rows": 99}}, "knob tile_rows: expected one of"),
        ({"knobs": [1]}, "knobs: expected a dict"),
        ({"device": "tpu"}, "device: expected"),
        ({"tune": "yes"}, "tune: expected True or False"),
    ],
)
def test_a_choice_that_does_not_apply_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        product()[0].build(**arguments)


def test_tuning_keeps_the_fastest_and_another_process_finds_it(cache, monkeypatch, compilations):
    g, x, shape = product()
    timed = tuning._speedup

    def seconds(built):
        return 3 - (built.schedule.name == "tall-tiles") - (built.knobs["tile_rows"] == 4)

    def favouring(challenger, holder, buffers):
        assert timed(challenger, holder, buffers) > 0
        return seconds(holder) / seconds(challenger)

    monkeypatch.setattr(tuning, "_speedup", favouring)
    plan = g.build(tune=True, knobs={"threads": 1})
    assert (plan.schedule.name, plan.knobs) == (
        "tall-tiles",
        {"threads": 1, "tile_rows": 4, "tile_vectors": 1},
    )
    np.testing.assert_allclose(result(plan, x, shape), result(g.build("reference"), x, shape), atol=1e-6)
    assert compilations() > 4
    tuning._winners.clear()
    again = Graph.from_bytes(g.to_bytes()).build(tune=True, knobs={"threads": 1})
    assert (again.schedule, again.knobs, compilations()) == (plan.schedule, plan.knobs, 1)


def test_tuning_counts_the_work_that_a_device_has_only_queued(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("recurro.runtime.race.time", SimpleNamespace(perf_counter=lambda: clock.now))

    class Queueing:
        def __init__(self, launch, work):
            self.launch, self.work, self.queued = launch, work, 0

        def execute(self, buffers):
            clock.now += self.launch
            self.queued += 1

        def synchronize(self):
            clock.now += self.queued * self.work
            self.queued = 0

    assert tuning._speedup(Queueing(2e-5, 8e-5), Queueing(1e-5, 29e-5), {}) == pytest.approx(3)


def test_tuning_makes_up_offsets_and_lengths(native_device):
    g = Graph()
    x = g.tensor(1, ("B", "T", 4), ragged_offsets=g.tensor(2, ("B + 1",), dtype="int64"))
    y, _ = g.rnn(x, *floats(2, 1, 4, 4), None, g.tensor(3, ("B",), dtype="int32"), layout=1)
    g.output(y, 4, ragged_offsets=g.tensor(5, ("B + 1",), dtype="int64"))
    *others, last = (schedule := g.schedules(native_device)[0]).knobs
    knobs = {knob.name: knob.default for knob in (*others[1:], last)}
    plan = g.build(native_device, tune=True, schedule=schedule, knobs=knobs)
    assert plan.schedule == schedule
    buffers = {uid: on_host(x, None) for uid, x in tuning._made_up(plan._variants).items()}
    assert np.array_equal(np.diff(buffers[2]), 4 * buffers[3]) and buffers[2][-1] == buffers[1].size
