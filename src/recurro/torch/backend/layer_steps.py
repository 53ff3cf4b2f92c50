"""Lets a loop take in recurro's own LSTM, GRU and RNN, where it calls them a step at a time."""

from typing import Any

import torch
from torch import fx

from recurro.frontends.layers import LayerConfig
from recurro.frontends.torch.recorder import active
from recurro.torch.backend.flow import shape_of
from recurro.torch.running.eager import run
from recurro.torch.running.ops import FORWARD
from recurro.torch.running.sources import KeyedLayer, keyed_layer


def step_outputs(node: fx.Node) -> int:
    """The number of the layer's outputs, if the node is one plain step of such a layer, and else 0."""
    layer = keyed_layer(str(node.args[0])) if node.target is FORWARD else None
    if layer is None or layer != KeyedLayer(layer.config, layer.states):
        return 0
    inputs: Any = node.args[1]
    examples = [x.meta["example_value"] for x in inputs]
    is_plain = shape_of(examples[0])[0] == 1 and len({x.dtype for x in examples}) == 1
    return 1 + _state_count(layer.config) if is_plain else 0


def layer_step(key: str, inputs: list[torch.Tensor]) -> Any:
    """A recorder takes torch's function, which means the same."""
    if active.recorder is None:
        return run(key, list(inputs))
    layer, (x, *rest) = keyed_layer(key), inputs
    assert layer is not None
    config, count, is_both = layer.config, _state_count(layer.config), layer.config.direction == "bi_concat"
    sizes = (config.projection_size or config.hidden_size, config.hidden_size)[:count]
    zeros = (x.new_zeros(config.layers * (1 + is_both), x.shape[1], size) for size in sizes)
    states, weights = (rest[:count], rest[count:]) if layer.states else (list(zeros), rest)
    function = getattr(torch, f"rnn_{config.activation}" if config.cell == "rnn" else config.cell)
    settings = config.bias, config.layers, 0.0, False, is_both, False
    return function(x, states if states[1:] else states[0], weights, *settings)


def _state_count(config: LayerConfig) -> int:
    return 2 if config.cell == "lstm" else 1
