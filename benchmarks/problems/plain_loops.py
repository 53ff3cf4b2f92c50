"""Models that hold a loop over time in `forward`, each written in another of the usual ways."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import OneHotCategoricalStraightThrough


class StackedList(nn.Module):
    """An LSTM cell whose outputs are collected in a list."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(width, width)

    def forward(self, x: Tensor) -> Any:
        h = c = x.new_zeros(x.shape[1], self.cell.hidden_size)
        outputs = []
        for x_t in x:
            h, c = self.cell(x_t, (h, c))
            outputs.append(h)
        return torch.stack(outputs), (h, c)


class IndexedWrites(nn.Module):
    """A leaky rate network, as neuroscientists write it: batch first, into a tensor that was made before."""

    def __init__(self, width: int, rate: float = 0.2) -> None:
        super().__init__()
        self.from_x, self.from_h = nn.Linear(width // 4, width), nn.Linear(width, width)
        self.rate = rate

    def forward(self, x: Tensor) -> Any:
        batch, steps, _ = x.shape
        h = x.new_zeros(batch, self.from_h.in_features)
        out = x.new_zeros(steps, *h.shape)
        for t in range(steps):
            h = (1 - self.rate) * h + self.rate * torch.tanh(self.from_x(x[:, t]) + self.from_h(h))
            out[t] = h
        return out


class TwoCells(nn.Module):
    """An LSTM cell, a GRU cell and a head, all in one loop."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lower, self.upper = nn.LSTMCell(width // 4, width), nn.GRUCell(width, width)
        self.head = nn.Linear(width, 3)

    def forward(self, x: Tensor) -> Any:
        h, c, top = (x.new_zeros(x.shape[0], self.upper.hidden_size) for _ in range(3))
        outputs = []
        for x_t in x.unbind(1):
            h, c = self.lower(x_t, (h, c))
            top = self.upper(h, top)
            outputs.append(self.head(top))
        return torch.stack(outputs, dim=1)


class ResetMasks(nn.Module):
    """nn.LSTM a step at a time, with a state that is cleared where an episode has ended."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width)

    def forward(self, x: Tensor, done: Tensor, state: tuple[Tensor, Tensor]) -> Any:
        outputs = []
        for x_t, done_t in zip(x, done, strict=True):
            keep = (1.0 - done_t).view(1, -1, 1)
            y, state = self.lstm(x_t.unsqueeze(0), (keep * state[0], keep * state[1]))
            outputs += [y]
        return torch.cat(outputs), state


class FedBack(nn.Module):
    """A forecaster that reads its own last prediction beside what is known of each step."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell, self.head = nn.GRUCell(4 + width // 4, width), nn.Linear(width, 4)

    def forward(self, known: Tensor, y: Tensor, h: Tensor) -> Any:
        predictions = []
        for t in range(len(known)):
            h = self.cell(torch.cat([y, known[t]], dim=-1), h)
            y = self.head(h)
            predictions.append(y)
        return torch.stack(predictions)


class NoFirstState(nn.Module):
    """A minimal gated unit, whose first step has no state and so skips the recurrent products."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_x = nn.Linear(width, 2 * width)
        self.to_gate, self.to_candidate = (nn.Linear(width, width, bias=False) for _ in range(2))

    def forward(self, x: Tensor) -> Any:
        h, outputs = None, []
        for t in range(x.size(0)):
            gate, candidate = self.from_x(x[t]).chunk(2, dim=-1)
            if h is None:
                h = gate.sigmoid() * candidate.tanh()
            else:
                gate = torch.sigmoid(gate + self.to_gate(h))
                h = (1 - gate) * h + gate * torch.tanh(candidate + self.to_candidate(gate * h))
            outputs.append(h.unsqueeze(0))
        return torch.cat(outputs)


class DreamerLatent(nn.Module):
    """Dreamer's world model as it observes: a recurrent state, and categorical latents that are sampled."""

    ACTIONS = 6

    def __init__(self, width: int) -> None:
        super().__init__()
        self.classes = max(width // 16, 2)
        latent = self.classes**2

        def hidden(inputs: int) -> list[nn.Module]:
            return [nn.Linear(inputs, width), nn.LayerNorm(width), nn.SiLU()]

        self.entry = nn.Sequential(*hidden(latent + self.ACTIONS))
        self.cell = nn.GRUCell(width, width)
        self.prior = nn.Sequential(*hidden(width), nn.Linear(width, latent))
        self.posterior = nn.Sequential(*hidden(2 * width), nn.Linear(width, latent))

    def forward(self, embeddings: Tensor, actions: Tensor, is_first: Tensor) -> Any:
        batch, steps, width = embeddings.shape
        h, z = embeddings.new_zeros(batch, width), embeddings.new_zeros(batch, self.classes**2)
        history = []
        for t in range(steps):
            h, z, prior, posterior = self.observe(h, z, embeddings[:, t], actions[:, t], is_first[:, t])
            history.append((h, z, prior, posterior))
        return [torch.stack(values, dim=1) for values in zip(*history, strict=True)]

    def observe(self, h: Tensor, z: Tensor, embedding: Tensor, action: Tensor, is_first: Tensor) -> Any:
        keep = 1.0 - is_first[:, None]
        h = self.cell(self.entry(torch.cat([z, action], dim=-1) * keep), h * keep)
        logits = self.posterior(torch.cat([h, embedding], dim=-1))
        chances = 0.99 * logits.unflatten(-1, (self.classes, self.classes)).softmax(-1) + 0.01 / self.classes
        z = OneHotCategoricalStraightThrough(probs=chances, validate_args=False).rsample()
        return h, z.flatten(1), self.prior(h), logits


class LinearRecurrentUnit(nn.Module):
    """The LRU, with a complex diagonal state."""

    def __init__(self, width: int) -> None:
        super().__init__()
        radius = torch.empty(width).uniform_(0.9, 0.999)
        self.nu_log = nn.Parameter(torch.log(-torch.log(radius)))
        self.theta_log = nn.Parameter(torch.log(torch.empty(width).uniform_(0.01, math.pi / 10)))
        self.gamma_log = nn.Parameter(torch.log(torch.sqrt(1 - radius**2)))
        self.b_re, self.b_im, self.c_re, self.c_im = (
            nn.Parameter(torch.randn(width, width) / math.sqrt(2 * width)) for _ in range(4)
        )
        self.d = nn.Parameter(torch.randn(width))

    def matrices(self) -> tuple[Tensor, Tensor, Tensor]:
        decay = torch.exp(torch.complex(-self.nu_log.exp(), self.theta_log.exp()))
        b = torch.complex(self.b_re, self.b_im) * self.gamma_log.exp()
        return decay, b, torch.complex(self.c_re, self.c_im)

    def forward(self, x: Tensor) -> Any:
        decay, b, c = self.matrices()
        h = torch.zeros(x.shape[1], len(decay), dtype=decay.dtype, device=x.device)
        outputs = []
        for x_t in x:
            h = decay * h + x_t.to(b.dtype) @ b
            outputs.append((h @ c).real + self.d * x_t)
        return torch.stack(outputs)
