"""A forward and a backward pass of an unedited loop, and the check of one way to run it against another."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from problems.layers import Tensors
from problems.unedited_loops import LoopProblem, Size, tensors
from recurro.bench.agreement import Difference

#: For the norm of a tensor's error, as a share of the tensor's norm.
TOLERANCE = 1e-4
#: A tensor whose norm is less than this share of the largest one's is judged as if it had that share.
_NEGLIGIBLE = 1e-4
#: The inputs that a model with thresholds may try, until rounding moves no spike.
_SPIKING_TRIALS = 6
#: The squared distance of two means, over what chance gives on average: five standard errors.
_FAR = 25.0
#: The factor by which two variances may differ.
_SPREAD = 2.0


class LoopStep:
    """A callable that gives the outputs, and from random gradients of them those of the inputs and weights.

    `wrap` makes what is called from a new copy of the model.
    """

    def __init__(
        self, problem: LoopProblem, size: Size, device: str = "cpu", wrap: Callable[[Any], Any] | None = None
    ) -> None:
        self.problem, self.module, self._device = problem, problem.module(size, device), device
        self._forward = wrap(self.module) if wrap else self.module
        self.feed(size)

    def feed(self, size: Size, seed: int = 1) -> None:
        """Takes other inputs, which may have another length or batch size."""
        self.size, self._inputs = size, self.problem.inputs(size, self._device, seed)
        leaves = {f"input {n}": x for n, x in enumerate(tensors(self._inputs))}
        leaves |= dict(self.module.named_parameters())
        self._leaves = {f"gradient of {name}": x for name, x in leaves.items() if x.requires_grad}
        self._seeds: list[Tensor] = []

    def __call__(self) -> Tensors:
        if self.problem.reset:
            self.problem.reset(self.module)
        outputs = tensors(self._forward(*self._inputs))
        if not self._seeds:
            generator = torch.Generator().manual_seed(2)
            self._seeds = [torch.randn(y.shape, generator=generator).to(y) for y in outputs]
        gradients = torch.autograd.grad(outputs, list(self._leaves.values()), self._seeds)
        named = {f"output {n}": y.detach() for n, y in enumerate(outputs)}
        return named | dict(zip(self._leaves, gradients, strict=True))


def differences(step: LoopStep, right: LoopStep, draws: int = 32) -> list[Difference]:
    """How each of a step's results differs from the right one. Random models are run `draws` times."""
    if step.problem.draws:
        return _in_distribution(_moments(step, draws), _moments(right, draws), draws)
    for seed in range(1, 1 + (_SPIKING_TRIALS if step.problem.spikes else 1)):
        step.feed(step.size, seed)
        right.feed(step.size, seed)
        found = in_value(step(), right())
        if all(difference.ok for difference in found):
            break
    return found


def in_value(got: Tensors, want: Tensors) -> list[Difference]:
    least = _NEGLIGIBLE * max(_norm(x) for x in want.values())
    return _in_form(got, want) or [
        Difference(name, _norm(got[name] - x) / max(_norm(x), least), TOLERANCE) for name, x in want.items()
    ]


def _in_form(got: Tensors, want: Tensors) -> list[Difference]:
    forms = [{name: (tuple(x.shape), x.dtype) for name, x in each.items()} for each in (got, want)]
    return [
        Difference(name, math.inf, 0, f"{forms[0].get(name)} in place of {forms[1].get(name)}")
        for name in forms[0] | forms[1]
        if forms[0].get(name) != forms[1].get(name)
    ]


def _moments(step: LoopStep, draws: int) -> tuple[Tensors, dict[str, float]]:
    """Each result's mean, and the sum of its elements' variances, by Welford's method."""
    means = {name: x.clone() for name, x in step().items()}
    squares = dict.fromkeys(means, 0.0)
    for count in range(2, draws + 1):
        for name, x in step().items():
            squares[name] += _norm(change := x - means[name]) ** 2 * (count - 1) / count
            means[name] += change / count
    return means, {name: total / (draws - 1) for name, total in squares.items()}


def _in_distribution(
    got: tuple[Tensors, dict[str, float]], want: tuple[Tensors, dict[str, float]], draws: int
) -> list[Difference]:
    """Each mean must be as near as chance allows, and the variances alike on average."""
    (means, variances), (right_means, right_variances) = got, want
    if mismatches := _in_form(means, right_means):
        return mismatches
    found, ratios = [], []
    for name, x in right_means.items():
        rounding = (TOLERANCE * _norm(x)) ** 2
        chance = (variances[name] + right_variances[name]) / draws + rounding
        found.append(Difference(f"the mean of {name}", _norm(means[name] - x) ** 2 / chance, _FAR))
        ratios.append(abs(math.log((variances[name] + rounding) / (right_variances[name] + rounding))))
    return [*found, Difference("the variances", math.exp(sum(ratios) / len(ratios)), _SPREAD)]


def _norm(x: Tensor) -> float:
    return float(x.norm())
