"""A few seeds of the trials that look for a silent difference. `make stress` tries many more."""

import pytest

from support.stress import repeats, windows


@pytest.mark.parametrize("seed", range(8))
def test_repeated_calls_on_several_threads_give_the_same_bits(seed):
    assert not repeats.trial(seed)


@pytest.mark.parametrize("seed", [0, 2, 4, *range(1, 24, 2)])
def test_a_convolutions_output_depends_on_its_own_window_alone(seed, native_device):
    assert not windows.trial(native_device, seed)
