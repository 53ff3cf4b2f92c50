"""Folding at compile time takes a bounded amount of memory."""

import numpy as np

from recurro.ir.guards import Guards
from recurro.ops.builder import Builder


def test_a_chain_of_constants_is_folded_only_until_its_results_outweigh_what_is_stored(monkeypatch):
    monkeypatch.setattr("recurro.ops.folding.MAX_FOLDED_IN_ALL", 1000)
    builder = Builder(Guards())
    sums = [builder.constant(np.arange(100, dtype=np.float32))]
    for _ in range(60):
        sums.append(sums[-1] + sums[0])
    assert [x.known is not None for x in sums[1:]] == [True] * 26 + [False] * 34
