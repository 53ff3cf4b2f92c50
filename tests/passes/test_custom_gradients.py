"""A custom gradient in a scan's body gives what a `torch.autograd.Function` in a loop does."""

# ruff: noqa: E402
from types import SimpleNamespace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from recurro.compiler.pipeline import generate
from recurro.engines.reference import ReferenceEngine
from recurro.errors import ShapeError
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Value
from recurro.ir.signature import Port, Signature
from recurro.ops import array as a
from recurro.ops import primitives as p
from recurro.ops.builder import pointwise
from recurro.ops.composites.control.gradients import custom_gradient
from recurro.ops.control import scan
from recurro.ops.items import Subgraph
from recurro.passes.differentiate import differentiate
from recurro.passes.differentiate.rows import keeps_apart
from recurro.passes.hoist.linear import ChunkTarget, chunk_linear_scans
from recurro.passes.rules.combine import COMBINE
from recurro.passes.rules.simplify import SIMPLIFY
from support.random_graphs import engine_for, zero_padded
from support.slopes import Problem, WideDraft


def marked(forward, backward, x):
    """`forward(x)`, where x gets `backward(gradient, x, result)`."""
    y = forward(x)
    graph = IRGraph((Value(), Value(), Value()), (), (Value(),))
    region = Subgraph(graph, (x, y), lambda _, items: [backward(*items)])
    return custom_gradient(y, x, backward=region, results=1)[0]


def marked_in_torch(forward, backward, x):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            y = forward(x).clone()
            context.save_for_backward(x, y)
            return y

        @staticmethod
        def backward(context, g):
            return backward(g, *context.saved_tensors)

    return Function.apply(x)


OURS = SimpleNamespace(
    marked=marked, step=lambda x: a.cast(x > 0, DType.F64), tanh=lambda x: pointwise("tanh", x)
)
TORCHS = SimpleNamespace(marked=marked_in_torch, step=lambda x: (x > 0).double(), tanh=torch.tanh)


def spiking(f, h, x, w, b):
    v = h * 0.9 + x @ w + b
    return v - f.marked(f.step, lambda g, v, y: g / (1 + v * v), v - 1)


def squashed_state(f, h, x, w, b):
    return f.marked(f.tanh, lambda g, v, y: f.tanh(g) * (2 - y), h @ w + x + b)


def squashed_weights(f, h, x, w, b):
    return f.tanh(h @ f.marked(lambda w: w, lambda g, w, y: f.tanh(g), w) + x + b)


def straight_through_weights(f, h, x, w, b):
    return f.tanh(h @ f.marked(f.step, lambda g, w, y: g, w) + x + b)


def decayed_bias(f, h, x, w, b):
    return f.tanh(h @ w + x + f.marked(lambda b: b, lambda g, b, y: g + b * 0.1, b))


def ignored_gradient(f, h, x, w, b):
    return f.tanh(h @ w + f.marked(f.tanh, lambda g, x, y: y, x) + f.marked(f.tanh, lambda g, b, y: y, b))


CELLS = [spiking, squashed_state, squashed_weights, straight_through_weights, decayed_bias, ignored_gradient]


def scanned(cell, lengths=None, rows=3):
    draft = WideDraft(sizes=dict.fromkeys(getattr(rows, "symbols", ()), 3))
    h, x, w, b = draft.input(rows, 8), draft.input(5, rows, 8), draft.input(8, 8), draft.input(8)
    ends = None if lengths is None else a.bounded(draft.input(3, values=np.array(lengths)), 0, 5, "lengths")

    def step(state, current):
        return [y := cell(OURS, *state, *current, w, b)], [y]

    last, stacks = scan(
        draft.builder, step, [h], [x if ends is None else zero_padded(x, ends)], 5, lengths=ends
    )
    return draft, [*last, *stacks]


def loop_gradients(cell, problem, lengths=(5, 5, 5)):
    inputs = [torch.tensor(x, requires_grad=True) for x in problem.draft.feeds[:4]]
    (h, xs, *weights), ys = inputs, []
    for t, x in enumerate(xs):
        live, new = (t < torch.tensor(lengths))[:, None], cell(TORCHS, h, x, *weights)
        h, ys = new.where(live, h), [*ys, new * live]
    found = torch.autograd.grad([h, torch.stack(ys)], inputs, list(map(torch.tensor, problem.seeds.values())))
    return [x.detach() for x in found]


