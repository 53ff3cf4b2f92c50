"""Checks a graph's gradients against central differences in float64."""

import numpy as np
import pytest

from recurro.compiler.pipeline import generate
from recurro.engines.reference import Interpreter, ReferenceEngine
from recurro.ir.guards import Guards
from recurro.ir.signature import Port, Signature
from recurro.ops.verify import verify
from recurro.passes.dead_code import remove_dead_code
from recurro.passes.differentiate import differentiate
from support.random_graphs import Draft, RandomGraph

STEP = 1e-6


class Wide:
    def numbers(self, shape, scale=1.0):
        return super().numbers(shape, scale).astype(np.float64)


class WideDraft(Wide, Draft):
    pass


class WideGraph(Wide, RandomGraph):
    pass


class Problem:
    """The gradients of a graph's outputs, each weighted by random numbers, for all its float inputs."""

    def __init__(self, draft, outputs, recompute=False):
        self.draft, (self.graph, signature) = draft, draft.finish(outputs)
        self.guards = Guards(draft.sizes, signature.guards)
        self.wrt = [n for n, x in enumerate(draft.feeds) if x.dtype.kind == "f"]
        self.halves = differentiate(self.graph, self.guards, self.wrt, recompute=recompute)
        self.seeds = {n: draft.numbers(y.shape) for n, y in enumerate(outputs) if y.dtype.is_float}

    def run(self, engine, graph, feeds):
        verify(graph, self.guards)
        ports = (
            tuple(Port(f"p{n}", x.dtype, x.shape) for n, x in enumerate(xs))
            for xs in (graph.inputs, graph.outputs)
        )
        executable = generate(remove_dead_code(graph, self.guards), Signature(*ports), engine).executable
        feeds = [np.array(x, order="C") for x in feeds]
        return executable.run(feeds, self.draft.sizes, [None] * len(graph.outputs), None)

    def gradients(self, engine):
        results = self.run(engine, self.halves.forward(self.guards), self.draft.feeds)
        backward = self.halves.backward(self.guards, list(self.seeds))
        return self.run(engine, backward, [*self.draft.feeds, *results, *self.seeds.values()])

    def loss(self, n, change):
        feeds = [np.asarray(x + change) if k == n else x for k, x in enumerate(self.draft.feeds)]
        outputs = Interpreter(self.graph, self.draft.sizes)(feeds)
        return sum((outputs[k] * seed).sum() for k, seed in self.seeds.items())

    def check(self):
        for n, gradient in zip(self.wrt, self.gradients(ReferenceEngine()), strict=True):
            direction = self.draft.numbers(gradient.shape)
            slope = (self.loss(n, STEP * direction) - self.loss(n, -STEP * direction)) / (2 * STEP)
            assert (gradient * direction).sum() == pytest.approx(
                slope, abs=1e-5 * (1 + np.abs(gradient).sum())
            )
