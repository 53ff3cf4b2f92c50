"""One row of the convolutional cells' suite: a seeded cell, compiled and in a loop, and a call of each."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

import recurro.torch
from problems.layers import Tensors
from problems.training import Step, looped

Convolution = Callable[[int, int], nn.Module]


class ConvGRU(nn.Module):
    states = 1

    def __init__(self, convolution: Convolution, inputs: int, hidden: int) -> None:
        super().__init__()
        self.gates, self.new = convolution(inputs + hidden, 2 * hidden), convolution(inputs + hidden, hidden)

    def forward(self, x: Tensor, state: tuple[Tensor]) -> tuple[Tensor, tuple[Tensor]]:
        (h,) = state
        r, z = self.gates(torch.cat([x, h], 1)).sigmoid().chunk(2, 1)
        h = (1 - z) * h + z * self.new(torch.cat([x, r * h], 1)).tanh()
        return h, (h,)


class ConvLSTM(nn.Module):
    states = 2

    def __init__(self, convolution: Convolution, inputs: int, hidden: int) -> None:
        super().__init__()
        self.gates = convolution(inputs + hidden, 4 * hidden)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        h, c = state
        i, f, g, o = self.gates(torch.cat([x, h], 1)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h, (h, c)


CELLS: dict[str, Any] = {"gru": ConvGRU, "lstm": ConvLSTM}
_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class ConvProblem:
    """`precision` is "float16" or "bfloat16" for a cell of that dtype, "autocast" for a float32 cell under
    autocast, or for one at torch's defaults "tf32" on a GPU and "float32" on a CPU.
    """

    cell: str
    trains: bool
    precision: str
    batch: int
    inputs: int
    hidden: int
    space: tuple[int, ...]
    taps: int = 3
    dilation: int = 1
    groups: int = 1
    steps: int = 10
    device: str = "cuda"

    @property
    def name(self) -> str:
        sizes = "x".join(map(str, (self.batch, self.inputs, self.hidden, *self.space)))
        options = (
            f"k{self.taps}"
            + f"d{self.dilation}" * (self.dilation > 1)
            + f"g{self.groups}" * (self.groups > 1)
        )
        return f"{'train' if self.trains else 'run'}-{self.cell}-{self.precision}-{sizes}-{options}"

    def own(self) -> Step:
        module = copy.deepcopy(self._module).to(self.device)
        return self._step(recurro.torch.Recurrent(module), module)

    def peer(self, dtype: str | None = None) -> Step:
        """The cell in a loop, in its own dtype unless one is given."""
        module = copy.deepcopy(self._module).to(self.device, dtype and getattr(torch, dtype))
        return self._step(partial(looped, module), module)

    @cached_property
    def _module(self) -> Any:
        torch.manual_seed(0)
        kind, padding = {1: nn.Conv1d, 2: nn.Conv2d}[len(self.space)], self.dilation * (self.taps // 2)
        convolution = partial(
            kind, kernel_size=self.taps, padding=padding, dilation=self.dilation, groups=self.groups
        )
        return CELLS[self.cell](convolution, self.inputs, self.hidden).to(
            _DTYPES.get(self.precision, torch.float32)
        )

    def _step(self, layer: Callable[..., Any], module: Any) -> Step:
        generator, like = torch.Generator(self.device).manual_seed(1), next(module.parameters())

        def drawn(*shape: int, scale: float = 1) -> Any:
            values = torch.randn(*shape, *self.space, generator=generator, device=self.device) * scale
            return values.to(next(self._module.parameters()).dtype).to(like.dtype)

        x = drawn(self.steps, self.batch, self.inputs).requires_grad_(self.trains)
        state = tuple(drawn(self.batch, self.hidden, scale=0.5) for _ in range(module.states))
        seed, leaves = (
            drawn(self.steps, self.batch, self.hidden, scale=0.1),
            {"x": x, **dict(module.named_parameters())},
        )

        def step() -> Tensors:
            autocast = torch.autocast(self.device, enabled=self.precision == "autocast")
            with autocast, torch.set_grad_enabled(self.trains):
                y, _ = layer(x, state)
            gradients = torch.autograd.grad(y, list(leaves.values()), seed.to(y.dtype)) if self.trains else ()
            return {"y": y.detach(), **dict(zip(leaves, gradients, strict=False))}

        return step
