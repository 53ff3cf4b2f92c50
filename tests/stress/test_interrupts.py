"""Real signals leave streams and pools whole. `make stress` tries many more seeds."""

import functools

from support.stress import campaign, interrupts


def test_random_interrupts_tear_no_stream_and_no_pool():
    found = dict(campaign.outcomes(functools.partial(interrupts.trial, "cpu"), range(4)))
    assert found == dict.fromkeys(range(4), campaign.RAN)
