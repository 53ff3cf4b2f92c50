"""Four cells with matrix states, each as one step and as the chunked form that people write in plain torch.

A step takes tensors of [batch, heads, ...], and a chunk those of [batch, heads, steps, ...]. The states are
a tuple in both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.functional import logsigmoid, normalize

import recurro.torch
from problems.layers import Tensors
from problems.training import Step

Group = tuple[Any, ...]
Cell = Callable[[Group, Group], tuple[Any, Group]]


def read(state: Any, vector: Any) -> Any:
    return torch.einsum("bhk,bhkv->bhv", vector, state)


def outer(key: Any, value: Any) -> Any:
    return key[..., None] * value[..., None, :]


def lower(logs: Any) -> Any:
    """The logarithms of a matrix's lower triangle. Those above it would overflow."""
    return logs + torch.full(logs.shape[-2:], -torch.inf).triu(1)


def mamba2_step(x: Group, states: Group) -> tuple[Any, Group]:
    (q, k, v, g), (state,) = x, states
    state = g.exp()[..., None, None] * state + outer(k, v)
    return read(state, q), (state,)


def mamba2_chunk(x: Group, states: Group) -> tuple[Any, Group]:
    (q, k, v, g), (state,) = x, states
    g = g.cumsum(-1)[..., None]
    y = (q @ k.mT * (g - g.mT).exp()).tril() @ v + q * g.exp() @ state
    return y, (g[:, :, -1:].exp() * state + (k * (g[:, :, -1:] - g).exp()).mT @ v,)


def gla_step(x: Group, states: Group) -> tuple[Any, Group]:
    (q, k, v, g), (state,) = x, states
    state = g.exp()[..., None] * state + outer(k, v)
    return read(state, q), (state,)


def gla_chunk(x: Group, states: Group) -> tuple[Any, Group]:
    """It divides by the running product of the gates, which is quickest, and right only for mild gates."""
    (q, k, v, g), (state,) = x, states
    decay = g.cumsum(-2).exp()
    q, k = q * decay, k / decay
    return (q @ k.mT).tril() @ v + q @ state, (decay[:, :, -1:].mT * (state + k.mT @ v),)


def deltanet_step(x: Group, states: Group) -> tuple[Any, Group]:
    (q, k, v, beta), (state,) = x, states
    state = state + outer(k, beta[..., None] * (v - read(state, k)))
    return read(state, q), (state,)


def deltanet_chunk(x: Group, states: Group) -> tuple[Any, Group]:
    (q, k, v, beta), (state,) = x, states
    beta = beta[..., None]
    u = torch.linalg.solve_triangular(
        beta * (k @ k.mT), beta * (v - k @ state), upper=False, unitriangular=True
    )
    return (q @ k.mT).tril() @ u + q @ state, (state + k.mT @ u,)


def mlstm_step(x: Group, states: Group) -> tuple[Any, Group]:
    (q, k, v, i, f), (memory, norm, old) = x, states
    kept = logsigmoid(f) + old
    top = torch.maximum(kept, i)
    f, k = (kept - top).exp()[..., None], (i - top).exp()[..., None] * k
    memory, norm = f[..., None] * memory + outer(k, v), f * norm + k
    total = torch.maximum((norm * q).sum(-1).abs(), (-top).exp())
    return read(memory, q) / total[..., None], (memory, norm, top)


def mlstm_chunk(x: Group, states: Group) -> tuple[Any, Group]:
    (q, k, v, i, f), (memory, norm, old) = x, states
    f = logsigmoid(f).cumsum(-1)[..., None]
    within, kept = lower(f - f.mT + i[..., None, :]), f + old[..., None, None]
    top = torch.maximum(within.amax(-1, keepdim=True), kept)
    within, kept = (within - top).exp(), (kept - top).exp()
    scores, q = q @ k.mT * within, q * kept
    total = scores.sum(-1, keepdim=True) + q @ norm[..., None]
    y = (scores @ v + q @ memory) / torch.maximum(total.abs(), (-top).exp())
    k, kept = k * within[:, :, -1:].mT, kept[:, :, -1]
    return y, (kept[..., None] * memory + k.mT @ v, kept * norm + k.sum(-2), top[:, :, -1, 0])


CELLS: dict[str, tuple[Cell, Cell]] = {
    "mamba2": (mamba2_step, mamba2_chunk),
    "gla": (gla_step, gla_chunk),
    "deltanet": (deltanet_step, deltanet_chunk),
    "mlstm": (mlstm_step, mlstm_chunk),
}


def in_chunks(cell: Cell, size: int, x: Group, states: Group) -> tuple[Any, Group]:
    ys = []
    for chunk in zip(*(part.movedim(0, 2).split(size, 2) for part in x), strict=True):
        y, states = cell(chunk, states)
        ys.append(y)
    return torch.cat(ys, 2).movedim(2, 0), states


@dataclass(frozen=True)
class MatrixProblem:
    """A step gives y and the last matrix, and from y's gradient those of all the sequences."""

    cell: str
    batch: int
    steps: int
    heads: int
    size: int

    @property
    def name(self) -> str:
        return f"{self.cell}-{self.batch}x{self.steps}x{self.heads}x{self.size}"

    @property
    def flops(self) -> int:
        """Those of the products with the state, which the backward pass has twice as many of."""
        return 3 * 2 * (2 + (self.cell == "deltanet")) * self.batch * self.steps * self.heads * self.size**2

    def own(self, dtype: Any = torch.float32) -> Step:
        return self._step(recurro.torch.Recurrent(CELLS[self.cell][0]), dtype)

    def peer(self, chunk: int, dtype: Any = torch.float32) -> Step:
        return self._step(partial(in_chunks, CELLS[self.cell][1], chunk), dtype)

    def _step(self, layer: Callable[..., Any], dtype: Any) -> Step:
        torch.manual_seed(0)
        items = (self.batch, self.heads)
        q, k, v, seed = (torch.randn(self.steps, *items, self.size) for _ in range(4))
        gate = torch.rand(q.shape if self.cell == "gla" else q.shape[:-1])
        gates = {"deltanet": (gate,), "mlstm": (gate, 3 + torch.randn_like(gate))}.get(
            self.cell, (-gate / 10,)
        )
        x = tuple(part.to(dtype).requires_grad_() for part in (q, normalize(k, dim=-1, out=k), v, *gates))
        ranks, seed = (2, 1, 0) if self.cell == "mlstm" else (2,), seed.to(dtype)
        states = tuple(torch.zeros(*items, *[self.size] * rank, dtype=dtype) for rank in ranks)

        def step() -> Tensors:
            y, (last, *_) = layer(x, states)
            gradients = {f"gradient {n}": g for n, g in enumerate(torch.autograd.grad(y, x, seed))}
            return {"y": y.detach(), "state": last.detach(), **gradients}

        return step