@pytest.mark.parametrize("lengths", [None, (5, 0, 2)])
@pytest.mark.parametrize("cell", CELLS[:4])
def test_the_arguments_get_what_the_region_gives_in_each_step(cell, lengths):
    problem = Problem(*scanned(cell, lengths))
    expected = loop_gradients(cell, problem, lengths or (5, 5, 5))
    for got, want in zip(problem.gradients(ReferenceEngine()), expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-10)


@pytest.mark.parametrize("cell", CELLS[4:])
def test_a_term_that_needs_no_gradient_counts_in_each_step(cell):
    problem = Problem(*scanned(cell))
    for got, want in zip(problem.gradients(ReferenceEngine()), loop_gradients(cell, problem), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-10)


@pytest.mark.parametrize(("cell", "stays"), [(squashed_weights, True), (straight_through_weights, False)])
def test_only_a_linear_region_leaves_its_loop(cell, stays):
    draft, outputs = scanned(cell)
    graph = SIMPLIFY.apply(draft.finish(outputs)[0], draft.builder.guards)
    assert (p.CustomGradient.name not in {node.op for node in graph.nodes}) == stays
    assert p.CustomGradient.name not in {x.op for x in COMBINE.apply(graph, draft.builder.guards).walk()}


@pytest.mark.parametrize(
    ("cell", "apart"), [(spiking, True), (squashed_state, True), (squashed_weights, False)]
)
def test_rows_meet_in_a_region_that_squashes_their_sum(cell, apart):
    rows = Symbol("B", 2)
    draft, outputs = scanned(cell, rows=rows.dim)
    assert keeps_apart(draft.finish(outputs)[0], rows) == apart


def test_a_spiking_cell_is_one_recurrence_in_each_pass(native_device):
    problem = Problem(*scanned(spiking))
    for graph in (problem.halves.forward(problem.guards), problem.halves.backward(problem.guards, [0, 1])):
        ports = (
            tuple(Port(f"p{n}", x.dtype, x.shape) for n, x in enumerate(xs))
            for xs in (graph.inputs, graph.outputs)
        )
        kernels = generate(graph, Signature(*ports), engine_for(native_device)).kernels
        assert [x.kind for x in kernels].count("recurrence") == 1
    for got, want in zip(
        problem.gradients(engine_for(native_device)), loop_gradients(spiking, problem), strict=True
    ):
        np.testing.assert_allclose(got, want, atol=1e-10)


@pytest.mark.parametrize("place", ["key", "read", "state"])
def test_a_matrix_state_is_chunked_unless_it_passes_through_the_region(place):
    def squashed(name, x):
        return marked(lambda x: x, lambda g, x, y: pointwise("tanh", g), x) if name == place else x

    def problem(chunks):
        draft = WideDraft()
        first, keys, values = draft.input(2, 16, 16), draft.input(40, 2, 16, 1), draft.input(40, 2, 1, 16)

        def step(state, current):
            new = squashed("state", state[0] * 0.9 + squashed("key", current[0]) @ current[1])
            return [new], [squashed("read", current[1] @ new)]

        last, stacks = scan(draft.builder, step, [first], [keys, values], 40)
        found = Problem(draft, [*last, *stacks])
        if chunks:
            found.graph, _ = chunk_linear_scans(found.graph, found.guards, ChunkTarget("cpu", True))
            found.halves = differentiate(found.graph, found.guards, found.wrt)
            assert any(node.op == p.ChunkScan.name for node in found.graph.walk()) == (place != "state")
        return found.gradients(ReferenceEngine())

    for got, want in zip(problem(True), problem(False), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-9)


def test_a_gradient_of_another_shape_is_refused():
    draft = WideDraft()
    with pytest.raises(ShapeError, match=r"expected a gradient of shape \[4\], got \[2\]"):
        marked(OURS.tanh, lambda g, x, y: a.narrow(g, 0, 0, 2), draft.input(4))
