"""Reads the activation attributes of a recurrent layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from recurro.errors import ModelError
from recurro.ops.array import where
from recurro.ops.builder import Tensor, pointwise
from recurro.ops.composites import activations as a
from recurro.ops.composites.recurrent.cells import Function

#: Each function, and the default of each parameter that it takes; None where it has no default.
_ACTIVATIONS: Mapping[str, tuple[Callable[..., Tensor], Mapping[str, float | None]]] = {
    "relu": (a.relu, {}),
    "tanh": (lambda x: pointwise("tanh", x), {}),
    "sigmoid": (lambda x: pointwise("sigmoid", x), {}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": None, "beta": None}),
    "leakyrelu": (a.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (a.thresholded_relu, {"alpha": 1.0}),
    "scaledtanh": (lambda x, alpha, beta: alpha * pointwise("tanh", beta * x), {"alpha": None, "beta": None}),
    "hardsigmoid": (a.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (a.elu, {"alpha": 1.0}),
    "softsign": (a.softsign, {}),
    "softplus": (a.softplus, {}),
}


@dataclass(frozen=True)
class _Activation:
    function: Callable[..., Tensor]
    parameters: Mapping[str, float]

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x, **self.parameters)


def gate_functions(
    names: Sequence[str],
    defaults: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
    groups: int,
) -> list[Function]:
    """Gives the activation that takes the place of each of `defaults`, as a function on [groups, batch,
    hidden].

    The last name fills a short list, and a list no longer than one direction's serves both. `alphas` and
    `betas` are queues, from which only the activations that have such a parameter take.
    """
    listed, count = list(names or defaults), len(defaults)
    if len(listed) > count * groups:
        raise ModelError(f"activations: expected at most {count * groups} names, got {len(listed)}")
    length = count if len(listed) <= count else count * groups
    listed = (listed + listed[-1:] * (length - len(listed))) * (count * groups // length)
    queues = {"alpha": iter(alphas), "beta": iter(betas)}

    def bind(name: str) -> _Activation:
        if name.lower() not in _ACTIVATIONS:
            raise ModelError(f"unknown activation {name!r}; expected one of {', '.join(_ACTIVATIONS)}")
        function, takes = _ACTIVATIONS[name.lower()]
        parameters = {}
        for key, default in takes.items():
            value = next(queues[key], default)
            if value is None:
                raise ModelError(f"the activation {name} needs a value in activation_{key}")
            parameters[key] = value
        return _Activation(function, parameters)

    bound = [bind(name) for name in listed]
    return [_by_direction(bound[n], bound[n - count]) for n in range(count)]


def _by_direction(first: _Activation, last: _Activation) -> Function:
    if first == last:
        return first
    return lambda x: where(x.builder.constant([[[True]], [[False]]]), first(x), last(x))
