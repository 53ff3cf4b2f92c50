"""The LSTM of a layer suite's row, written as plain ops in a Scan or in a Loop, as exporters write it."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

from problems.layers import LayerProblem

_CELL = """
    from_x = MatMul(x, W)
    from_h = Gemm <transB = 1> (h, R, B)
    gates = Add(from_x, from_h)
    i, f, g, o = Split <axis = 1> (gates)
    input_gate = Sigmoid(i)
    forget_gate = Sigmoid(f)
    output_gate = Sigmoid(o)
    candidate = Tanh(g)
    kept = Mul(forget_gate, c)
    added = Mul(input_gate, candidate)
    c_next = Add(kept, added)
    squashed = Tanh(c_next)
    h_next = Mul(output_gate, squashed)
    y = Identity(h_next)
"""
FORMS = {
    "scan": f"""Scan <num_scan_inputs = 1, body = step (h, c, x) => (h_next, c_next, y) {{ {_CELL} }}>
        (h_first, c_first, X)""",
    "loop": f"""Loop <body = step (t, going, h, c) => (still_going, h_next, c_next, y) {{
        still_going = Identity(going)
        x = Gather(X, t)
        {_CELL} }}> (steps, yes, h_first, c_first)""",
}


def looped_model(problem: LayerProblem, form: str) -> bytes:
    """It has the inputs and outputs of `problem.onnx_model()`."""
    inputs, outputs = (
        ", ".join(f"float{list(shape)} {name}" for name, shape in shapes.items())
        for shapes in (problem.input_shapes, problem.output_shapes)
    )
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]> looped ({inputs}) => ({outputs}) {{
            h_first = Squeeze(initial_h, zero)
            c_first = Squeeze(initial_c, zero)
            h_last, c_last, ys = {FORMS[form]}
            Y = Unsqueeze(ys, one)
            Y_h = Unsqueeze(h_last, zero)
            Y_c = Unsqueeze(c_last, zero)
        }}""")
    w, r, input_bias, state_bias = (parameter.numpy() for parameter in problem.module().parameters())
    stored = {"W": w.T, "R": r, "B": input_bias + state_bias, "zero": [0], "one": [1]}
    stored |= {"steps": problem.steps, "yes": True} if form == "loop" else {}
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items())
    return bytes(model.SerializeToString())
