"""A damaged file runs, or raises one of recurro's errors. `make stress` tries many more."""

import os
import signal
from collections import Counter

import pytest

from support.stress import campaign, mutants


@pytest.mark.parametrize(
    ("trial", "count"),
    [
        (mutants.model_trial, 150),
        (mutants.plan_trial, 100),
        (mutants.graph_trial, 60),
        (mutants.text_trial, 100),
    ],
)
@pytest.mark.sampled
def test_a_mutant_runs_or_is_refused(trial, count):
    found = dict(campaign.outcomes(trial, range(count)))
    assert not {seed: outcome for seed, outcome in found.items() if outcome.startswith("FAULT")}
    assert min(Counter(found.values())[outcome] for outcome in (campaign.RAN, campaign.REFUSED)) > count // 10


def test_an_exception_a_signal_and_a_hang_are_each_a_finding(monkeypatch):
    def hang():
        while True:
            pass

    monkeypatch.setattr(campaign, "MAX_SECONDS", 0.05)
    trials = [[].pop, lambda: os.kill(os.getpid(), signal.SIGKILL), hang, lambda: None]
    found = campaign.faults(lambda seed: trials[seed](), range(4))
    assert [outcome.split()[1] for outcome in found.values()] == ["IndexError", "SIGKILL", "Overtime"]
