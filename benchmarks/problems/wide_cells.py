"""Cells with heads and matrix states: each one's step, its inputs, and a pass or both of it.

Sequences have the batch first, as flash-linear-attention wants them.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import logsigmoid, normalize, softplus

import recurro.torch
from problems.layers import Tensors
from problems.matrix_cells import Group, deltanet_step, gla_step, mamba2_step
from problems.training import Step

Layer = Callable[[Group, Group, Group], Any]


def scan_step(x: Group, states: Group) -> tuple[Any, Group]:
    (value, g), (h,) = x, states
    h = g.exp() * h + value
    return h, (h,)


def gated_deltanet_step(x: Group, states: Group) -> tuple[Any, Group]:
    (q, k, v, g, beta), (state,) = x, states
    return deltanet_step((q, k, v, beta), (g.exp()[..., None, None] * state,))


def lstm_step(x: Group, states: Group, weights: Any) -> tuple[Any, Group]:
    (gates,), (h, c) = x, states
    i, f, g, o = (gates + torch.einsum("bhk,hkg->bhg", h, weights)).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    h = o.sigmoid() * c.tanh()
    return h, (h, c)


def mamba_step(x: Group, states: Group, rates: Any) -> tuple[Any, Group]:
    (value, delta, into, out), (state,) = x, states
    state = (delta[..., None] * rates).exp() * state + (delta * value)[..., None] * into[:, None]
    return (state * out[:, None]).sum(-1), (state,)


class WideCell(NamedTuple):
    """A step, the names of its sequences, and where flash-linear-attention has the same recurrence."""

    step: Callable[..., tuple[Any, Group]]
    sequences: tuple[str, ...]
    peers: tuple[str, ...] = ()
    dtype: str = "bfloat16"


CELLS = {
    "scan": WideCell(scan_step, ("v", "g"), ("hgrn.chunk.chunk_hgrn", "hgrn.fused_recurrent_hgrn")),
    "gla": WideCell(gla_step, ("q", "k", "v", "g"), ("gla.chunk_gla",)),
    "mamba2": WideCell(mamba2_step, ("q", "k", "v", "head g"), ("simple_gla.chunk_simple_gla",)),
    "deltanet": WideCell(deltanet_step, ("q", "k", "v", "beta"), ("delta_rule.chunk_delta_rule",)),
    "gated-deltanet": WideCell(
        gated_deltanet_step, ("q", "k", "v", "head g", "beta"), ("gated_delta_rule.chunk_gated_delta_rule",)
    ),
    "lstm": WideCell(lstm_step, ("gates",)),
    "mamba": WideCell(mamba_step, ("x", "delta", "B", "C"), dtype="float32"),
}


def looped(step: Callable[..., tuple[Any, Group]], x: Group, states: Group, static: Group) -> Any:
    ys = []
    for now in zip(*(part.unbind(1) for part in x), strict=True):
        y, states = step(now, states, *static)
        ys.append(y)
    return torch.stack(ys, 1)


@dataclass(frozen=True)
class WideProblem:
    """A step gives y, and if it `trains`, the gradients of the sequences and the weights from that of y.

    Mamba's `heads` are its channels, and its `size` is the number of states of each.
    """

    cell: str
    batch: int
    steps: int
    heads: int
    size: int
    trains: bool
    device: str = "cuda"

    @property
    def name(self) -> str:
        sizes = f"{self.batch}x{self.steps}x{self.heads}x{self.size}"
        return f"{self.cell}-{sizes}-{'training' if self.trains else 'forward'}"

    @property
    def dtype(self) -> str:
        return CELLS[self.cell].dtype if self.device == "cuda" else "float32"

    def own(self) -> Step:
        layer = recurro.torch.Recurrent(CELLS[self.cell].step, batch_first=True)
        return self._step(lambda x, states, static: layer(x, states, static=static)[0], self.dtype)

    def loop(self, dtype: str | None = None) -> Step:
        return self._step(partial(looped, CELLS[self.cell].step), dtype or self.dtype)

    def peers(self) -> dict[str, Step]:
        """The functions of flash-linear-attention that compute the cell, by name."""
        return {x.split(".")[-1]: self._step(self._peer(x), self.dtype) for x in CELLS[self.cell].peers}

    def _peer(self, path: str) -> Layer:
        module, _, name = f"fla.ops.{path}".rpartition(".")
        function = getattr(importlib.import_module(module), name)
        if self.cell == "scan":
            return lambda x, *_: function(*(part.flatten(2) for part in x))[0].view_as(x[0])
        return lambda x, *_: function(*x, scale=1.0)[0]

    def _step(self, layer: Layer, dtype: str) -> Step:
        generator = torch.Generator(self.device).manual_seed(0)
        normal = partial(torch.randn, generator=generator, device=self.device)
        batch, steps, heads, size = shape = self.batch, self.steps, self.heads, self.size
        draws = {
            "q": lambda: normalize(normal(shape), dim=-1),
            "k": lambda: normalize(normal(shape), dim=-1),
            "v": lambda: normal(shape),
            "g": lambda: logsigmoid(normal(shape)) / 16,
            "head g": lambda: logsigmoid(normal(shape[:3])) / 16,
            "beta": lambda: normal(shape[:3]).sigmoid(),
            "gates": lambda: normal(batch, steps, heads, 4 * size),
            "weights": lambda: normal(heads, size, 4 * size) / size**0.5,
            "x": lambda: normal(shape[:3]),
            "delta": lambda: softplus(normal(shape[:3]) - 3),
            "B": lambda: normal(batch, steps, size),
            "C": lambda: normal(batch, steps, size),
            "rates": lambda: -normal(heads, size).exp(),
        }

        def drawn(name: str) -> Any:
            return draws[name]().to(getattr(torch, self.dtype)).to(getattr(torch, dtype))

        sequences, static = CELLS[self.cell].sequences, {"lstm": ["weights"], "mamba": ["rates"]}
        leaves = {x: drawn(x).requires_grad_(self.trains) for x in (*sequences, *static.get(self.cell, []))}
        seed, given = drawn("x" if self.cell == "mamba" else "v"), tuple(leaves.values())
        state = seed.new_zeros(batch, heads, *[size] * (1 + ("k" in sequences)))
        states = (state,) * (1 + (self.cell == "lstm"))

        def step() -> Tensors:
            y = layer(given[: len(sequences)], states, given[len(sequences) :])
            gradients = zip(leaves, torch.autograd.grad(y, given, seed), strict=True) if self.trains else ()
            return {"y": y.detach(), **{f"gradient of {name}": g for name, g in gradients}}

        return step
