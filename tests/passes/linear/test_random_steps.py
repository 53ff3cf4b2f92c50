"""Whatever the chunk pass makes of a random step, the results stay the same.

All the axes have one size, so that a step may mix them up in any way.
"""

import numpy as np
import pytest

from recurro.engines.reference import Interpreter
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ir.guards import Guards
from recurro.ops import array as a
from recurro.ops.builder import Builder, pointwise, reshape
from recurro.ops.control import scan
from recurro.ops.verify import verify
from recurro.passes.dead_code import remove_dead_code
from recurro.passes.hoist.linear import ChunkTarget, chunk_linear_scans
from recurro.passes.rules.simplify import SIMPLIFY

N, STEPS = 4, 19


class RandomStep:
    """The state is [row, N, N], and each vector [row, N]. Most choices keep the step linear."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def vector(self):
        x, y = self.pick(*self.vectors), self.pick(*self.vectors)
        return self.pick(x, x, x * y, x * self.number(), pointwise("tanh", x), a.transpose(x, (1, 0)), x * 0)

    def number(self):
        return a.narrow(self.pick(*self.vectors), 1, int(self.rng.integers(N)), 1)

    def spread(self, x=None):
        return a.unsqueeze(self.vector() if x is None else x, self.pick(1, 2, 2, 2))

    def outer(self, value):
        key, value = a.unsqueeze(self.vector(), 2), a.unsqueeze(value, 1)
        return self.pick(key * value, key @ value, a.transpose(key * value, (0, 2, 1)))

    def read(self, s):
        x = self.vector()
        by_sum, by_product = a.reduce("add", a.unsqueeze(x, 2) * s, [1]), a.unsqueeze(x, 1) @ s
        return reshape(self.pick(by_sum, by_product, by_product, s @ a.unsqueeze(x, 2)), (N, N))

    def changed(self, s):
        eye, mask = s.builder.constant(np.eye(N)), a.unsqueeze(self.number(), 2) > 0
        return self.pick(
            lambda: s * self.spread(),
            lambda: s - s * self.spread(self.number()),
            lambda: s / (2 + self.spread()),
            lambda: s + self.outer(self.vector()),
            lambda: s + self.outer(self.vector() - self.vector() * self.read(s)),
            lambda: s + self.outer(self.number() * self.read(s)),
            lambda: (eye * self.spread() - self.outer(self.vector())) @ s,
            lambda: (eye * pointwise("tanh", self.outer(self.vector()))) @ s,
            lambda: a.where(mask, s, self.pick(0, s * self.spread())),
            lambda: s * pointwise("exp", self.spread() - self.spread()) / 3,
            lambda: a.transpose(a.transpose(s, (2, 0, 1)) * self.spread(), self.pick((1, 2, 0), (1, 0, 2))),
        )()

    def __call__(self, carries, current):
        (s, other), self.vectors = carries, [*current, carries[1]]
        states = [s]
        for _ in range(self.rng.integers(3)):
            states.append(self.changed(states[-1]))
        states.append(states[-1] + self.outer(self.vector()))
        y = self.read(self.pick(states[-1], *states))
        other = self.pick(current[0], other * 0.5 + current[1], other, pointwise("tanh", y))
        return [states[-1], other], [self.pick(y, y * self.vector(), y + self.read(s)), self.vector()]


def is_chunked_and_right(seed):
    builder, step = Builder(guards := Guards()), RandomStep(seed)
    shapes = [(N, N, N), (N, N), *[(STEPS, N, N)] * 3]
    inputs = [builder.input(TensorType(DType.F64, shape)) for shape in shapes]
    lengths = step.pick(None, builder.constant(np.array([STEPS, 0, 17, 3])))
    last, ys = scan(builder, step, inputs[:2], inputs[2:], STEPS, reverse=[seed % 2 == 1], lengths=lengths)
    graph = remove_dead_code(SIMPLIFY.apply(builder.finish([*last, *ys]), guards), guards)
    feeds = [step.rng.uniform(-0.7, 0.7, shape) for shape in shapes]
    expected = Interpreter(graph, {})(feeds)
    chunked, _ = chunk_linear_scans(graph, guards, ChunkTarget("cpu"))
    verify(chunked, guards)
    for got, wanted in zip(Interpreter(chunked, {})(feeds), expected, strict=True):
        np.testing.assert_allclose(
            got, wanted, atol=1e-10 * max(np.abs(wanted).max(), 1), err_msg=f"seed {seed}"
        )
    return chunked is not graph


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 1000), marks=pytest.mark.slow)], ids=str)
def test_a_random_step_means_the_same_after_the_pass(seeds):
    assert sum(map(is_chunked_and_right, seeds)) >= len(seeds) // 6
