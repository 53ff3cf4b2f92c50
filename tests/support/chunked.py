"""Linear recurrences written straight as a `ChunkScan`, and the float64 loop that they stand for."""

import numpy as np

from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ir.signature import Port, Signature
from recurro.ops import control
from recurro.ops.array import cast, full, where
from recurro.ops.builder import Builder
from recurro.passes.linear.formulas import ChunkOfSteps, Feedback, Update


def widths(keys, values, *, gate=None, value_gate=False, delta=None):
    """The width of each sequence. `gate` and `delta` are "head" or "channel"."""
    found = {"q": keys, "k": keys, "v": values}
    found |= {"a": 1 if gate == "head" else keys} if gate else {}
    found |= {"b": values} if value_gate else {}
    return found | ({"c": 1 if delta == "head" else values} if delta else {})


def chunked_graph(guards, steps, items, widths, size, dtype=DType.F32):
    """From the first state and the sequences of `widths`, to the last state and the outputs."""
    builder, wide = Builder(guards), dtype.computed_as
    first = builder.input(TensorType(wide, (*items, widths["k"], widths["v"])))
    sequences = [builder.input(TensorType(dtype, (steps, *items, n))) for n in widths.values()]

    def body(carries, inputs, _):
        x, live = dict(zip(widths, inputs, strict=False)), inputs[-1]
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
    for name in x.keys() & set("abc"):
        usual, odd = rng.uniform(0.7, 1, x[name].shape), rng.choice([0, 1, -0.9, np.exp(-80)], x[name].shape)
        x[name] = np.where(rng.random(usual.shape) < 0.08, odd, usual)
    first = rng.normal(size=(*items, widths["k"], widths["v"]))
    return first.astype(np.float32), {name: array.astype(np.float32) for name, array in x.items()}


def looped(first, x):
    state, outputs = first.astype(np.float64), []
    for t in range(len(x["q"])):
        now = {name: array[t].astype(np.float64) for name, array in x.items()}
        u, one = now["v"], np.ones(1)
        if "c" in now:
            u = now["c"] * (u - np.einsum("...k,...kv->...v", now["k"], state))
        gates = now.get("a", one)[..., None] * now.get("b", one)[..., None, :]
        state = gates * state + now["k"][..., None] * u[..., None, :]
        outputs.append(np.einsum("...k,...kv->...v", now["q"], state))
    return state, np.stack(outputs)
