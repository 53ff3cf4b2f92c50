"""Names the source graph of an LSTM, GRU or RNN by a key that says all about it, and makes it again."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from recurro.errors import InputError
from recurro.frontends.derivatives import derived_source, parsed
from recurro.frontends.layers import LayerConfig, layer_source
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ir.source import Source, TensorInfo
from recurro.plan.release import release

#: Each key ends with this, since torch's caches on disk hold the shapes of what a program saves.
RELEASE = release()[:8]
FLOATS = {getattr(torch, dtype.value): dtype.value for dtype in DType if dtype.is_float}
_MODES = {"LSTM": "lstm", "GRU": "gru", "RNN_TANH": "rnn", "RNN_RELU": "rnn"}


def layer_key(
    layer: Any, dtypes: Sequence[torch.dtype], states: bool, packed: bool, masks: bool, swapped: bool = False
) -> str:
    """`dtypes` are those of x, the weights and each state. A `swapped` x is [B, T, I], unlike y."""
    sizes = f"{layer.input_size} {layer.hidden_size} {layer.num_layers} {layer.proj_size}"
    flags = (layer.bias, layer.bidirectional, False, states, False, masks, packed, swapped)
    options = "".join(["1" if x else "0" for x in flags])
    data = ",".join([FLOATS[dtype] for dtype in (dtypes[0], *dtypes[2:])])
    return f"{layer.mode} {data} {FLOATS[dtypes[1]]} {sizes} {options} {RELEASE}"


class KeyedLayer(NamedTuple):
    """What a key says."""

    config: LayerConfig
    states: bool
    batch_first: bool = False
    lengths: bool = False
    masks: bool = False
    packed: bool = False
    swapped: bool = False


def source_of(key: str) -> Source:
    if derived := parsed(key):
        return derived_source(source_of(derived[1]), derived[0])
    if (layer := keyed_layer(key)) is None:
        raise InputError(f"the program {key!r:.80} is a cell that was traced in another process")
    lengths = DType.I64 if layer.lengths else None
    source = layer_source(
        layer.config, states=layer.states, lengths=lengths, masks=layer.masks, packed=layer.packed
    )
    return _batch_first(source, layer.batch_first) if layer.batch_first or layer.swapped else source


def keyed_layer(key: str) -> KeyedLayer | None:
    """Keys are saved in the files of `torch.export`, so each keeps its meaning from release to release."""
    mode, *words = key.split()
    if mode not in _MODES:
        return None
    (data, *carried), weights = map(DType, words[0].split(",")), DType(words[1])
    inputs, hidden, layers, projection = map(int, words[2:6])
    bias, bidirectional, batch_first, states, lengths, masks, packed, swapped = (
        x == "1" for x in words[6].ljust(8)
    )
    cell: Any = _MODES[mode]
    config = LayerConfig(
        cell,
        inputs,
        hidden,
        layers,
        "bi_concat" if bidirectional else "l2r",
        activation="relu" if mode == "RNN_RELU" else "tanh",
        projection_size=projection,
        bias=bias,
        dtype=data,
        weight_dtype=weights,
        bias_dtype=weights,
        state_dtype=carried[0] if carried else None,
        cell_dtype=carried[1] if carried[1:] else None,
    )
    return KeyedLayer(config, states, batch_first, lengths, masks, packed, swapped)


def _batch_first(source: Source, with_y: bool) -> Source:
    """With the first two axes of x swapped, and if asked those of y."""

    def with_batch_first(infos: Sequence[TensorInfo]) -> tuple[TensorInfo, ...]:
        return replace(infos[0], shape=("B", "T", *(infos[0].shape or ())[2:])), *infos[1:]

    graph, x = source.graph, Value(name="x")
    swap = functools.partial(Node, "transpose", attributes={"perm": (1, 0, 2)})
    y = Value() if with_y else graph.outputs[0]
    nodes = (swap((x,), graph.inputs[:1]), *graph.nodes, *([swap(graph.outputs[:1], (y,))] if with_y else []))
    graph = IRGraph((x, *graph.inputs[1:]), nodes, (y, *graph.outputs[1:]))
    graph.number_sources()
    return Source(
        graph, with_batch_first(source.inputs), with_batch_first(source.outputs) if with_y else source.outputs
    )
