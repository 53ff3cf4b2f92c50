"""An LSTM unrolled in the ways that torch.onnx.export writes a Python loop, and the same as LSTM nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from recurro.ir.dtype import Array

#: The spellings. The page's template says what each is.
FORMS = ("cell", "folded", "free-batch", "batch-first", "stores", "nodes", "reversed", "two-layers")


@dataclass(frozen=True)
class UnrolledProblem:
    form: str
    steps: int
    batch: int
    hidden: int

    @property
    def name(self) -> str:
        return f"{self.form}-{self.steps}x{self.batch}x{self.hidden}"

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the input and of the output."""
        leading = (self.batch, self.steps) if self.form == "batch-first" else (self.steps, self.batch)
        return (*leading, self.hidden)

    def feeds(self) -> dict[str, Array]:
        return {"x": np.random.default_rng(1).standard_normal(self.shape, np.float32)}

    def unrolled(self) -> bytes:
        graph, axis = _Graph(self), int(self.form == "batch-first")
        zeros = graph.zeros()
        states, times = [(zeros, zeros)] * len(graph.layers), range(self.steps)
        entries, made = graph.entries(), dict[int, str]()
        out = graph.stored(np.zeros(self.shape, np.float32)) if self.form == "stores" else ""
        for t in reversed(times) if self.form == "reversed" else times:
            x = entries[t]
            for n, layer in enumerate(graph.layers):
                states[n] = graph.step(layer, x, *states[n], is_first=not made)
                x = states[n][0]
            made[t] = x if self.form == "nodes" else graph.add("Unsqueeze", x, graph.constant([axis]))
            if out:
                out = graph.add("ScatterND", out, graph.constant([[t]]), made[t])
        return graph.model(out or graph.add("Concat", *(made[t] for t in times), axis=axis))

    def rolled(self) -> bytes:
        graph, x, swaps = _Graph(self), "x", self.form == "batch-first"
        x = graph.add("Transpose", x, perm=[1, 0, 2]) if swaps else x
        for layer in graph.layers:
            direction = "reverse" if self.form == "reversed" else "forward"
            y = graph.add("LSTM", x, *layer.of_node, hidden_size=self.hidden, direction=direction)
            x = graph.add("Squeeze", y, graph.constant([1]))
        return graph.model(graph.add("Transpose", x, perm=[1, 0, 2]) if swaps else x)


class _Layer:
    """The names of one layer's weights in each form. The gates lie in ONNX's order."""

    def __init__(self, graph: "_Graph", hidden: int, rng: np.random.Generator) -> None:
        shapes = ((4 * hidden, hidden), (4 * hidden, hidden), (2, 4 * hidden))
        w, r, b = (rng.uniform(-1, 1, shape).astype(np.float32) / hidden**0.5 for shape in shapes)
        self.of_node = [graph.stored(x) for x in (w[None], r[None], b.reshape(1, -1))]
        self.of_input, self.of_state = ([graph.stored(x) for x in pair] for pair in ((w, b[0]), (r, b[1])))
        self.of_both = [graph.stored(np.hstack([w, r])), graph.stored(b.sum(0))]


class _Graph:
    def __init__(self, problem: UnrolledProblem) -> None:
        self._problem, self._nodes, self._stored = problem, list[onnx.NodeProto](), dict[str, Array]()
        count, rng = 1 + (problem.form == "two-layers"), np.random.default_rng(0)
        self.layers = [_Layer(self, problem.hidden, rng) for _ in range(count)]

    def add_many(self, count: int, op: str, *inputs: str, **attributes: Any) -> list[str]:
        outputs = [f"v{len(self._nodes)}_{n}" for n in range(count)]
        self._nodes.append(helper.make_node(op, inputs, outputs, f"{op}_{len(self._nodes)}", **attributes))
        return outputs

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.add_many(1, op, *inputs, **attributes)[0]

    def constant(self, value: Any) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value)))

    def stored(self, array: Array) -> str:
        self._stored[name := f"w{len(self._stored)}"] = array
        return name

    def zeros(self) -> str:
        problem = self._problem
        if problem.form != "free-batch":
            shape = [1] * (problem.form == "nodes") + [problem.batch, problem.hidden]
            return self.stored(np.zeros(shape, np.float32))
        sizes = self.add("Shape", "x", start=1)
        return self.add("ConstantOfShape", sizes)

    def entries(self) -> Sequence[str]:
        times = range(self._problem.steps)
        if self._problem.form == "nodes":
            return [self.add("Slice", "x", self.constant([t]), self.constant([t + 1])) for t in times]
        if self._problem.form == "batch-first":
            parts = self.add_many(len(times), "Split", "x", axis=1)
            return [self.add("Squeeze", x, self.constant([1])) for x in parts]
        return [self.add("Gather", "x", self.constant(t)) for t in times]

    def step(self, layer: _Layer, x: str, h: str, c: str, *, is_first: bool) -> tuple[str, str]:
        add, form = self.add, self._problem.form
        if form == "nodes":
            _, h, c = self.add_many(3, "LSTM", x, *layer.of_node, "", h, c, hidden_size=self._problem.hidden)
            return h, c
        if form == "stores":
            sums = add("Gemm", add("Concat", x, h, axis=1), *layer.of_both, transB=1)
        elif form == "folded" and is_first:
            sums = add("Add", layer.of_state[1], add("Gemm", x, *layer.of_input, transB=1))
        else:
            sums = add(
                "Add", add("Gemm", h, *layer.of_state, transB=1), add("Gemm", x, *layer.of_input, transB=1)
            )
        i, o, f, g = self.add_many(4, "Split", sums, axis=1)
        c = add("Add", add("Mul", add("Sigmoid", f), c), add("Mul", add("Sigmoid", i), add("Tanh", g)))
        return add("Mul", add("Sigmoid", o), add("Tanh", c)), c

    def model(self, output: str) -> bytes:
        shape: list[int | str] = [*self._problem.shape]
        if self._problem.form == "free-batch":
            shape[1] = "B"
        self._nodes.append(helper.make_node("Identity", [output], ["y"]))
        used = {name for node in self._nodes for name in node.input}
        stored = [numpy_helper.from_array(x, name) for name, x in self._stored.items() if name in used]
        x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in "xy")
        graph = helper.make_graph(self._nodes, "lstm", [x], [y], stored)
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        serialized: bytes = model.SerializeToString()
        return serialized


_SIZES = ((2000, 1, 256), (2000, 16, 128), (100, 1, 16), (100, 32, 256), (20, 2, 64))
PROBLEMS = {
    x.name: x
    for x in (
        *(UnrolledProblem(form, 2000, 2, 64) for form in FORMS),
        *(UnrolledProblem("cell", *sizes) for sizes in _SIZES),
    )
}
