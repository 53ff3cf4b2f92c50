"""A hoisted scan gives what its body does, step by step, and keeps only its cycles in scans."""

import numpy as np
import pytest

from recurro.compiler.pipeline import generate
from recurro.engines.reference import Interpreter, ReferenceEngine
from recurro.ir.dims import Symbol
from recurro.ir.graph import TensorType
from recurro.ir.guards import Guards
from recurro.ir.signature import Port, Signature
from recurro.ops import array as a
from recurro.ops import primitives as p
from recurro.ops.builder import Builder, pointwise, reshape
from recurro.ops.verify import verify
from recurro.passes.chunking import Chunking
from recurro.passes.hoist import hoist
from support.random_graphs import Draft, engine_for

STEPS = Symbol("steps", 1)
WIDTH = 4


def check_hoisted(draft, following, yields, engine=None, chunk=4, lengths=(1, 4, 11)):
    """The draft's inputs are the carries, then a frame. Returns the body of each scan that is left."""
    body, count = draft.finish([*following, *yields])[0], len(following)
    builder = Builder(Guards())
    shapes = [(STEPS.dim, *x.shape) if n == count else x.shape for n, x in enumerate(body.inputs)]
    inputs = [builder.input(TensorType(x.dtype, shape)) for x, shape in zip(body.inputs, shapes, strict=True)]
    last, stacks = hoist(builder, body, inputs[:count], inputs[count:], [], Chunking(1 << 20, chunk))
    graph = builder.finish([*last, *stacks])
    verify(graph, builder.guards)
    ports = (
        tuple(Port(f"v{n}", x.dtype, x.shape) for n, x in enumerate(xs)) for xs in (inputs, graph.outputs)
    )
    executable = generate(graph, Signature(*ports), engine or ReferenceEngine()).executable
    for length in lengths:
        frames, state, rows = draft.numbers((length, *body.inputs[count].shape)), draft.feeds[:count], []
        got = executable.run([*state, frames], {STEPS: length}, [None] * len(graph.outputs), None)
        for frame in frames:
            results = Interpreter(body, {})([*state, frame])
            state = results[:count]
            rows.append(results[count:])
        for actual, expected in zip(got, [*state, *map(np.stack, zip(*rows, strict=True))], strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
    return [node.regions[0] for node in graph.walk() if node.op == "scan"]


def products_in(graph):
    return sum(node.op in ("matmul", "conv") for node in graph.nodes)


def cell(draft, x, h):
    h = pointwise("tanh", x + h @ draft.weights(WIDTH, WIDTH, scale=0.4))
    return h, h


def delay(draft, x, old):
    return x - old, x * 0.5


def line(draft, x, old):
    joined = a.concat([old, x], 0)
    y = draft.weights(1, joined.shape[0], scale=0.4) @ joined
    return y, a.narrow(joined, 0, 1, old.shape[0])


def backward_line(draft, x, old):
    y = x + a.narrow(old, 0, old.shape[0] - 1, 1)
    return y, a.concat([x, -x, a.narrow(old, 0, 0, old.shape[0] - 2)], 0)


def line_with_feedback(draft, x, old):
    y = pointwise("tanh", x + a.narrow(old, 0, 0, 1))
    return y, a.concat([a.narrow(old, 0, 1, old.shape[0] - 1), y], 0)


def overlap_add(draft, x, old):
    total = a.pad(a.narrow(old, 0, 1, old.shape[0] - 1), (0, 0), (1, 0)) + x * draft.weights(*old.shape)
    return a.narrow(total, 0, 0, 1), total


def constant_state(draft, x, old):
    return x * old, old


#: Each layer with the rows of its state and its number of cycles.
LAYERS = {
    cell: (1, 1),
    delay: (1, 0),
    line: (3, 0),
    backward_line: (5, 0),
    line_with_feedback: (3, 1),
    overlap_add: (2, 1),
    constant_state: (1, 0),
}


def in_rows(draft, rows):
    state = draft.input(sum(rows), WIDTH)
    return a.split(state, rows, 0), lambda parts: a.concat(parts, 0)


def flattened(draft, rows):
    parts = a.split(draft.input(sum(rows) * WIDTH), [n * WIDTH for n in rows], 0)
    olds = [reshape(part, (n, WIDTH)) for part, n in zip(parts, rows, strict=True)]
    return olds, lambda parts: a.concat([reshape(x, (x.type.size,)) for x in parts], 0)


def reshaped_first(draft, rows):
    state = reshape(draft.input(1, sum(rows) * WIDTH), (sum(rows), WIDTH))
    return a.split(state, rows, 0), lambda parts: a.concat([reshape(x, (1, x.type.size)) for x in parts], 1)


def transposed(draft, rows):
    parts = a.split(draft.input(WIDTH, sum(rows)), rows, 1)
    return [a.transpose(x, (1, 0)) for x in parts], lambda parts: a.transpose(a.concat(parts, 0), (1, 0))


def scattered(draft, rows):
    state = draft.input(sum(rows), WIDTH)

    def pack(parts):
        result = state
        for part, places in zip(parts, np.split(np.arange(sum(rows)), np.cumsum(rows)), strict=False):
            result = draft.builder.emit(p.Scatter(0, "set"), result, part, draft.builder.constant(places))
        return result

    return a.split(state, rows, 0), pack


PACKINGS = [in_rows, flattened, reshaped_first, transposed, scattered]


def random_stack(seed):
    """Layers whose states are packed in one tensor, with a product after each."""
    draft = Draft(seed)
    layers = [list(LAYERS)[n] for n in draft.rng.integers(len(LAYERS), size=4)]
    olds, pack = PACKINGS[seed % len(PACKINGS)](draft, [LAYERS[layer][0] for layer in layers])
    xs, news = [draft.input(1, WIDTH)], []
    for layer, old in zip(layers, olds, strict=True):
        y, new = layer(draft, xs[-1], old)
        xs.append(pointwise("sigmoid", y @ draft.weights(WIDTH, WIDTH)))
        news.append(new)
    return draft, [pack(news)], xs[1:], layers


@pytest.mark.parametrize("seed", range(60))
def test_only_the_true_cycles_of_a_packed_state_stay_in_scans(seed):
    draft, following, yields, layers = random_stack(seed)
    bodies = check_hoisted(draft, following, yields, chunk=1 + seed % 5)
    assert len(bodies) == sum(LAYERS[layer][1] for layer in layers)
    assert sum(map(products_in, bodies)) == layers.count(cell)


@pytest.mark.parametrize("seed", range(15))
def test_the_engines_compile_a_hoisted_scan(seed, native_device):
    check_hoisted(*random_stack(seed)[:3], engine_for(native_device), chunk=(1, 4, 9)[seed % 3])


def test_carries_that_feed_each_other_share_one_scan():
    draft = Draft()
    first, second, third, x = (draft.input(1, WIDTH) for _ in range(4))
    assert len(check_hoisted(draft, [second, pointwise("tanh", first + x), first], [third])) == 1


def test_a_state_that_is_read_whole_is_not_split():
    draft = Draft()
    state, x = draft.input(2, WIDTH), draft.input(1, WIDTH)
    mixed = pointwise("tanh", draft.weights(1, 2) @ state + x)
    assert len(check_hoisted(draft, [a.concat([mixed, x], 0)], [state, x])) == 1


def test_an_inputs_projection_goes_with_its_cycle_so_that_an_engine_can_hide_it():
    draft = Draft()
    h, x = draft.input(1, WIDTH), draft.input(1, 7)
    h, _ = cell(draft, x @ draft.weights(7, 5) @ draft.weights(5, WIDTH) + 1, h)
    assert list(map(products_in, check_hoisted(draft, [h], [h @ draft.weights(WIDTH, 2)]))) == [2]
