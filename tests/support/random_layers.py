"""Seeded random recurrent layers, which between them mix every attribute that ONNX allows."""

import random

from support.layer_oracle import ACTIVATIONS, DEFAULT_ACTIVATIONS, fill_activations
from support.layers import WEIGHTS, Layer, all_outputs, optional_operands

SIZES = (1, 2, 3, 7, 8, 9, 16, 17, 33, 50)
# Exact in float32, which is how ONNX stores an attribute.
PARAMETERS = (0.125, 0.25, 0.375, 0.5, 0.75)


def random_layer(seed):
    rng = random.Random(seed)
    op = ("LSTM", "GRU", "RNN")[seed % 3]
    dtype = rng.choice(["float32", "float32", "float16", "float64"])
    direction = rng.choice([None, "forward", "reverse", "bidirectional", "bidirectional"])
    attributes = {}
    if direction:
        attributes["direction"] = _any_case(rng, direction)
    if rng.random() < 0.4:
        attributes["layout"] = 1
    if rng.random() < 0.3:
        attributes["clip"] = rng.choice(PARAMETERS)
    if op == "LSTM" and rng.random() < 0.3:
        attributes["input_forget"] = 1
    if op == "GRU":
        attributes["linear_before_reset"] = rng.randrange(2)
    if rng.random() < 0.7:
        attributes |= _random_activations(rng, op, 2 if direction == "bidirectional" else 1, dtype)
    optional = _subset(rng, optional_operands(op), 0.6)
    return Layer(
        op,
        input_size=rng.choice(SIZES),
        hidden_size=rng.choice(SIZES),
        attributes=attributes,
        optional=optional,
        outputs=_subset(rng, all_outputs(op), 0.7),
        fed=_subset(rng, [name for name in WEIGHTS if name in ("W", "R", *optional)], rng.choice([0, 0.7])),
        dtype=dtype,
        # Gates with unbounded activations overflow within a few steps unless the weights are small.
        gain=0.5 if attributes.get("activations") else 1.5,
        states_hidden_size=rng.random() < 0.8,
        trailing_empty_names=rng.random() < 0.3,
        seed=seed,
    )


def random_sizes(seed):
    """(steps, batch) for successive runs of one compiled model: two ordinary ones, then a corner."""
    rng = random.Random(f"sizes {seed}")
    ordinary = [(rng.randint(2, 7), rng.choice([2, 3, 5, 9, 13])) for _ in range(2)]
    return [*ordinary, rng.choice([(0, 3), (4, 0), (0, 0), (1, 1), (1, 7), (6, 1)])]


def _subset(rng, names, chance):
    return tuple(name for name in names if rng.random() < chance)


def _any_case(rng, name):
    return rng.choice([str.lower, str.lower, str.upper, str.title])(name)


def _random_activations(rng, op, directions, dtype):
    per_direction = len(DEFAULT_ACTIVATIONS[op])
    longest = 2 if op == "RNN" else per_direction * directions
    # ThresholdedRelu jumps, so a rounding that float16 permits could move its result by a whole step.
    choices = [name for name in ACTIVATIONS if (name, dtype) != ("thresholdedrelu", "float16")]
    listed = [
        (rng.choice(choices), {"alpha": rng.choice(PARAMETERS), "beta": rng.choice(PARAMETERS)})
        for _ in range(rng.choice([longest, rng.randint(0, longest)]))
    ]
    attributes = {"activations": [_any_case(rng, name) for name, _ in listed]}
    filled = fill_activations(listed, per_direction, directions)
    for key in ("alpha", "beta"):
        takers = [(values[key], ACTIVATIONS[name][1][key]) for name, values in filled if _takes(name, key)]
        # A queue may run dry where only defaults are needed. A short list's repeats and a default's
        # width in float64 are left alone, since no specification settles them.
        if len(listed) == len(filled) and dtype != "float64":
            while takers and takers[-1][1] is not None and rng.random() < 0.5:
                takers.pop()
        if takers:
            attributes[f"activation_{key}"] = [value for value, _ in takers]
    return attributes


def _takes(activation, parameter):
    return parameter in ACTIVATIONS[activation][1]
