"""Small ONNX models, written in ONNX's text syntax."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

TYPE_NAMES = {"float16": "float16", "float32": "float", "float64": "double"}


def parse_model(graph, weights=None, *, opset=17):
    """A model from the text of its graph, with the arrays in `weights` stored in it."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {graph}')
    for name, array in (weights or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model
