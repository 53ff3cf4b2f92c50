"""The table of models whose `forward` holds the loop over time, with their inputs and sizes.

problem = PROBLEMS["snntorch-leaky"]
module, inputs = problem.module(TINY), problem.inputs(TINY)
outputs = problem.outputs(torch.compile(module, backend="recurro"), inputs)
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from problems import package_loops as packages
from problems import plain_loops as plain

Inputs = tuple[Any, ...]


class Size(NamedTuple):
    steps: int
    batch: int
    #: The size of the state, from which a model takes its other sizes.
    width: int


TINY = Size(steps=9, batch=3, width=16)


@dataclass(frozen=True)
class LoopProblem:
    """A model in training mode. Its weights and inputs are seeded, and are the same on every device."""

    build: Callable[[int], Any]
    #: Draws the inputs from torch's generator, given the steps, the batch size and the width.
    feed: Callable[[int, int, int], Inputs]
    #: A size that the model's users have.
    size: Size
    #: The package that the model needs, by the name under which it is imported.
    package: str | None = None
    #: Whether the model draws random numbers.
    draws: bool = False
    #: Whether it has thresholds, at which a difference in the last bit can change a whole row.
    spikes: bool = False
    #: What its users call before each batch, outside the model.
    reset: Callable[[Any], None] | None = None

    @property
    def is_installed(self) -> bool:
        return self.package is None or find_spec(self.package) is not None

    def module(self, size: Size, device: str = "cpu") -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            module = self.build(size.width)
        for weight in module.parameters() if self.spikes else ():
            weight.detach().copy_(_coarse(weight.detach(), 12))
        return module.to(device).train()

    def inputs(self, size: Size, device: str = "cpu", seed: int = 1) -> Inputs:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            return tuple(_moved(x, device) for x in self.feed(*size))

    def outputs(self, module: Any, inputs: Inputs) -> list[Tensor]:
        """Calls the module, which may have been compiled."""
        if self.reset:
            self.reset(getattr(module, "_orig_mod", module))
        return tensors(module(*inputs))


def tensors(value: Any) -> list[Tensor]:
    """The tensors in nested tuples, lists and dicts."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def _moved(value: Any, device: str) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to(device).requires_grad_(value.requires_grad)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_moved(part, device) for part in value)
    return value


def _coarse(x: Tensor, bits: int) -> Tensor:
    """With so few bits after the point, sums of products are exact in any order, and move no spike."""
    return (x * 2**bits).round() / 2**bits


def _features(*shape: int) -> Tensor:
    """What an earlier layer would give, and so needs a gradient."""
    return torch.randn(shape, requires_grad=True)


def _events(chance: float, *shape: int) -> Tensor:
    return (torch.rand(shape) < chance).float()


def _episode_starts(steps: int, batch: int) -> Tensor:
    """About two for each row, and always one in the middle."""
    starts = _events(2 / steps, steps, batch)
    starts[steps // 2, 0] = 1
    return starts


def _lstm_state(batch: int, width: int) -> tuple[Tensor, Tensor]:
    return torch.randn(1, batch, width).tanh(), torch.randn(1, batch, width)


def _steps_first(steps: int, batch: int, width: int) -> Inputs:
    return (_features(steps, batch, width),)


def _batch_first(steps: int, batch: int, width: int) -> Inputs:
    return (torch.randn(batch, steps, width // 4),)


def _rollout(steps: int, batch: int, width: int) -> Inputs:
    return _features(steps, batch, width), _episode_starts(steps, batch), _lstm_state(batch, width)


def _forecast(steps: int, batch: int, width: int) -> Inputs:
    return torch.randn(steps, batch, width // 4), torch.randn(batch, 4), _features(batch, width)


def _replay(steps: int, batch: int, width: int) -> Inputs:
    actions = torch.randn(batch, steps, plain.DreamerLatent.ACTIONS)
    return _features(batch, steps, width), actions, _episode_starts(steps, batch).T.contiguous()


def _image(steps: int, batch: int, width: int) -> Inputs:
    return _coarse(torch.rand(batch, packages.channels(width)), 6), steps


def _spike_trains(steps: int, batch: int, width: int) -> Inputs:
    return (_events(0.3, steps, batch, packages.channels(width)),)


def _sensors(steps: int, batch: int, width: int) -> Inputs:
    return (torch.randn(batch, steps, packages.SENSORS),)


def _utterances(steps: int, batch: int, width: int) -> Inputs:
    symbols = 4 + width // 16
    lengths = torch.linspace(symbols, symbols // 2, batch).int()
    return _features(batch, symbols, width // 2), torch.randn(batch, packages.MELS, steps), lengths


def _minibatch(steps: int, batch: int, width: int) -> Inputs:
    observations = torch.randn(batch * steps, packages.OBSERVATIONS)
    actions = torch.randint(packages.ACTIONS, (batch * steps,))
    states = packages.policy_states(_lstm_state(batch, width), _lstm_state(batch, width))
    return observations, actions, states, _episode_starts(steps, batch).T.flatten()


def _tokens(steps: int, batch: int, width: int) -> Inputs:
    return (torch.randint(packages.VOCABULARY, (batch, steps)),)


def jelly(step_mode: str) -> LoopProblem:
    build = partial(packages.JellyNetwork, step_mode=step_mode)
    size = Size(100, 64, 128)
    return LoopProblem(build, _spike_trains, size, "spikingjelly", spikes=True, reset=packages.reset_jelly)


PROBLEMS = {
    "stacked-list": LoopProblem(plain.StackedList, _steps_first, Size(100, 16, 128)),
    "indexed-writes": LoopProblem(plain.IndexedWrites, _batch_first, Size(100, 16, 64)),
    "two-cells": LoopProblem(plain.TwoCells, _batch_first, Size(100, 16, 64)),
    "reset-masks": LoopProblem(plain.ResetMasks, _rollout, Size(128, 8, 128)),
    "fed-back": LoopProblem(plain.FedBack, _forecast, Size(48, 32, 64)),
    "no-first-state": LoopProblem(plain.NoFirstState, _steps_first, Size(100, 16, 128)),
    "dreamer-latent": LoopProblem(plain.DreamerLatent, _replay, Size(64, 16, 512), draws=True),
    "lru": LoopProblem(plain.LinearRecurrentUnit, _steps_first, Size(256, 8, 128)),
    "snntorch-leaky": LoopProblem(
        packages.LeakyNetwork, _image, Size(25, 128, 1000), "snntorch", spikes=True
    ),
    "snntorch-rleaky": LoopProblem(
        packages.RLeakyNetwork, _spike_trains, Size(100, 32, 128), "snntorch", spikes=True
    ),
    "snntorch-synaptic": LoopProblem(
        packages.SynapticNetwork, _spike_trains, Size(100, 32, 200), "snntorch", spikes=True
    ),
    "spikingjelly-lif": jelly("s"),
    "norse-lif": LoopProblem(packages.NorseNetwork, _spike_trains, Size(100, 32, 100), "norse", spikes=True),
    "ncps-cfc": LoopProblem(packages.closed_form, _sensors, Size(100, 32, 64), "ncps"),
    "ncps-ltc": LoopProblem(packages.liquid, _sensors, Size(32, 16, 32), "ncps"),
    "tacotron2": LoopProblem(
        packages.tacotron_decoder, _utterances, Size(64, 8, 1024), "torchaudio", draws=True
    ),
    "sb3-policy": LoopProblem(packages.PolicyEvaluation, _minibatch, Size(128, 8, 256), "sb3_contrib"),
    "mamba": LoopProblem(packages.mamba, _tokens, Size(128, 2, 256), "transformers"),
}
