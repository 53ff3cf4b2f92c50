"""The search estimates few schedules, and finds the one that estimating all would find."""

import itertools

import pytest

import recurro
from recurro.engines.cuda.recurrence import choice
from recurro.engines.cuda.recurrence.schedule.costs import StepCostModel
from recurro.runtime.cuda.commands import GpuTarget
from support.gpu_emulator import H100
from support.layers import Layer

A100 = GpuTarget(80, 108, 166912)


def searches_for(layer, batch, target, emulator, monkeypatch):
    """The arguments of each search that compiling the layer makes."""
    searches, search = [], choice.ranked_schedules
    monkeypatch.setattr(choice, "ranked_schedules", lambda *x: searches.append(x) or search(*x))
    monkeypatch.setattr(emulator, "target", target)
    monkeypatch.setattr(emulator, "load", lambda *_: None)
    monkeypatch.setattr("recurro.engines.cuda.engine.open_device", lambda index: emulator)
    recurro.compile(layer.model(), device="cuda").prepare(layer.feeds(steps=20, batch=batch))
    return list(searches)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("hidden", "dtype", "batch", "target"),
    list(itertools.product((48, 640), ("float32", "float16"), (3, 96), (H100, A100))),
)
def test_schedules_come_from_the_quickest_on(hidden, dtype, batch, target, emulator, monkeypatch):
    """One would come too late if its lower bound were above its estimate."""
    searches = searches_for(Layer("GRU", 16, hidden, dtype=dtype), batch, target, emulator, monkeypatch)
    rankings = [[cycles for cycles, _ in choice.ranked_schedules(*x)] for x in searches]
    assert any(len(x) > 1 for x in rankings) and all(x == sorted(x) for x in rankings)


def test_the_quickest_is_found_without_estimating_most_others(emulator, monkeypatch):
    first, *_ = searches_for(Layer("LSTM", 16, 256), 16, H100, emulator, monkeypatch)
    estimated, estimate = [], StepCostModel.estimate
    monkeypatch.setattr(StepCostModel, "estimate", lambda *x: estimated.append(x) or estimate(*x))
    next(ranked := choice.ranked_schedules(*first))
    assert 4 * len(estimated) < len(list(ranked))
