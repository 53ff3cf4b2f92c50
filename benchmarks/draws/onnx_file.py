"""Writes a draw's layers as an ONNX model, with the nodes that torch's exporter gives."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from draws.draw import LIVE_INTERFACES
from draws.problem import Problem
from problems.layers import ONNX_GATE_ORDER


def state_names(problem: Problem) -> list[str]:
    """Each is an input, and with "next_" in front an output."""
    return ["h", "c"][: len(problem.state)]


def onnx_model(problem: Problem) -> bytes:
    """From x, the states and perhaps `lengths` to y and the next states. The batch is a free dim."""
    draw, states = problem.draw, state_names(problem)
    op, module = draw.cell.partition("-")[0], problem.module("cpu", problem.dtype)
    order, suffixes = ONNX_GATE_ORDER.get(op, [0]), ["", "_reverse"][: draw.directions]
    attributes: dict[str, Any] = {"direction": "bidirectional" if draw.directions == 2 else "forward"}
    attributes |= {"linear_before_reset": 1} if draw.cell == "gru" else {}
    attributes |= {"activations": ["Relu"] * draw.directions} if draw.cell == "rnn-relu" else {}
    nodes: list[Any] = []
    stored: list[Any] = []

    def constant(array: Any) -> str:
        stored.append(numpy_helper.from_array(np.asarray(array), f"constant{len(stored)}"))
        return str(stored[-1].name)

    def node(op: str, *inputs: str, gives: str = "", **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [gives or f"value{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def weights(name: str) -> Any:
        both = np.stack([getattr(module, name + suffix).numpy() for suffix in suffixes])
        return both.reshape(draw.directions, len(order), -1)[:, order].reshape(both.shape)

    x, lengths, is_stack = "x", "" if problem.lengths is None else "lengths", draw.layers > 1
    for n in range(draw.layers):
        w, r, *biases = (weights(f"{kind}_{of}_l{n}") for kind in ("weight", "bias") for of in ("ih", "hh"))
        first, last = states, [f"next_{name}{n if is_stack else ''}" for name in states]
        if is_stack:
            bounds = [constant([draw.directions * edge]) for edge in (n, n + 1, 0)]
            first = [node("Slice", name, *bounds) for name in states]
        inputs = [x, constant(w), constant(r), constant(np.concatenate(biases, 1)), lengths, *first]
        nodes.append(
            helper.make_node(op.upper(), inputs, [f"y{n}", *last], hidden_size=draw.hidden, **attributes)
        )
        x = "y" if n == draw.layers - 1 else f"x{n}"
        if draw.directions == 1:
            node("Squeeze", f"y{n}", constant([1]), gives=x)
        else:
            node("Reshape", node("Transpose", f"y{n}", perm=[0, 2, 1, 3]), constant([0, 0, -1]), gives=x)
    for name in states * is_stack:
        node("Concat", *(f"next_{name}{n}" for n in range(draw.layers)), gives=f"next_{name}", axis=0)

    def declared(name: str, *shape: int | str) -> Any:
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(draw.dtype)), shape
        )

    state = (draw.layers * draw.directions, "B", draw.hidden)
    steps = 1 if draw.interface in LIVE_INTERFACES else "T"
    sources = [declared("x", steps, "B", draw.inputs), *(declared(name, *state) for name in states)]
    sources += [helper.make_tensor_value_info(lengths, TensorProto.INT32, ["B"])] if lengths else []
    results = [declared("y", steps, "B", draw.directions * draw.hidden)]
    results += [declared(f"next_{name}", *state) for name in states]
    graph = helper.make_graph(nodes, "layers", sources, results, stored)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return bytes(model.SerializeToString())
