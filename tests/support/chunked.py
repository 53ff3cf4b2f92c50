"""Linear recurrences written straight as a `ChunkScan`, and the float64 loop that they stand for."""

import numpy as np

from recurro.compiler.pipeline import Unit, generate, run_passes
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ir.guards import Guards
from recurro.ir.signature import Port, Signature
from recurro.ops import control
from recurro.ops.array import cast, full, where
from recurro.ops.builder import Builder, pointwise
from recurro.ops.verify import verify
from recurro.passes.dead_code import remove_dead_code
from recurro.passes.differentiate import differentiate
from recurro.passes.linear.chunk.formulas import ChunkOfSteps, Feedback, Update
from recurro.passes.rules.simplify import SIMPLIFY

STEPS = Symbol("steps", 1, likely=64)


def widths(keys, values, *, gate=None, value_gate=False, delta=None, logs=False):
    """The width of each sequence. `gate` and `delta` are "head" or "channel". The gate may be exp(`logs`)."""
    found = {"q": keys, "k": keys, "v": values}
    found |= {"g" if logs else "a": 1 if gate == "head" else keys} if gate else {}
    found |= {"b": values} if value_gate else {}
    return found | ({"c": 1 if delta == "head" else values} if delta else {})


def chunked_graph(guards, steps, items, widths, size, dtype=DType.F32):
    """From the first state and the sequences of `widths`, to the last state and the outputs."""
    builder, wide = Builder(guards), dtype.computed_as
    first = builder.input(TensorType(wide, (*items, widths["k"], widths["v"])))
    sequences = [builder.input(TensorType(dtype, (steps, *items, n))) for n in widths.values()]

    def body(carries, inputs, _):
        x, live = dict(zip(widths, inputs, strict=False)), inputs[-1]
        x |= {"a": pointwise("exp", cast(x["g"], wide))} if "g" in x else {}
        a, b = (where(live, cast(x[name], wide), 1) if name in x else None for name in "ab")
        update = Update(x["k"], x["v"])
        if "c" in x:
            c = cast(x["c"], wide)
            update = Update(x["k"], c * cast(x["v"], wide), [Feedback(x["k"], -c)])
        chunk = ChunkOfSteps(carries[0], a, b, [update], dtype)
        return [chunk.following()], [cast(chunk.read(x["q"], after=True), dtype)], []

    live = full(builder, (steps, *items, 1), True, DType.BOOL)
    last, yields, _ = control.chunk_scan(
        builder, body, [first], [*sequences, live], [], items=items, steps=steps, size=size
    )
    return builder.finish([*last, *yields])


def signature_of(graph):
    sides = (graph.inputs, graph.outputs)
    return Signature(*(tuple(Port(f"v{n}", x.dtype, x.shape) for n, x in enumerate(xs)) for xs in sides))


def drawn(steps, items, widths, seed=0):
    """The first state and the sequences. Some gates are 0, 1, negative or tiny."""
    rng = np.random.default_rng(seed)
    x = {name: rng.normal(size=(steps, *items, n)) for name, n in widths.items()}
    x["k"] /= np.linalg.norm(x["k"], axis=-1, keepdims=True)
    for name in x.keys() & set("abcg"):
        usual, odd = rng.uniform(0.7, 1, x[name].shape), rng.choice([0, 1, -0.9, np.exp(-80)], x[name].shape)
        x[name] = np.where(rng.random(usual.shape) < 0.08, odd, usual)
    with np.errstate(divide="ignore"):
        x |= {"g": np.log(np.abs(x["g"]))} if "g" in x else {}
    first = rng.normal(size=(*items, widths["k"], widths["v"]))
    return first.astype(np.float32), {name: array.astype(np.float32) for name, array in x.items()}


def looped(first, x):
    state, outputs = first.astype(np.float64), []
    for t in range(len(x["q"])):
        now = {name: array[t].astype(np.float64) for name, array in x.items()}
        now |= {"a": np.exp(now["g"])} if "g" in now else {}
        u, one = now["v"], np.ones(1)
        if "c" in now:
            u = now["c"] * (u - np.einsum("...k,...kv->...v", now["k"], state))
        gates = now.get("a", one)[..., None] * now.get("b", one)[..., None, :]
        state = gates * state + now["k"][..., None] * u[..., None, :]
        outputs.append(np.einsum("...k,...kv->...v", now["q"], state))
    return state, np.stack(outputs)


def looped_slope(first, x, seeds, changes, step=1e-6):
    """How the sum of the loop's results, times `seeds`, grows as its inputs move along `changes`."""

    def loss(amount):
        moved = [
            a.astype(np.float64) + amount * b for a, b in zip((first, *x.values()), changes, strict=True)
        ]
        results = looped(moved[0], dict(zip(x, moved[1:], strict=True)))
        return sum((results[n] * seed).sum() for n, seed in seeds.items())

    return (loss(step) - loss(-step)) / (2 * step)


class Training:
    """Both passes of a chunked recurrence, from the outputs that are `seeded` to the inputs at `wrt`."""

    def __init__(
        self, steps, items, widths, size, dtype=DType.F32, *, wrt=None, seeded=(0, 1), for_gpu=False
    ):
        self.items, self.widths, self.dtype, self.seeded = items, widths, dtype, seeded
        self.sizes, self.wrt = {STEPS: steps}, range(1 + len(widths)) if wrt is None else wrt
        self.guards = Guards(self.sizes)
        graph = chunked_graph(self.guards, STEPS.dim, items, widths, size, dtype)
        graph = remove_dead_code(SIMPLIFY.apply(graph, self.guards), self.guards)
        self.halves = differentiate(graph, self.guards, self.wrt, for_gpu=for_gpu)
        self.graphs = [self.halves.forward(self.guards), self.halves.backward(self.guards, seeded)]
        self.rewrite(lambda graph, guards: run_passes(Unit(graph, signature_of(graph), guards)).graph)

    def rewrite(self, graph_pass):
        self.graphs = [graph_pass(graph, self.guards) for graph in self.graphs]
        for graph in self.graphs:
            verify(graph, self.guards)

    def check(self, engine, tolerance=2e-5):
        """Outputs and gradients are those of the float64 loop, within that share of their norms."""
        first, x = drawn(self.sizes[STEPS], self.items, self.widths)
        x = {name: array.astype(self.dtype.numpy) for name, array in x.items()}
        rng, inputs, expected = np.random.default_rng(1), [first, *x.values()], looped(first, x)
        results = self._run(0, engine, inputs)
        for got, want in zip(results, expected, strict=False):
            assert np.linalg.norm(got.astype(np.float64) - want) <= tolerance * np.linalg.norm(want)
        seeds = {n: rng.normal(size=results[n].shape).astype(results[n].dtype) for n in self.seeded}
        gradients = self._run(1, engine, [*inputs, *results, *seeds.values()])
        seeds = {n: seed.astype(np.float64) for n, seed in seeds.items()}
        for n, gradient in zip(self.wrt, gradients, strict=True):
            changes = [rng.normal(size=a.shape) * (k == n) for k, a in enumerate(inputs)]
            wide = gradient.astype(np.float64)
            error = (wide * changes[n]).sum() - looped_slope(first, x, seeds, changes)
            assert abs(error) <= 3 * tolerance * np.linalg.norm(wide) + 1e-6
        return gradients

    def _run(self, n, engine, feeds):
        graph = self.graphs[n]
        code = generate(graph, signature_of(graph), engine)
        return code.executable.run(feeds, self.sizes, [None] * len(graph.outputs), None)
