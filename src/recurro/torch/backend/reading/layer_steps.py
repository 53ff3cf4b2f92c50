"""Makes one node, which a loop can take in, of each step of an LSTM, GRU or RNN, whether torch's or ours."""

from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor

from recurro.frontends.layers import LayerConfig
from recurro.frontends.torch.recorder import active
from recurro.frontends.torch.script import autocast_of
from recurro.torch.backend.reading.flow import is_ordinary, shape_of
from recurro.torch.running.eager import run
from recurro.torch.running.ops import FORWARD
from recurro.torch.running.sources import KeyedLayer, keyed_layer


def is_plain_step(layer: Any, x: torch.Tensor, states: list[torch.Tensor]) -> bool:
    """Whether torch's layer takes these as a batch, and gives results of their dtype."""
    count, dtypes = 2 if layer.mode == "LSTM" else 1, {y.dtype for y in (x, *states, *layer.parameters())}
    shapes = _state_shapes(layer, x)
    fits = x.ndim == 3 and x.shape[2] == layer.input_size and len(states) in (0, count)
    fits = fits and all(state.shape == shape for state, shape in zip(states, shapes, strict=False))
    return (
        fits and len(dtypes) == 1 and all(map(is_ordinary, (x, *states))) and not autocast_of(x.device.type)
    )


def forward_for_one_step(layer: Any, input: torch.Tensor, hx: Any = None) -> Any:
    """It spares Dynamo the checks in torch's `forward`, and the ops that its function is made of."""
    if hx is None:
        states = [input.new_zeros(shape) for shape in _state_shapes(layer, input)]
    else:
        states = list(hx) if layer.mode == "LSTM" else [hx]
    weights = [getattr(layer, name) for name in layer._flat_weights_names]
    settings = (
        layer.bias,
        layer.num_layers,
        layer.dropout,
        layer.training,
        layer.bidirectional,
        layer.batch_first,
    )
    results = torchs_step(layer.mode.lower(), input, states, weights, *settings)
    return results[0], (results[1], results[2]) if layer.mode == "LSTM" else results[1]


@torch.compiler.allow_in_graph
def torchs_step(name: str, x: torch.Tensor, states: list[Any], weights: list[Any], *settings: Any) -> Any:
    if not isinstance(x, FakeTensor) or active.recorder is not None:
        return getattr(torch, name)(x, tuple(states) if states[1:] else states[0], weights, *settings)
    # Dynamo asks only for the results' types, and whether they require gradients.
    source = next((y for y in (x, *states, *weights) if y.requires_grad), x).sum()
    shapes = [(*x.shape[:2], states[0].shape[2] * (1 + settings[4])), *(state.shape for state in states)]
    return tuple([source + x.new_empty(shape) for shape in shapes])


def _state_shapes(layer: Any, x: torch.Tensor) -> list[tuple[int, ...]]:
    sizes = [layer.proj_size or layer.hidden_size, layer.hidden_size][: 2 if layer.mode == "LSTM" else 1]
    count, batch = (
        layer.num_layers * (2 if layer.bidirectional else 1),
        x.shape[0 if layer.batch_first else 1],
    )
    return [(count, batch, size) for size in sizes]


def step_outputs(node: fx.Node) -> int:
    """The number of the layer's outputs, if the node is one plain step of a layer of ours, and else 0."""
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
    name = f"rnn_{config.activation}" if config.cell == "rnn" else config.cell
    return torchs_step(name, x, states, weights, config.bias, config.layers, 0.0, False, is_both, False)


def _state_count(config: LayerConfig) -> int:
    return 2 if config.cell == "lstm" else 1
