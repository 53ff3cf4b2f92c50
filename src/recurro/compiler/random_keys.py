"""The key of a model with random ops: a hidden input that is different in every call."""

import itertools
import os

import numpy as np

from recurro.ir.dtype import Array
from recurro.ir.source import TensorInfo
from recurro.runtime.os import register_at_fork

KEY = TensorInfo("(random key)", np.dtype(np.uint64), (2,))
#: Stands for the key in a call whose results nobody sees.
BLANK_KEY = np.zeros(2, np.uint64)
#: Sets a forked process apart from its parent and its siblings.
_process_entropy = 0


class Keys:
    """The keys of one model's calls: each has the call's number, then that number mixed with entropy.

    Threads take their numbers from an `itertools.count`, which needs no lock.
    """

    def __init__(self, entropy: int | None = None) -> None:
        """Given `entropy`, the keys are the same in every process that is given it."""
        self._calls = itertools.count()
        self._entropy = _fresh_entropy() if entropy is None else entropy ^ _process_entropy

    @property
    def entropy(self) -> int:
        """The value from which another `Keys` would give the same sequence."""
        return self._entropy ^ _process_entropy

    def one(self) -> Array:
        call = next(self._calls)
        return np.array((call, call ^ self.entropy), np.uint64)

    def many(self, count: int) -> Array:
        """Gives the next `count` keys, stacked, as that many calls of `one` would."""
        calls = np.fromiter(self._calls, np.uint64, count)
        return calls[:, None] ^ np.array((0, self.entropy), np.uint64)


def _fresh_entropy() -> int:
    return int.from_bytes(os.urandom(8))


def _after_fork() -> None:
    global _process_entropy
    _process_entropy = _fresh_entropy()


register_at_fork(after_in_child=_after_fork)
