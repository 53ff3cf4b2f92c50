"""Models of several makes for the tests of plans and of the cache, and a way to start a new process."""

import subprocess
import sys

import numpy as np

from support.graphs import parse_model
from support.layers import Layer

LAYER = Layer("LSTM", optional=("B", "initial_h"))
HEAVY_MODULES = {"onnx", "ml_dtypes", "torch", "llvmlite"}

_BRANCH = """g (float[N] x, int64 rate) => (float[N] y) {
    high = Equal(rate, sixteen)
    y = If(high) <then_branch = a () => (float[N] t) { t = Tanh(x) },
                  else_branch = b () => (float[N] e) { e = Exp(x) }>
}"""
_HEAD = "g (float[50] x, int64[1] n) => (float[?] y) { y = Slice(x, zero, n) }"
_SCALED = 'g (float[1, 3] x, float[2] scales) => (float[?, ?] y) { y = Resize(x, "", scales) }'
_PICKED = """g (float[N] x) => (float[?] y) {
    where = NonZero(x)
    flat = Squeeze(where, zero)
    picked = Gather(x, flat)
    y = Tanh(picked)
}"""
_REPLACED = "g (float[3] x, float[3] w) => (float[3] y) { y = Mul(x, w) }"
_RAMP = np.linspace(-1, 1, 50, dtype=np.float32)

#: For each way in which variants come about, a model and the feeds of some calls.
MAKES = {
    "sizes": (LAYER.model(), [LAYER.feeds(steps=steps, batch=2) for steps in (3, 5, 9)]),
    "branch": (
        parse_model(_BRANCH, {"sixteen": 16}),
        [{"x": _RAMP, "rate": np.array(rate)} for rate in (16, 8)],
    ),
    "integer size": (
        parse_model(_HEAD, {"zero": [0]}),
        [{"x": _RAMP, "n": np.array([n])} for n in (3, 7, 20)],
    ),
    "baked floats": (
        parse_model(_SCALED),
        [{"x": _RAMP[None, :3], "scales": np.float32([1, scale])} for scale in (2, 3)],
    ),
    "segments": (parse_model(_PICKED, {"zero": [0]}), [{"x": np.float32([0, 1, 2, 0, n])} for n in (0, 3)]),
    "replaced tensor": (
        parse_model(_REPLACED, {"w": _RAMP[:3]}),
        [{"x": _RAMP[:3]}, {"x": _RAMP[:3], "w": _RAMP[-3:]}],
    ),
}


def bits(model, calls):
    return [{name: (y.dtype, y.shape, y.tobytes()) for name, y in model.run(x).items()} for x in calls]


def start(script, *arguments):
    """A new interpreter that has `sys`, `np` and `recurro`."""
    command = [sys.executable, "-c", f"import sys, numpy as np, recurro\n{script}", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def output_of(process):
    out, err = process.communicate()
    assert process.returncode == 0, err
    return out
