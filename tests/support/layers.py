"""One ONNX RNN, LSTM or GRU node as a model, with seeded feeds and the right outputs.

layer = Layer("GRU", hidden_size=20, attributes={"direction": "reverse"}, optional=("B", "initial_h"))
feeds = layer.feeds(steps=5, batch=3)
assert_outputs_match(recurro.compile(layer.model()).run(feeds), layer.expected(feeds))
"""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from onnx import AttributeProto, helper, numpy_helper

from support.layer_oracle import OPERANDS, evaluate_layer

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
WEIGHTS = ("W", "R", "B", "P")


def optional_operands(op):
    return OPERANDS[3:] if op == "LSTM" else OPERANDS[3:6]


def all_outputs(op):
    return ("Y", "Y_h", "Y_c") if op == "LSTM" else ("Y", "Y_h")


@dataclass(frozen=True)
class Layer:
    """A recurrent node whose length and batch are free."""

    op: str = "LSTM"
    input_size: int = 5
    hidden_size: int = 7
    attributes: dict = field(default_factory=dict)
    optional: tuple = ("B",)  # the optional operands that are present
    outputs: tuple = ()  # all of them when empty
    fed: tuple = ()  # the weights that are graph inputs; the others are stored
    dtype: str = "float32"
    gain: float = 1.0  # scales the weights
    states_hidden_size: bool = True
    trailing_empty_names: bool = False
    seed: int = 0

    @property
    def directions(self):
        return 2 if self.attributes.get("direction", "").lower() == "bidirectional" else 1

    @property
    def batch_first(self):
        return self.attributes.get("layout") == 1

    @property
    def output_names(self):
        return self.outputs or all_outputs(self.op)

    def shapes(self, steps="T", batch="N"):
        """The shape of every operand and output that the op can have."""
        d, hidden, rows = self.directions, self.hidden_size, GATES[self.op] * self.hidden_size
        state = (batch, d, hidden) if self.batch_first else (d, batch, hidden)
        return {
            "X": (batch, steps, self.input_size) if self.batch_first else (steps, batch, self.input_size),
            "W": (d, rows, self.input_size),
            "R": (d, rows, hidden),
            "B": (d, 2 * rows),
            "P": (d, 3 * hidden),
            "sequence_lens": (batch,),
            "Y": (batch, steps, d, hidden) if self.batch_first else (steps, d, batch, hidden),
        } | dict.fromkeys(("initial_h", "initial_c", "Y_h", "Y_c"), state)

    def stored_weights(self):
        rng = np.random.default_rng(self.seed)
        return {n: self._weight(rng, n) for n in self._operands() if n in WEIGHTS and n not in self.fed}

    def model(self):
        operands, stored, shapes = self._operands(), self.stored_weights(), self.shapes()
        node = helper.make_node(
            self.op,
            self._positional(OPERANDS[:3] + optional_operands(self.op), operands),
            self._positional(all_outputs(self.op), self.output_names),
            name="layer",
            **({"hidden_size": self.hidden_size} if self.states_hidden_size else {}),
        )
        for key, value in self.attributes.items():
            kind = AttributeProto.STRINGS if key == "activations" else None  # an empty list has no type
            node.attribute.append(helper.make_attribute(key, value, attr_type=kind))

        def declare(name):
            dtype = np.dtype("int32" if name == "sequence_lens" else self.dtype)
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shapes[name])

        graph = helper.make_graph(
            [node],
            "layer",
            [declare(name) for name in operands if name not in stored],
            [declare(name) for name in self.output_names],
            [numpy_helper.from_array(array, name) for name, array in stored.items()],
        )
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])

    def feeds(self, steps, batch, seed=0):
        """Random feeds. Past a row's length X is NaN, which must reach no output."""
        rng, shapes = np.random.default_rng([self.seed, seed, steps, batch]), self.shapes(steps, batch)
        feeds = {"X": rng.normal(size=shapes["X"]).astype(self.dtype)}
        for name in self._operands():
            if name in self.fed:
                feeds[name] = self._weight(rng, name)
            elif name in ("initial_h", "initial_c"):
                feeds[name] = rng.uniform(-1, 1, shapes[name]).astype(self.dtype)
            elif name == "sequence_lens":
                feeds[name] = rng.integers(0, steps, batch, dtype=np.int32, endpoint=True)
                padding = np.arange(steps)[:, None] >= feeds[name]
                feeds["X"][padding.T if self.batch_first else padding] = np.nan
        return feeds

    def expected(self, feeds):
        outputs = evaluate_layer(self.op, self.attributes, self.stored_weights() | feeds)
        return {name: outputs[name].astype(self.dtype) for name in self.output_names}

    def expected_in_bf16(self, feeds):
        """The outputs in float64, where both factors of each product are rounded to bfloat16."""
        weights = self.stored_weights()
        weights |= {name: weights[name].astype(ml_dtypes.bfloat16) for name in "WR"}
        return evaluate_layer(self.op, self.attributes, weights | feeds, rounds_vectors=True)

    def _operands(self):
        return [name for name in OPERANDS if name in ("X", "W", "R", *self.optional)]

    def _weight(self, rng, name):
        shape = self.shapes()[name]
        scale = shape[-1] ** -0.5 if name in ("W", "R") else 0.5
        return (rng.uniform(-1, 1, shape) * scale * self.gain).astype(self.dtype)

    def _positional(self, order, present):
        names = [name if name in present else "" for name in order]
        while not names[-1] and not self.trailing_empty_names:
            names.pop()
        return names
