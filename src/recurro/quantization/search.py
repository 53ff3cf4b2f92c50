"""Chooses what stays in float, so that the error is within a bound and as many weights as can be are not."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from recurro.quantization.products import LAYERS, WeightedNode
from recurro.quantization.writing import Level, Levels

#: The error of the model in which the products are at these levels, and all others in float.
Measure = Callable[[Levels], float]
#: The error that each product causes alone, at each level that is open to it.
Costs = Mapping[WeightedNode, Mapping[Level, float]]

#: A recurrence waits for its weights in every step, so small ones gain it more than they gain other layers.
_RECURRENT_WORTH = 4


@dataclass(frozen=True, order=True)
class _Step:
    """Takes a product from the level below to this one. The cheapest step sorts first."""

    price: float
    level: Level
    product: WeightedNode = field(compare=False)


def costs_of(highest: Levels, measure: Measure) -> Costs:
    return {
        product: {level: measure({product: level}) for level in Level if Level.FLOAT < level <= top}
        for product, top in highest.items()
    }


def chosen_levels(costs: Costs, measure: Measure, max_error: float) -> Levels:
    """Gives up the dearest steps until the error is met, and then takes back each one that still fits."""
    steps = sorted(step for product in costs for step in _steps(product, costs[product]))
    levels = {product: max(own) for product, own in costs.items()}
    dropped = []
    while steps and measure(levels) > max_error:
        dropped.append(steps.pop())
        levels[dropped[-1].product] = Level(dropped[-1].level - 1)
    for step in reversed(dropped[:-1]):
        tried = levels | {step.product: step.level}
        if levels[step.product] == step.level - 1 and measure(tried) <= max_error:
            levels = tried
    return levels


def _steps(product: WeightedNode, costs: Mapping[Level, float]) -> list[_Step]:
    """Independent errors add as their squares. A price is what a step adds to that sum, for each weight."""
    steps, before, price = [], 0.0, 0.0
    worth = product.weights.size * (_RECURRENT_WORTH if product.op in LAYERS else 1)
    for level, error in costs.items():
        price = max(price, (error * error - before) / worth)
        steps.append(_Step(price, level, product))
        before = error * error
    return steps
