"""The GPU's rows that are not one plain layer: other cells, stacks, and a basecaller."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from problems.layers import ONNX_GATE_ORDER, LayerProblem, Tensors

CLIP = 3.0
#: Bonito's front end, as (channels, taps, stride). The last gives the hidden size.
BASECALLER_CONVOLUTIONS = ((4, 5, 1), (16, 5, 1), (384, 19, 5))
BASECALLER_SCORES = 1024
#: The batch at which it takes the least time for each row, on an H100.
BASECALLER_BATCH = 1088


@dataclass(frozen=True)
class OtherCell(LayerProblem):
    """An LSTM with peepholes and clip, or a classic GRU, which multiplies the reset state."""

    def onnx_model(self) -> bytes:
        model = onnx.load_from_string(super().onnx_model())
        (node,) = model.graph.node
        del node.attribute[:]
        node.attribute.append(helper.make_attribute("hidden_size", self.hidden))
        if self.cell == "lstm":
            node.input.append("P")
            node.attribute.append(helper.make_attribute("clip", CLIP))
            model.graph.initializer.append(numpy_helper.from_array(self._peepholes.reshape(1, -1), "P"))
        return bytes(model.SerializeToString())

    def expected(self, feeds: Tensors) -> Tensors:
        x, *state = (tensor.double() for tensor in feeds.values())
        w, r, w_bias, r_bias = self.module(x.device, torch.float64).parameters()
        peepholes = torch.from_numpy(self._peepholes).to(x)
        ys = []
        for now in x:
            start = now @ w.T + w_bias + r_bias
            state = (
                _lstm_step(start, r, peepholes, *state)
                if self.cell == "lstm"
                else _gru_step(start, r, *state)
            )
            ys.append(state[0])
        return self.named([torch.stack(ys), *state])

    @cached_property
    def _peepholes(self) -> Any:
        return np.random.default_rng(0).uniform(-0.5, 0.5, (3, self.hidden)).astype(self.dtype)


def _lstm_step(start: Any, r: Any, peepholes: Any, h: Any, c: Any) -> list[Any]:
    def gate(total: Any) -> Any:
        return total.clamp(-CLIP, CLIP).sigmoid()

    i, f, g, o = (start + h @ r.T).chunk(4, -1)
    c = gate(f + peepholes[2] * c) * c + gate(i + peepholes[0] * c) * g.clamp(-CLIP, CLIP).tanh()
    return [gate(o + peepholes[1] * c) * c.tanh(), c]


def _gru_step(start: Any, r: Any, h: Any) -> list[Any]:
    (x_reset, x_update, x_new), (r_reset, r_update, r_new) = start.chunk(3, -1), r.chunk(3)
    reset, update = (x_reset + h @ r_reset.T).sigmoid(), (x_update + h @ r_update.T).sigmoid()
    return [(1 - update) * (x_new + (reset * h) @ r_new.T).tanh() + update * h]


@dataclass(frozen=True)
class Network:
    """A stack of LSTMs. A basecaller has convolutions before them and a linear layer after them, and
    its LSTMs alternate in direction."""

    layers: int
    steps: int
    batch: int
    hidden: int
    is_basecaller: bool = False
    dtype: str = "float16"

    @property
    def name(self) -> str:
        kind = "basecaller" if self.is_basecaller else f"stack{self.layers}"
        return f"{kind}-{self.steps}x{self.batch}x{self.hidden}"

    @property
    def input_shape(self) -> tuple[int, ...]:
        samples = self.steps * BASECALLER_CONVOLUTIONS[-1][2]
        return (self.batch, 1, samples) if self.is_basecaller else (self.steps, self.batch, self.hidden)

    @property
    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"Y": (self.steps, self.batch, BASECALLER_SCORES if self.is_basecaller else self.hidden)}

    def feeds(self, device: str) -> Tensors:
        generator = torch.Generator(device).manual_seed(1)
        return {
            "X": torch.randn(self.input_shape, generator=generator, device=device).to(
                getattr(torch, self.dtype)
            )
        }

    def module(self, device: str, dtype: Any = None) -> Any:
        modules = copy.deepcopy(self._modules).to(device, dtype)
        for lstm in modules["lstms"]:
            lstm.flatten_parameters()
        return modules

    def call(self, modules: Any, x: Any) -> tuple[Any, ...]:
        if not self.is_basecaller:
            return (modules["lstms"][0](x)[0],)
        for convolution in modules["convolutions"]:
            x = torch.nn.functional.silu(convolution(x))
        x = x.permute(2, 0, 1)
        for n, lstm in enumerate(modules["lstms"]):
            x = lstm(x)[0] if n % 2 else lstm(x.flip(0))[0].flip(0)
        return (modules["linear"](x),)

    def named(self, outputs: Any) -> Tensors:
        return {"Y": outputs[0]}

    def expected(self, feeds: Tensors) -> Tensors:
        return self.named(self.call(self.module(feeds["X"].device, torch.float64), feeds["X"].double()))

    def onnx_model(self) -> bytes:
        chain = _Chain()
        for convolution in self._modules["convolutions"]:
            geometry = {"strides": convolution.stride, "pads": convolution.padding * 2}
            x = chain.add("Conv", convolution.weight.numpy(), convolution.bias.numpy(), **geometry)
            chain.add("Sigmoid")
            chain.add("Mul", x)
        if self.is_basecaller:
            chain.add("Transpose", perm=(2, 0, 1))
        for n, weights in enumerate(layer for lstm in self._modules["lstms"] for layer in lstm.all_weights):
            w, r, *biases = (
                torch.cat([x.chunk(4)[g] for g in ONNX_GATE_ORDER["lstm"]])[None] for x in weights
            )
            direction = "reverse" if self.is_basecaller and n % 2 == 0 else "forward"
            operands = (x.numpy() for x in (w, r, torch.cat(biases, 1)))
            chain.add("LSTM", *operands, hidden_size=self.hidden, direction=direction)
            chain.add("Squeeze", np.array([1]))
        if self.is_basecaller:
            chain.add("MatMul", self._modules["linear"].weight.T.numpy())
            chain.add("Add", self._modules["linear"].bias.numpy())
        return chain.model(self.dtype, self.input_shape, self.output_shapes["Y"])

    @cached_property
    def _modules(self) -> Any:
        torch.manual_seed(0)
        nn, hidden = torch.nn, self.hidden
        modules = nn.ModuleDict({"convolutions": nn.ModuleList(), "lstms": nn.ModuleList()})
        if self.is_basecaller:
            inputs = 1
            for channels, taps, stride in BASECALLER_CONVOLUTIONS:
                modules["convolutions"].append(nn.Conv1d(inputs, channels, taps, stride, taps // 2))
                inputs = channels
            modules["lstms"].extend(nn.LSTM(hidden, hidden) for _ in range(self.layers))
            modules["linear"] = nn.Linear(hidden, BASECALLER_SCORES)
        else:
            modules["lstms"].append(nn.LSTM(hidden, hidden, self.layers))
        return modules.to(getattr(torch, self.dtype)).eval().requires_grad_(False)


class _Chain:
    """A model from X to Y, in which each node's first operand is the result of the node before."""

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._stored: list[Any] = []

    def add(self, op: str, *operands: Any, **attributes: Any) -> str:
        names, result = [self._nodes[-1].output[0] if self._nodes else "X"], f"value{len(self._nodes)}"
        for operand in operands:
            if not isinstance(operand, str):
                self._stored.append(numpy_helper.from_array(operand, f"stored{len(self._stored)}"))
            names.append(operand if isinstance(operand, str) else self._stored[-1].name)
        self._nodes.append(helper.make_node(op, names, [result], **attributes))
        return result

    def model(self, dtype: str, *shapes: tuple[int, ...]) -> bytes:
        self._nodes[-1].output[0] = "Y"
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        x, y = map(helper.make_tensor_value_info, "XY", [element] * 2, shapes)
        graph = helper.make_graph(self._nodes, "chain", [x], [y], self._stored)
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        return bytes(model.SerializeToString())
