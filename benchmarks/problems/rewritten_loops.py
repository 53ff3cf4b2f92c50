"""The unedited loops, as someone who knows recurro would rewrite them for `Recurrent`.

Each function takes the model, which it may change, and gives a callable with its inputs, outputs and weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from recurro.torch import Recurrent

Forward = Callable[..., Any]


def _zeros(like: Tensor, batch: int, *widths: int) -> tuple[Tensor, ...]:
    return tuple(like.new_zeros(batch, width) for width in widths)


def stacked_list(model: Any) -> Forward:
    layer = Recurrent(model.cell)
    return lambda x: layer(x)


def indexed_writes(model: Any) -> Forward:
    def cell(x: Tensor, h: Tensor) -> Any:
        h = (1 - model.rate) * h + model.rate * torch.tanh(model.from_x(x) + model.from_h(h))
        return h, h

    layer = Recurrent(cell)
    return lambda x: layer(x.transpose(0, 1), x.new_zeros(len(x), model.from_h.in_features))[0]


def two_cells(model: Any) -> Forward:
    def cell(x: Tensor, state: Any) -> Any:
        h, c = model.lower(x, state[:2])
        top = model.upper(h, state[2])
        return model.head(top), (h, c, top)

    layer = Recurrent(cell, batch_first=True)
    return lambda x: layer(x, _zeros(x, len(x), *[model.upper.hidden_size] * 3))[0]


def _resetting(lstm: Any) -> Forward:
    def cell(inputs: Any, state: Any) -> Any:
        x, done = inputs
        keep = 1.0 - done[:, None]
        weights = lstm.weight_ih_l0, lstm.weight_hh_l0, lstm.bias_ih_l0, lstm.bias_hh_l0
        h, c = torch.lstm_cell(x, (keep * state[0], keep * state[1]), *weights)
        return h, (h, c)

    def forward(x: Tensor, done: Tensor, state: Any) -> Any:
        y, (h, c) = layer((x, done), (state[0][0], state[1][0]))
        return y, (h[None], c[None])

    layer = Recurrent(cell)
    return forward


def reset_masks(model: Any) -> Forward:
    return _resetting(model.lstm)


def fed_back(model: Any) -> Forward:
    def cell(known: Tensor, state: Any) -> Any:
        h = model.cell(torch.cat([state[0], known], dim=-1), state[1])
        y = model.head(h)
        return y, (y, h)

    layer = Recurrent(cell)
    return lambda known, y, h: layer(known, (y, h))[0]


def no_first_state(model: Any) -> Forward:
    """A state of zeros gives what the first step does."""

    def cell(x: Tensor, h: Tensor) -> Any:
        gate, candidate = model.from_x(x).chunk(2, dim=-1)
        gate = torch.sigmoid(gate + model.to_gate(h))
        h = (1 - gate) * h + gate * torch.tanh(candidate + model.to_candidate(gate * h))
        return h, h

    layer = Recurrent(cell)
    return lambda x: layer(x, torch.zeros_like(x[0]))[0]


def dreamer_latent(model: Any) -> Forward:
    def cell(inputs: Any, state: Any) -> Any:
        results = model.observe(*state, *inputs)
        return results, results[:2]

    layer = Recurrent(cell, batch_first=True)
    return lambda x, *others: layer((x, *others), _zeros(x, len(x), x.shape[2], model.classes**2))[0]


def lru(model: Any) -> Forward:
    def cell(x: Tensor, h: Tensor, decay: Tensor, b: Tensor, c: Tensor) -> Any:
        h = decay * h + x.to(b.dtype) @ b
        return (h @ c).real + model.d * x, h

    layer = Recurrent(cell)
    return lambda x: layer(x, torch.zeros_like(x[0], dtype=x.dtype.to_complex()), static=model.matrices())[0]


def leaky(model: Any) -> Forward:
    def cell(_: Tensor, state: Any, current: Tensor) -> Any:
        spk1, mem1 = model.lif1(current, state[0])
        spk2, mem2 = model.lif2(model.fc2(spk1), state[1])
        return (spk2, mem2), (mem1, mem2)

    def forward(x: Tensor, steps: int) -> Any:
        state = _zeros(x, len(x), model.fc1.out_features, model.fc2.out_features)
        return layer(x.new_zeros(steps, len(x), 1), state, static=(model.fc1(x),))[0]

    layer = Recurrent(cell)
    return forward


def rleaky(model: Any) -> Forward:
    def cell(x: Tensor, state: Any) -> Any:
        spk1, mem1 = model.lif1(model.fc1(x), *state[:2])
        spk2, mem2 = model.lif2(model.fc2(spk1), state[2])
        return (spk2, mem2), (spk1, mem1, mem2)

    layer, (classes, width) = Recurrent(cell), model.fc2.weight.shape
    return lambda x: layer(x, _zeros(x, x.shape[1], width, width, classes))[0]


def synaptic(model: Any) -> Forward:
    def cell(x: Tensor, state: Any) -> Any:
        spk1, syn1, mem1 = model.lif1(model.fc1(x), *state[:2])
        spk2, syn2, mem2 = model.lif2(model.fc2(spk1), *state[2:])
        return (spk2, mem2), (syn1, mem1, syn2, mem2)

    layer, (classes, width) = Recurrent(cell), model.fc2.weight.shape
    return lambda x: layer(x, _zeros(x, x.shape[1], width, width, classes, classes))[0]


def jelly(model: Any) -> Forward:
    fc1, lif1, fc2, lif2 = model.layers

    def fire(node: Any, current: Tensor, v: Tensor) -> Any:
        v = v + (current - v) / node.tau
        spike = node.surrogate_function(v - node.v_threshold)
        return spike, (1.0 - spike) * v

    def cell(x: Tensor, state: Any) -> Any:
        spike, v1 = fire(lif1, x @ fc1.weight.T, state[0])
        spike, v2 = fire(lif2, spike @ fc2.weight.T, state[1])
        return spike, (v1, v2)

    layer = Recurrent(cell)
    return lambda x: layer(x, _zeros(x, x.shape[1], fc1.out_features, fc2.out_features))[0].mean(0)


def norse_lif(model: Any) -> Forward:
    from norse.torch import LIFFeedForwardState, LIState

    def cell(x: Tensor, state: Any) -> Any:
        z, s1 = model.lif(model.fc1(x), LIFFeedForwardState(*state[:2]))
        vo, so = model.out(model.fc2(z), LIState(*state[2:]))
        return vo, (*s1, *so)

    layer, (classes, width) = Recurrent(cell), model.fc2.weight.shape
    return lambda x: layer(x, _zeros(x, x.shape[1], width, width, classes, classes))[0]


def ncps_layer(model: Any) -> Forward:
    def cell(x: Tensor, h: Tensor) -> Any:
        return model.rnn_cell(x, h, 1.0)

    layer = Recurrent(cell, batch_first=True)
    return lambda x: layer(x, x.new_zeros(len(x), model.state_size))


def tacotron_decoder(model: Any) -> Forward:
    def cell(frame: Tensor, state: Any, *memories: Tensor) -> Any:
        # `decode` adds to the sum of the attention's weights in place.
        mel, gate, *state = model.decode(frame, *state[:5], state[5].clone(), state[6], *memories)
        return (mel, gate[:, 0], state[4]), tuple(state)

    def forward(memory: Tensor, truth: Tensor, lengths: Tensor) -> Any:
        frames = model.prenet(torch.nn.functional.pad(truth, (1, -1)).transpose(1, 2))
        mask = torch.arange(memory.shape[1], device=memory.device) >= lengths[:, None]
        *state, processed = model._initialize_decoder_states(memory)
        (mel, gate, weights), _ = layer(frames, tuple(state), static=(memory, processed, mask))
        return mel.transpose(1, 2), gate, weights

    layer = Recurrent(cell, batch_first=True)
    return forward


def policy(model: Any) -> Forward:
    layers = {lstm: _resetting(lstm) for lstm in (model.policy.lstm_actor, model.policy.lstm_critic)}

    def process(features: Tensor, state: Any, starts: Tensor, lstm: Any) -> Any:
        rows = state[0].shape[1]
        y, state = layers[lstm](
            features.unflatten(0, (rows, -1)).transpose(0, 1), starts.view(rows, -1).T, state
        )
        return y.transpose(0, 1).flatten(0, 1), state

    model.policy._process_sequence = process
    return lambda *inputs: model(*inputs)


def mamba(model: Any) -> Forward:
    def cell(inputs: Any, state: Tensor, a: Tensor) -> Any:
        u, step, b, c = inputs
        state = (step[..., None] * a).exp() * state + (step * u)[..., None] * b[:, None]
        return (state * c[:, None]).sum(2), state

    def mix(mixer: Any, x: Tensor, **_: Any) -> Any:
        u, gate = mixer.in_proj(x).chunk(2, -1)
        u = silu(mixer.conv1d(u.transpose(1, 2))[..., : x.shape[1]]).transpose(1, 2)
        step, b, c = mixer.x_proj(u).split([mixer.time_step_rank, *[mixer.ssm_state_size] * 2], -1)
        state = x.new_zeros(len(x), *mixer.A_log.shape)
        y, _ = layer((u, softplus(mixer.dt_proj(step)), b, c), state, static=(-mixer.A_log.exp(),))
        return mixer.out_proj((y + mixer.D * u) * silu(gate))

    layer = Recurrent(cell, batch_first=True)
    for block in model.backbone.layers:
        block.mixer.forward = partial(mix, block.mixer)
    return lambda tokens: model(tokens)


#: By the name of the problem.
REWRITES: dict[str, Callable[[Any], Forward]] = {
    "stacked-list": stacked_list,
    "indexed-writes": indexed_writes,
    "two-cells": two_cells,
    "reset-masks": reset_masks,
    "fed-back": fed_back,
    "no-first-state": no_first_state,
    "dreamer-latent": dreamer_latent,
    "lru": lru,
    "snntorch-leaky": leaky,
    "snntorch-rleaky": rleaky,
    "snntorch-synaptic": synaptic,
    "spikingjelly-lif": jelly,
    "norse-lif": norse_lif,
    "ncps-cfc": ncps_layer,
    "ncps-ltc": ncps_layer,
    "tacotron2": tacotron_decoder,
    "sb3-policy": policy,
    "mamba": mamba,
}
