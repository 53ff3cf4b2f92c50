"""Quantizes an ONNX model to int8, as far as its accuracy allows."""

#: An error of this size is 32 dB below the signal.
DEFAULT_MAX_ERROR = 0.025
