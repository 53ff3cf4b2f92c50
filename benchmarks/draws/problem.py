"""The seeded weights and inputs of a draw, as torch holds them, and the loop in which a user calls it."""

import copy
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import ml_dtypes
import torch

from draws.draw import Draw
from problems.training import EXAMPLES

MODULES = EXAMPLES | {
    "lstm": torch.nn.LSTM,
    "gru": torch.nn.GRU,
    "gru-classic": torch.nn.GRU,  # only for its weights, since torch has no such cell
    "rnn": torch.nn.RNN,
    "rnn-relu": partial(torch.nn.RNN, nonlinearity="relu"),
    "lstmcell": torch.nn.LSTMCell,
    "grucell": torch.nn.GRUCell,
}

State = Sequence[Any]
#: One call of a layer: from x and the states to y and the next states.
Layer = Callable[[Any, State], tuple[Any, State]]


@dataclass(frozen=True)
class Entrant:
    """A runtime's way to run a draw once. `results` turns what `run` gives into the arrays to check.

    Those are the y of all calls joined along time, then either the last states or all the gradients.
    """

    run: Callable[[], Any]
    results: Callable[[Any], Sequence[Any]]


@dataclass(frozen=True)
class Problem:
    """Weights and inputs are on the CPU, and are already rounded to the draw's dtype."""

    draw: Draw

    @property
    def dtype(self) -> Any:
        """That of the weights and the inputs."""
        return torch.float32 if self.draw.autocast else getattr(torch, self.draw.dtype)

    def module(self, device: str, dtype: Any) -> Any:
        module = copy.deepcopy(self._module).to(device, dtype)
        return module.train(bool(self.draw.training)).requires_grad_(bool(self.draw.training))

    @cached_property
    def xs(self) -> list[Any]:
        """The input of each call, of shape [T, B, inputs]."""
        draw = self.draw
        x = self.random(draw.steps, draw.batch, draw.inputs)
        if draw.use == "varied":
            return [x[: -(-draw.steps * n // 4)] for n in (4, 2, 3)]
        return list(x.split(1)) if draw.use == "stepwise" or draw.interface == "stream" else [x]

    @cached_property
    def state(self) -> list[Any]:
        draw = self.draw
        if draw.interface == "recurrent":
            count = {"lstmcell": 2, "grucell": 1}.get(draw.cell) or self._module.states
            return [self.random(draw.batch, draw.hidden).abs() for _ in range(count)]
        widths = (draw.width, draw.hidden) if draw.cell == "lstm" else (draw.hidden,)
        return [self.random(draw.layers * draw.directions, draw.batch, width) / 4 for width in widths]

    @cached_property
    def lengths(self) -> Any:
        """Those of a packed batch, in no order: from nearly equal to a few long rows among many short."""
        if self.draw.use != "packed":
            return None
        rng = random.Random(str(self.draw))
        skew = 2 ** rng.uniform(-3, 4)
        lengths = [1 + int(self.draw.steps * rng.random() ** skew) for _ in range(self.draw.batch)]
        lengths[rng.randrange(len(lengths))] = self.draw.steps
        return torch.tensor(lengths)

    @cached_property
    def dys(self) -> list[Any]:
        """The gradient of each call's y. It is small, so that sums over all steps stay finite in fp16."""
        draw = self.draw
        scale = (draw.steps * draw.batch) ** -0.25
        return [self.random(len(x), draw.batch, draw.directions * draw.width) * scale for x in self.xs]

    def random(self, *shape: int) -> Any:
        generator = torch.Generator().manual_seed(sum(shape))
        return torch.randn(shape, generator=generator).to(getattr(torch, self.draw.dtype)).to(self.dtype)

    def native(self, tensor: Any) -> Any:
        """The array that a user without torch would pass: NumPy's on the CPU."""
        if self.draw.device != "cpu":
            return tensor.to(self.draw.device)
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.numpy()

    def looped(self, layer: Layer, xs: Sequence[Any], first: State) -> Callable[[], tuple[list[Any], State]]:
        """Calls the layer on each x. Calls of varied lengths start afresh, and others pass the state on."""
        carries = self.draw.use != "varied"

        def run() -> tuple[list[Any], State]:
            ys, state = [], first
            for x in xs:
                y, state = layer(x, state if carries else first)
                ys.append(y)
            return ys, state

        return run

    @cached_property
    def _module(self) -> Any:
        draw = self.draw
        torch.manual_seed(0)
        options = {"num_layers": draw.layers, "bidirectional": draw.directions == 2}
        options |= {"proj_size": draw.projection} if draw.projection else {}
        options |= {"batch_first": bool(draw.batch_first)}
        module = MODULES[draw.cell](
            draw.inputs, draw.hidden, **{} if draw.interface == "recurrent" else options
        )
        return module.to(getattr(torch, draw.dtype))


def as_tensor(array: Any) -> Any:
    """Any runtime's result as a tensor of torch's."""
    if torch.is_tensor(array):
        return array.detach()
    return torch.from_numpy(array.astype("float64")) if hasattr(array, "astype") else torch.from_dlpack(array)


def joined(ys: Sequence[Any]) -> Any:
    return torch.cat([as_tensor(y) for y in ys])


def inferred(result: tuple[Sequence[Any], State]) -> list[Any]:
    """The arrays to check, from what `Problem.looped` gives."""
    return [joined(result[0]), *result[1]]
