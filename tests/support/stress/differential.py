"""Compares an engine with the reference engine and ONNX Runtime on a random model, and shrinks a failure."""

import contextlib

import numpy as np
import onnx

import recurro
from support.stress.guard_pages import guard_pages
from support.stress.onnx_graphs import Tensor, declared, model_of, peer_outputs, random_model

#: Of the largest value that an output has, or of 1.
TOLERANCE = 2e-4


def trial(device, seed):
    model, calls = random_model(seed)
    options = {"device": device, "threads": 1 + 2 * (seed % 5 == 0)}
    with guard_pages(at_end=seed % 4 > 0) if device == "cpu" else contextlib.nullcontext():
        if not difference(model, calls, options):
            return None
        model, calls = shrunk(model, calls, lambda *smaller: difference(*smaller, options))
        shapes = [{name: x.shape for name, x in feeds.items()} for feeds in calls]
        return (
            f"FAULT {difference(model, calls, options)}\n{onnx.printer.to_text(model.graph)[:3000]}\n{shapes}"
        )


def difference(model, calls, options):
    """In words, or None. To refuse a model that ONNX Runtime runs is a difference too."""
    peer = peer_outputs(model, calls)
    try:
        reference, own = (
            [list(compiled.run(feeds).values()) for feeds in calls]
            for compiled in (
                recurro.compile(model, fallback=False, **x) for x in ({"device": "reference"}, options)
            )
        )
    except recurro.RecurroError as error:
        return peer and f"refused: {error}"
    for name, got, want in (
        (options["device"], own, reference),
        ("ONNX Runtime", peer or reference, reference),
    ):
        for y, expected in zip(sum(got, []), sum(want, []), strict=True):  # noqa: RUF017
            if (y.dtype, y.shape) != (expected.dtype, expected.shape):
                return f"{name} gives {y.dtype}{y.shape}, and the reference {expected.dtype}{expected.shape}"
            allowed = TOLERANCE * np.abs(expected).max(initial=1) if y.dtype.kind == "f" else 0
            if not (error := np.abs(y.astype(float) - expected).max(initial=0)) <= allowed:
                return f"{name} differs from the reference by {error:.3g}"
    return None


def shrunk(model, calls, fails):
    """A model and calls that still fail, and no longer would with an output, a node or a call less."""
    while smaller := next((x for x in _smaller(model, calls) if fails(*x)), None):
        model, calls = smaller
    return model, calls


def _smaller(model, calls):
    graph = model.graph
    nodes, inputs, outputs = list(graph.node), list(graph.input), [y.name for y in graph.output]
    for name in (name for node in nodes for name in node.output if [name] != outputs):
        candidate = _pruned(nodes, inputs, [name], graph.initializer, calls)
        if name in outputs or len(candidate[0].graph.node) < len(nodes):
            yield candidate
    for node in reversed([node for node in nodes if not set(node.output) & set(outputs)]):
        if results := peer_outputs(model_of(nodes, inputs, node.output, graph.initializer), calls):
            cut = [Tensor(name, [call[n] for call in results], True) for n, name in enumerate(node.output)]
            fed = [feeds | {x.name: x.values[n] for x in cut} for n, feeds in enumerate(calls)]
            others = [other for other in nodes if other is not node]
            yield _pruned(others, inputs + list(map(declared, cut)), outputs, graph.initializer, fed)
    for n in range(len(calls) * (len(calls) > 1)):
        yield model, calls[:n] + calls[n + 1 :]


def _pruned(nodes, inputs, outputs, stored, calls):
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed & set(node.output):
            kept.insert(0, node)
            needed.update(node.input, *(inner.input for x in node.attribute for inner in x.g.node))
    inputs, stored = ([x for x in side if x.name in needed] for side in (inputs, stored))
    return model_of(kept, inputs, outputs, stored), [
        {x.name: feeds[x.name] for x in inputs} for feeds in calls
    ]
