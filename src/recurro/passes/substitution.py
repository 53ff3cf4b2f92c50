"""Copies a graph of primitives with some of its symbols replaced."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from recurro.ir.dims import Dim, Symbol, map_dims, substitute
from recurro.ir.graph import IRGraph, TensorType
from recurro.ops.primitives import Sized


def with_dims(graph: IRGraph, dims: Mapping[Symbol, Dim]) -> IRGraph:
    copy, dims = graph.copied(), dict(dims)
    for node in (node for node in copy.walk() if node.op == Sized.name):
        old = node.attributes["symbol"]  # Its bound may hold those symbols.
        new = replace(old, high=substitute(old.high, dims))
        dims[old], node.attributes = new.dim, {**node.attributes, "symbol": new}
    changed = partial(map_dims, partial(substitute, values=dims))
    for part in (copy, *(region for node in copy.walk() for region in node.regions)):
        for value in part.values():
            value.type = TensorType(value.dtype, changed(value.shape))
        for node in part.nodes:
            node.attributes = {key: changed(item) for key, item in node.attributes.items()}
    return copy
