"""The search for repeats, on graphs whose ops are arithmetic on integers, so that any mix-up shows."""

import random
import zlib

import pytest

from recurro.ir.graph import IRGraph, Node, Value
from recurro.passes.reroll.repeat import Repeat
from recurro.passes.reroll.search import find_repeats


class Program:
    def __init__(self):
        self.nodes = []

    def __call__(self, op, *operands):
        self.nodes.append(Node(op, operands, (Value(),)))
        return self.nodes[-1].outputs[0]

    def graph(self, *outputs, seed=None):
        """With a seed, the nodes come in a random order that is still valid."""
        nodes = self.nodes
        if seed is not None:
            draw, times = random.Random(seed), {}
            for node in nodes:
                times[node] = max((times[x.producer] for x in node.inputs), default=0) + draw.random() + 1e-6
            nodes = sorted(nodes, key=times.get)
        return IRGraph((), tuple(nodes), outputs)


def run_nodes(nodes, values):
    for node in nodes:
        values[node.outputs[0]] = zlib.crc32(repr((node.op, [values[x] for x in node.inputs])).encode())


def run_rolled(order, outputs):
    """Runs each repeat as a loop over its body, which sees nothing but what it lists."""
    values = {}
    for item in order:
        if isinstance(item, Node):
            run_nodes([item], values)
            continue
        state = [values[x[0]] for x in item.carries]
        for t in range(len(item.steps)):
            given = [*state, *(values[x[t]] for x in item.sequences), *(values[x] for x in item.shared)]
            run_nodes(item.body.nodes, own := dict(zip(item.body.inputs, given, strict=True)))
            results = [own[x] for x in item.body.outputs]
            state = results[: len(state)]
            values |= {x[t]: y for x, y in zip(item.results, results[len(state) :], strict=True)}
    return [values[x] for x in outputs]


def repeats_of(graph):
    order = find_repeats(graph, lambda node: node.op, 4)
    assert run_rolled(order, graph.outputs) == run_rolled(graph.nodes, graph.outputs)
    return [x for x in order if isinstance(x, Repeat)]


def summary(graph):
    return [(len(x.steps), len(x.steps[0]), len(x.carries)) for x in repeats_of(graph)]


def lstm(op, xs, name="", h=None, c=None):
    ys = []
    for x in xs:
        gates = op(f"W{name}", x) if h is None else op("add", op(f"W{name}", x), op(f"U{name}", h))
        i, f, o = (op("sigmoid", op(part, gates)) for part in "ifo")
        c = i if c is None else op("add", op("mul", f, c), i)
        ys.append(h := op("mul", o, op("tanh", c)))
    return ys


def frames(op, count=12):
    x = op("x")
    return [op(f"take {t}", x) for t in range(count)]


@pytest.mark.parametrize("seed", [None, 0, 1])
def test_a_plain_loop_is_one_repeat_in_any_order(seed):
    op = Program()
    ys = lstm(op, frames(op), "", op("h"), op("c"))
    assert summary(op.graph(op("stack", *[op("head", y) for y in ys]), seed=seed)) == [(12, 14, 2)]


def test_a_first_step_without_state_stays_outside():
    op = Program()
    ys = lstm(op, frames(op))
    (repeat,) = repeats_of(op.graph(op("stack", *ys)))
    assert len(repeat.steps) == 11 and ys in repeat.carries


def test_a_last_step_that_differs_stays_outside():
    op = Program()
    h = op("h")
    for t, x in enumerate(frames(op)):
        gates = op("add", x, op("U", h))
        h = op("mix" if t < 11 else "other", op("a", gates), op("b", gates), h)
    assert summary(op.graph(h)) == [(11, 5, 1)]


@pytest.mark.parametrize("seed", [None, 0])
def test_two_directions_are_two_repeats(seed):
    op = Program()
    xs, zero = frames(op), op("zero")
    forward, backward = lstm(op, xs, "", zero, zero), lstm(op, xs[::-1], "r", zero, zero)[::-1]
    ys = [op("cat", *pair) for pair in zip(forward, backward, strict=True)]
    assert sorted(summary(op.graph(op("stack", *ys), seed=seed))) == [(12, 13, 2), (12, 14, 2)]


def test_a_decoder_that_starts_from_an_encoder_is_a_second_repeat():
    op = Program()
    zero = op("zero")
    y = h = lstm(op, frames(op), "", zero, zero)[-1]
    ys = [y := op("head", h := op("cell", y, h)) for _ in range(7)]
    assert summary(op.graph(op("stack", *ys))) == [(12, 13, 2), (7, 2, 2)]


def test_the_outer_of_two_nested_loops_is_taken():
    op = Program()
    h, ys = op("h"), []
    for x in frames(op):
        x = op("W", x)
        for _ in range(6):
            h = op("add", op("U", h), x)
        ys.append(op("head", h))
    assert summary(op.graph(*ys)) == [(12, 14, 1)]


def test_a_value_from_several_steps_before_passes_through_as_many_carries():
    op = Program()
    ys = [op("a"), op("b"), op("c")]
    for x in frames(op):
        ys.append(op("f", x, ys[-1], ys[-3]))
    assert summary(op.graph(*ys))[0][2] == 3


def test_layers_with_their_own_weights_are_no_repeat():
    op = Program()
    h = op("x")
    for n in range(12):
        h = op("add", h, op("relu", op(f"W{n}", h)))
    assert summary(op.graph(h)) == []


@pytest.mark.parametrize("seed", range(2))
def test_random_loops_with_irregular_steps_keep_their_results(seed):
    draw, found = random.Random(seed), 0
    for trial in range(60):
        op = Program()
        xs, state, ys = frames(op, draw.randint(4, 14)), [op(f"s{n % 2}") for n in range(3)], []
        body = [(draw.choice("abc"), draw.sample(range(5 + n), 2)) for n in range(draw.randint(1, 8))]
        kept, shared = [draw.randrange(4 + len(body)) for _ in range(4)], op("shared")
        for x in xs:
            values = [*state, x, shared]
            for name, reads in body:
                is_odd = draw.random() < 0.02
                values.append(op(draw.choice("abc") if is_odd else name, *(values[n] for n in reads)))
            *state, y = (values[-1], *(values[n + 1] for n in kept[1:]))
            ys.append(y)
        found += len(repeats_of(op.graph(*ys, *state, seed=trial if trial % 2 else None)))
    assert found > 20
