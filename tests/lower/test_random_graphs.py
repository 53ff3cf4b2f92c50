"""Whatever the lowering fuses, splits or moves, the kernels compute what NumPy does."""

import pytest

from support.random_graphs import RandomGraph, engine_for


@pytest.mark.parametrize("seed", range(120))
@pytest.mark.sampled
def test_a_random_graph_gives_what_numpy_does(seed, native_device):
    draft = RandomGraph(seed)
    draft.check(draft.outputs, engine_for(native_device))
