"""The race interleaves its contestants and compares them round by round. A made-up clock times them."""

import itertools

import pytest

from recurro.runtime.race import BURST_SECONDS, Race, race


def test_a_sample_is_the_time_of_one_call():
    result = race({"quick": lambda: 1e-6, "slow": lambda: 0.3}, rounds=4, timer=lambda call, n: call() * n)
    assert result.samples == {"quick": pytest.approx([1e-6] * 4), "slow": pytest.approx([0.3] * 4)}
    assert result.fastest(["slow", "quick"]) == "quick"


def test_each_round_gives_everyone_a_warm_up_and_a_timed_burst_in_a_changing_order():
    bursts = []

    def timer(call, count):
        bursts.append((call(), count))
        return count * BURST_SECONDS / 100

    race({name: lambda name=name: name for name in "abc"}, rounds=10, timer=timer)
    rounds = [bursts[-60:][start : start + 6] for start in range(0, 60, 6)]
    for turns in rounds:
        assert turns[::2] == turns[1::2]
        assert sorted(turns[::2]) == [("a", 100), ("b", 100), ("c", 100)]
    assert any(first != second for first, second in itertools.pairwise(rounds))


@pytest.mark.parametrize("stalled", range(8))
def test_a_stall_while_the_bursts_are_sized_does_not_shorten_them(stalled):
    counts = []

    def timer(call, count):
        counts.append(count)
        return count * BURST_SECONDS / 100 + BURST_SECONDS * (len(counts) - 1 in (0, stalled))

    race({"own": lambda: None}, rounds=1, timer=timer)
    assert counts[-1] == 100


def test_the_speedup_is_the_median_of_the_rounds_ratios():
    result = Race({"own": [1, 10, 30], "peer": [2, 90, 60]})
    assert result.median("peer") / result.median("own") == 6
    assert result.speedup("own", over="peer") == 2
