"""One row of a layer suite: the same seeded LSTM or GRU as a torch module and as an ONNX model."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from onnx import helper, numpy_helper

CELLS = ("lstm", "gru")
# For each of ONNX's gates (i o f c; z r n), its place among torch's (i f c o; r z n).
ONNX_GATE_ORDER = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2]}

Tensors = dict[str, Any]


@dataclass(frozen=True)
class LayerProblem:
    """A one-way layer with bias, states in and out, and an input as wide as its state."""

    cell: str
    steps: int
    batch: int
    hidden: int
    dtype: str = "float32"

    @property
    def name(self) -> str:
        return f"{self.cell}-{self.steps}x{self.batch}x{self.hidden}"

    @property
    def gates(self) -> int:
        return len(ONNX_GATE_ORDER[self.cell])

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("h", "c") if self.cell == "lstm" else ("h",)

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        states = {f"initial_{name}": (1, self.batch, self.hidden) for name in self.state_names}
        return {"X": (self.steps, self.batch, self.hidden), **states}

    @property
    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        states = {f"Y_{name}": (1, self.batch, self.hidden) for name in self.state_names}
        return {"Y": (self.steps, 1, self.batch, self.hidden), **states}

    def module(self, device: str = "cpu", dtype: Any = None) -> Any:
        module = copy.deepcopy(self._module).to(device, dtype)
        module.flatten_parameters()
        return module

    def feeds(self, device: str = "cpu") -> Tensors:
        generator = torch.Generator(device).manual_seed(1)
        like = {"generator": generator, "device": device, "dtype": getattr(torch, self.dtype)}
        return {
            name: torch.randn(shape, **like) if name == "X" else torch.rand(shape, **like) * 2 - 1
            for name, shape in self.input_shapes.items()
        }

    def arrays(self) -> dict[str, Any]:
        """The CPU's feeds, for NumPy."""
        return {name: tensor.numpy() for name, tensor in self.feeds().items()}

    def call(self, module: Any, x: Any, *state: Any) -> tuple[Any, ...]:
        """Y and the final states, as torch shapes them."""
        if self.cell == "gru":
            return tuple(module(x, *state))
        y, finals = module(x, state)
        return (y, *finals)

    def named(self, outputs: Any) -> Tensors:
        """What `call` returns, with ONNX's names and shapes."""
        named = zip(self.output_shapes.items(), outputs, strict=True)
        return {name: output.reshape(shape) for (name, shape), output in named}

    def expected(self, feeds: Tensors) -> Tensors:
        """The right outputs, computed in float64 from the same rounded weights and inputs."""
        module = self.module(feeds["X"].device, torch.float64)
        return self.named(self.call(module, *(tensor.double() for tensor in feeds.values())))

    def onnx_model(self) -> bytes:
        def reordered(parameter: Any) -> Any:
            gates = parameter.numpy().reshape(self.gates, self.hidden, -1)
            return gates[ONNX_GATE_ORDER[self.cell]].reshape(1, *parameter.shape)

        def declared(shapes: dict[str, tuple[int, ...]]) -> list[Any]:
            element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
            return [helper.make_tensor_value_info(name, element, shape) for name, shape in shapes.items()]

        w, r, *biases = map(reordered, self._module.parameters())
        weights = {"W": w, "R": r, "B": np.concatenate(biases, axis=1)}
        x, *states = self.input_shapes
        attributes: dict[str, Any] = {"linear_before_reset": 1} if self.cell == "gru" else {}
        node = helper.make_node(
            self.cell.upper(),
            [x, *weights, "", *states],
            list(self.output_shapes),
            hidden_size=self.hidden,
            **attributes,
        )
        stored = [numpy_helper.from_array(array, name) for name, array in weights.items()]
        inputs, outputs = declared(self.input_shapes), declared(self.output_shapes)
        graph = helper.make_graph([node], self.name, inputs, outputs, stored)
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        return bytes(model.SerializeToString())

    @cached_property
    def _module(self) -> Any:
        torch.manual_seed(0)
        module = getattr(torch.nn, self.cell.upper())(self.hidden, self.hidden)
        return module.to(getattr(torch, self.dtype)).eval().requires_grad_(False)
