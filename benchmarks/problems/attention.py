"""Decoders that attend over a memory, and a forward and backward pass of each: compiled, and in a loop."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

import recurro.torch
from problems.layers import Tensors
from problems.training import Step


class DotDecoder(nn.Module):
    """A GRU whose state picks, by its dot products with the memory, a context to go with the next input."""

    states = 1

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(2 * hidden, hidden)

    def forward(self, x: Any, state: Any, memory: Any) -> Any:
        weights = torch.bmm(memory, state[0][..., None]).softmax(1)
        h = self.cell(torch.cat([x, torch.bmm(weights.mT, memory)[:, 0]], -1), state[0])
        return (h,), (h,)


class LuongDecoder(nn.Module):
    """An LSTM with general scores and input feeding. It also returns its attention's weights."""

    states = 3

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.cell, self.output = nn.LSTMCell(2 * hidden, hidden), nn.Linear(2 * hidden, hidden)
        self.query = nn.Linear(hidden, hidden, bias=False)

    def forward(self, x: Any, state: Any, memory: Any, is_padding: Any) -> Any:
        h, c = self.cell(torch.cat([x, state[2]], -1), state[:2])
        scores = torch.einsum("bd,bsd->bs", self.query(h), memory) * h.shape[-1] ** -0.5
        weights = scores.masked_fill(is_padding, -torch.inf).softmax(-1)
        y = self.output(torch.cat([h, torch.einsum("bs,bsd->bd", weights, memory)], -1)).tanh()
        return (y, weights), (h, c, y)


class BahdanauDecoder(nn.Module):
    """A GRU with additive scores, whose keys are a product of the memory."""

    states = 1

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.cell, self.score = nn.GRUCell(2 * hidden, hidden), nn.Linear(hidden, 1, bias=False)
        self.query, self.key = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden, bias=False)

    def forward(self, x: Any, state: Any, memory: Any, is_padding: Any, keys: Any) -> Any:
        scores = self.score((keys + self.query(state[0])[:, None]).tanh())[..., 0]
        weights = scores.masked_fill(is_padding, -torch.inf).softmax(-1)
        h = self.cell(torch.cat([x, (weights[..., None] * memory).sum(1)], -1), state[0])
        return (h,), (h,)


DECODERS: dict[str, Any] = {"dot": DotDecoder, "luong": LuongDecoder, "bahdanau": BahdanauDecoder}


@dataclass(frozen=True)
class DecoderProblem:
    """A step gives the outputs, and from their gradients those of the inputs and the parameters."""

    decoder: str
    steps: int
    batch: int
    length: int
    hidden: int
    device: str
    dtype: str = "float32"
    #: Whether the forward pass runs under autocast, at the device's default dtype.
    autocast: bool = False

    @property
    def name(self) -> str:
        return f"{self.decoder}-{self.steps}x{self.batch}x{self.length}x{self.hidden}"

    def own(self) -> Step:
        return self.step(recurro.torch.Recurrent, self.dtype)

    def peer(self, dtype: str | None = None) -> Step:
        return self.step(_looped, dtype or self.dtype)

    @cached_property
    def _module(self) -> Any:
        torch.manual_seed(0)
        return DECODERS[self.decoder](self.hidden)

    def step(self, layer_of: Callable[[Any], Callable[..., Any]], dtype: str) -> Step:
        """A step of the layer that `layer_of` makes from the decoder."""
        module = copy.deepcopy(self._module).to(self.device, getattr(torch, dtype))
        layer, generator = layer_of(module), torch.Generator().manual_seed(1)

        def drawn(*shape: int) -> Any:
            return (torch.randn(shape, generator=generator) / 3).to(self.device, getattr(torch, dtype))

        x, memory = drawn(self.steps, self.batch, self.hidden), drawn(self.batch, self.length, self.hidden)
        states = tuple(drawn(self.batch, self.hidden) for _ in range(module.states))
        seeds = [drawn(self.steps, self.batch, width) for width in (self.hidden, self.length)]
        ends = torch.randint(self.length // 2, self.length, (self.batch, 1), generator=generator)
        is_padding = (torch.arange(self.length) > ends).to(self.device)
        leaves = {"x": x, "memory": memory, **{f"state {n}": state for n, state in enumerate(states)}}
        leaves = {name: leaf.requires_grad_() for name, leaf in leaves.items()}
        leaves |= dict(module.named_parameters())

        def step() -> Tensors:
            static = [memory] if self.decoder == "dot" else [memory, is_padding]
            with torch.autocast(self.device, enabled=self.autocast):
                static += [module.key(memory)] if self.decoder == "bahdanau" else []
                ys, _ = layer(x, states, static=static)
            given = [seed.to(y.dtype) for seed, y in zip(seeds, ys, strict=False)]
            gradients = torch.autograd.grad(ys, list(leaves.values()), given)
            results = {f"output {n}": y for n, y in enumerate(ys)}
            results |= {f"gradient of {name}": g for name, g in zip(leaves, gradients, strict=True)}
            return {name: result.detach() for name, result in results.items()}

        return step


def decoder_problems(device: str) -> dict[str, DecoderProblem]:
    """The rows of a suite, whose names end in steps x batch x the memory's length x hidden."""
    problems = (DecoderProblem(decoder, 60, 32, 50, 256, device) for decoder in DECODERS)
    return {f"attention-{problem.name}": problem for problem in problems}


def _looped(cell: Any) -> Callable[..., Any]:
    def layer(x: Any, state: Any, static: Any) -> Any:
        outputs = []
        for x_t in x:
            ys, state = cell(x_t, state, *static)
            outputs.append(ys)
        return tuple(map(torch.stack, zip(*outputs, strict=True))), state

    return layer
