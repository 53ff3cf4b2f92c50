"""ONNX Runtime as an oracle."""

import onnxruntime


def onnxruntime_runner(source):
    """`source` is a path or a serialised model."""
    session = onnxruntime.InferenceSession(source)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))
