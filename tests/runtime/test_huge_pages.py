"""Weights that about fill an L2 cache are moved, once, to the start of a huge page."""

import mmap

import numpy as np
import pytest

from recurro.runtime.huge_pages import HugePages

pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="no huge pages here")


def test_copies_are_equal_aligned_and_shared_by_variants():
    pages, weights = (
        HugePages(),
        [np.arange(200_001, dtype=np.float32), np.arange(3, dtype=np.int8), np.ones(0)],
    )
    first = pages.placed(weights)
    for copy, original in zip(first, weights, strict=True):
        np.testing.assert_array_equal(copy, original, strict=True)
    assert (first[0].ctypes.data % (2 << 20), first[1].ctypes.data % 64) == (0, 0)
    assert pages.placed(weights[:1])[0] is first[0]


@pytest.mark.parametrize("size", [1000, 5 << 20])
def test_other_sizes_stay_where_they_are(size):
    weights = np.zeros(size, np.uint8)
    assert HugePages().placed([weights])[0] is weights
