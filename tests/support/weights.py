"""Models and counts for the tests of shared weights."""

import numpy as np

from support.graphs import parse_model

#: Steps and rows, which between them give every kind of tile.
SHAPES = [(30, 1), (100, 1), (1, 1), (4, 2), (1, 64), (3, 200), (9, 17)]


def weight(*shape, seed=0):
    return np.random.default_rng(seed).normal(scale=0.03, size=shape).astype(np.float32)


def sequence(steps, rows, size):
    return {"x": 10 * weight(steps, rows, size, seed=1)}


def layer(op, size, **attributes):
    shape = (1 + ("direction" in attributes), size * (4 if op == "LSTM" else 3), size)
    given = ", ".join(
        f"{name} = {x!r}".replace("'", '"') for name, x in {"hidden_size": size, **attributes}.items()
    )
    text = f"g (float[T, B, I] x) => (float[T, D, B, H] y) {{ y = {op} <{given}> (x, w, r) }}"
    model = parse_model(text, {"w": weight(*shape, seed=2), "r": weight(*shape, seed=3)})
    model.graph.input[0].type.tensor_type.ClearField("shape")  # So that new sizes get new variants.
    return model


def held_bytes(model):
    """The bytes of the distinct packed weights that the model's variants use."""
    return sum(array.nbytes for array in model.core.store.engines.weights._arrays.values())
