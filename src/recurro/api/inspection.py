"""Looks inside a model for the command line: its IR, how its kernels are joined, and where it goes wrong."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from recurro.api.core import ModelCore
from recurro.api.model import Model
from recurro.compiler.pipeline import GRAPH_PASSES, graph_text
from recurro.compiler.random_keys import Keys
from recurro.compiler.segments.flow import Flow, flow_of
from recurro.compiler.segments.placement import label
from recurro.compiler.variants.partition import is_stored
from recurro.engines.reference import ReferenceExecutable
from recurro.errors import InputError
from recurro.ir.source import Source, TensorInfo
from recurro.lower.program import lower
from recurro.lower.text import describe
from recurro.ops.composite import display_op

_ROUNDING = frozenset(
    {"quantize", "runtime_quantize", "dynamic_quantize", "dynamic_quantized_lstm", "dynamic_quantized_matmul"}
)
#: The options that put a whole model on the reference engine.
ON_REFERENCE: Mapping[str, Any] = {"device": "reference", "precision": None, "placement": ()}


@dataclass(frozen=True)
class Culprit:
    """The first node whose results differ from the right ones."""

    name: str
    op: str
    difference: str


def linked_inputs(model: Model) -> list[TensorInfo]:
    """The inputs, in which a dim that `shapes=` renamed or fixed in one of them is so in all."""
    inputs = []
    for info in model.inputs:
        pairs = zip(info.shape or (), model.core.options.shapes.get(info.name, ()), strict=False)
        shape = tuple(own if suggested is None else suggested for own, suggested in pairs)
        inputs.append(replace(info, shape=shape or info.shape))
    return inputs


def device_and_precision(model: Model) -> tuple[str, str | None]:
    """The precision is "int8" if the model's own nodes round activations for its products."""
    nodes = model.core.source.graph.walk()
    rounds = any(node.op in _ROUNDING or node.attributes.get("state_scale") for node in nodes)
    return model.core.options.device, "int8" if rounds else model.core.options.precision


def twin_of(model: Model, source: Source | None = None, **changes: Any) -> Model:
    """The model, or another `source`, with some options changed. It draws the same random numbers, and takes
    no code from a plan or the cache."""
    core = model.core
    twin = ModelCore(source or core.source, replace(core.options, **changes))
    return Model(twin.with_keys(Keys(core.keys.entropy)))


def flow(model: Model) -> Flow:
    """How data passes between the kernels of the latest call."""
    return flow_of(model.core.runner.source, model.explain())


def graphs_after(model: Model, feeds: Mapping[str, Any], passes: Sequence[str]) -> list[str]:
    """The text of each segment. "specialise" always comes first, and "lower" may come last."""
    between = list(passes[list(passes[:1]) == ["specialise"] :])
    if lowers := between[-1:] == ["lower"]:
        between.pop()
    for name in between:
        if name not in GRAPH_PASSES:
            raise InputError(
                f"--passes: expected specialise, any of {list(GRAPH_PASSES)}, then lower; got {name!r}"
            )
    twin = twin_of(model, **ON_REFERENCE, passes=tuple(between))
    twin.prepare(feeds)
    executables = (x for x in twin.core.runner.executables() if isinstance(x, ReferenceExecutable))
    return [describe(lower(x.graph, x.signature)) if lowers else graph_text(x.graph) for x in executables]


def inner_values(
    model: Model, feeds: Mapping[str, Any], names: Sequence[str], **changes: Any
) -> Mapping[str, Any]:
    """What the model gives with these values of its main graph as its only outputs."""
    source = model.core.source
    values = {value.name: value for node in source.graph.nodes for value in node.outputs}
    graph = replace(source.graph, outputs=tuple(values[name] for name in names))
    outputs = tuple(TensorInfo(name, np.dtype(object), None) for name in names)
    return twin_of(model, replace(source, graph=graph, outputs=outputs), fallback=True, **changes).run(feeds)


def first_differing_node(model: Model, difference: Callable[[Sequence[str]], str | None]) -> Culprit | None:
    """Bisects the main graph. `difference` says how the named values are wrong, if they are.

    Each trial asks only for the values that cross one cut, so the nodes before it are fused as they were.
    """
    graph = model.core.source.graph.pruned()
    nodes = [node for node in graph.nodes if not is_stored(node)]

    @cache
    def wrong_after(position: int) -> str | None:
        needed = {*graph.outputs, *(value for node in nodes[position + 1 :] for value in node.operands)}
        made = (value for node in reversed(nodes[: position + 1]) for value in node.outputs)
        names = [value.name for value in made if value in needed and value.name]
        return difference(names) if names else None

    first = bisect_left(range(len(nodes)), True, key=lambda position: wrong_after(position) is not None)
    if first == len(nodes):
        return None
    return Culprit(label(nodes[first]), display_op(nodes[first]), wrong_after(first) or "")
