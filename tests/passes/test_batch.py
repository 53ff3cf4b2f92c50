"""A batched graph gives each member what the graph gives it alone."""

import numpy as np
import pytest

from recurro.compiler.pipeline import generate
from recurro.engines.reference import Interpreter, ReferenceEngine
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ir.guards import Guards
from recurro.ir.signature import Port, Signature
from recurro.ops import array as a
from recurro.ops import primitives as p
from recurro.ops.builder import Builder, pointwise, reshape
from recurro.ops.control import scan, while_loop
from recurro.ops.verify import verify
from recurro.passes.batch import batch
from recurro.passes.batch_rules import Members, inserted
from support.random_graphs import Draft, RandomGraph, engine_for

MEMBERS = Symbol("members", 1)


def varied(array, rng):
    if array.dtype.kind == "f":
        return (array * rng.uniform(-1, 1, array.shape)).astype(array.dtype)
    if array.dtype.kind == "b":
        return np.asarray(rng.random(array.shape) < 0.5)
    return rng.integers(0, array + 1, array.shape)


def check_batched(draft, outputs, engine, count=3, axes=None):
    """By default each input is shared, or batched along any axis. Returns the batched graph."""
    rng, (graph, signature) = draft.rng, draft.finish(outputs)
    if axes is None:
        axes = [None if rng.random() < 0.3 else int(rng.integers(x.ndim + 1)) for x in draft.feeds]
        axes[0] = axes[0] or 0
    alone = [
        [x if axis is None else varied(x, rng) for x, axis in zip(draft.feeds, axes, strict=True)]
        for _ in range(count)
    ]
    want = map(np.stack, zip(*map(Interpreter(graph, draft.sizes), alone), strict=True))

    builder = Builder(Guards(draft.sizes, signature.guards))
    ports = [
        x if axis is None else Port(x.name, x.dtype, inserted(x.shape, axis, MEMBERS.dim))
        for x, axis in zip(signature.inputs, axes, strict=True)
    ]
    inputs = [builder.input(TensorType(x.dtype, x.shape)) for x in ports]
    batched = builder.finish(batch(builder, graph, list(map(Members, inputs, axes)), MEMBERS.dim))
    verify(batched, builder.guards)
    results = tuple(Port(f"out{n}", y.dtype, y.shape) for n, y in enumerate(batched.outputs))
    executable = generate(batched, Signature(tuple(ports), results), engine).executable
    feeds = [
        xs[0] if axis is None else np.ascontiguousarray(np.stack(xs, axis))
        for xs, axis in zip(zip(*alone, strict=True), axes, strict=True)
    ]
    got = executable.run(feeds, draft.sizes | {MEMBERS: count}, [None] * len(results), None)
    for actual, expected in zip(got, want, strict=True):
        atol = 2e-5 * np.abs(expected).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, strict=True)
    return batched


@pytest.mark.parametrize("seeds", [range(first, first + 50) for first in range(0, 300, 50)], ids=str)
def test_each_member_of_a_random_graph_gets_its_own_result(seeds):
    for seed in seeds:
        draft = RandomGraph(seed)
        check_batched(draft, draft.outputs, ReferenceEngine(), count=1 + seed % 3)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.sampled
def test_the_engines_compile_a_batched_random_graph(seed, native_device):
    draft = RandomGraph(seed)
    check_batched(draft, draft.outputs, engine_for(native_device), count=(1, 3, 10)[seed // 3 % 3])


@pytest.mark.parametrize("axis", range(3))
def test_members_are_sorted_and_searched_apart(axis):
    draft = Draft()
    x = draft.input(4, 5)
    outputs = [draft.builder.emit(p.Sort(True), x), draft.builder.emit(p.ArgReduce("max", 1), x)]
    check_batched(draft, [*outputs, a.cast(x, DType.F64)], ReferenceEngine(), axes=[axis])


def test_each_member_loops_for_as_long_as_its_own_data_says():
    draft = Draft()

    def doubled(state):
        return [pointwise("abs", state[1]) < 20, state[1] * 2]

    _, last = while_loop(doubled, [draft.builder.constant(True), draft.input()])
    check_batched(draft, [last], engine_for("cpu"), count=6, axes=[0])


@pytest.mark.parametrize("lengths", [None, (), (2,), (2, 3)], ids=str)
@pytest.mark.parametrize("shared_lengths", [False, True])
def test_a_scan_of_two_directions_takes_the_members_as_rows(lengths, shared_lengths):
    draft = Draft()
    x, weights = draft.input(5, 2, 3, 8), draft.weights(2, 8, 8, scale=0.3)

    def step(carries, current):
        h = pointwise("tanh", current[0] + carries[0] @ weights)
        return [h], [h]

    ends = (
        None if lengths is None else a.bounded(draft.input(*lengths, values=np.full(lengths, 4)), 0, 5, "n")
    )
    last, stacks = scan(
        draft.builder, step, [draft.weights(2, 3, 8)], [x], 5, reverse=(False, True), lengths=ends
    )
    axes = [0] if lengths is None else [0, None if shared_lengths else 0]
    graph = check_batched(draft, [*last, *stacks], engine_for("cpu"), axes=axes)
    assert [node.outputs[0].shape for node in graph.walk() if node.regions] == [(2, MEMBERS.dim, 3, 8)]


def test_what_members_share_is_computed_once():
    draft = Draft()
    x, shared = draft.input(4), draft.input(2, 2)
    graph = check_batched(draft, [x + reshape(shared @ shared, (4,))], ReferenceEngine(), axes=[0, None])
    assert [node.outputs[0].shape for node in graph.nodes if node.op == "matmul"] == [(2, 2)]
