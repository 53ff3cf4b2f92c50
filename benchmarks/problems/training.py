"""One row of the GPU's training suite: a seeded layer, its peer, and a forward and backward pass of each."""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

import recurro.torch
from problems.layers import Tensors

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import cells

LAYERS = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}
EXAMPLES = {name.removesuffix(" LSTM").lower().replace("-", ""): cell for name, cell in cells.CELLS.items()}
looped = cells.looped

Step = Callable[[], Tensors]


@dataclass(frozen=True)
class TrainingProblem:
    """A step gives y, the last states, and from y's gradient those of x, the states and the parameters."""

    cell: str
    steps: int
    batch: int
    hidden: int
    dtype: str

    @property
    def name(self) -> str:
        return f"{self.cell}-{self.steps}x{self.batch}x{self.hidden}"

    def own(self) -> Step:
        module = self._copy(self.dtype)
        layer = recurro.torch.replace(module) if self.cell in LAYERS else recurro.torch.Recurrent(module)
        return self._step(layer, module, self.dtype)

    def peer(self, dtype: str | None = None) -> Step:
        """torch's own layer, which calls cuDNN, or else the cell in a loop."""
        module = self._copy(dtype or self.dtype)
        layer = module if self.cell in LAYERS else partial(looped, module)
        return self._step(layer, module, dtype or self.dtype)

    @cached_property
    def _module(self) -> Any:
        torch.manual_seed(0)
        return (LAYERS | EXAMPLES)[self.cell](self.hidden, self.hidden).to(getattr(torch, self.dtype))

    def _copy(self, dtype: str) -> Any:
        return copy.deepcopy(self._module).to("cuda", getattr(torch, dtype))

    def _step(self, layer: Callable[..., Any], module: Any, dtype: str) -> Step:
        generator, shape = torch.Generator("cuda").manual_seed(1), (self.steps, self.batch, self.hidden)

        def drawn(draw: Callable[..., Any], shape: tuple[int, ...], scale: float = 1) -> Any:
            values = draw(shape, generator=generator, device="cuda") * scale
            return values.to(getattr(torch, self.dtype)).to(getattr(torch, dtype))

        # The seed is small, so that sums over all steps and rows stay finite in fp16.
        x, seed = drawn(torch.randn, shape), drawn(torch.randn, shape, (self.steps * self.batch) ** -0.25)
        count = {"lstm": 2, "gru": 1}.get(self.cell) or module.states
        states = tuple(drawn(torch.rand, (1,) * (self.cell in LAYERS) + shape[1:]) for _ in range(count))
        leaves = {"x": x, **{f"state {n}": state for n, state in enumerate(states)}}
        leaves = {name: leaf.requires_grad_() for name, leaf in leaves.items()}
        leaves |= dict(module.named_parameters())

        def step() -> Tensors:
            y, last = layer(x, states[0] if self.cell == "gru" else states)
            gradients = torch.autograd.grad(y, list(leaves.values()), seed)
            results = {"y": y, "last h": last if self.cell == "gru" else last[0]}
            results |= {f"gradient of {name}": g for name, g in zip(leaves, gradients, strict=True)}
            return {name: result.detach() for name, result in results.items()}

        return step
