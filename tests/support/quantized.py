"""Quantized models with their right outputs, which are worked out in NumPy."""

import itertools
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

from support.layers import GATES


def model_of(nodes, feeds, outputs, stored, *, free=False):
    """`outputs` maps names to dtypes. With `free`, no size is declared."""

    def declared(name, dtype, shape):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    graph = helper.make_graph(
        nodes,
        "quantized",
        [declared(name, x.dtype, [None] * x.ndim if free else x.shape) for name, x in feeds.items()],
        [declared(name, dtype, None) for name, dtype in outputs.items()],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in stored.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def extreme_bytes(rng, shape, dtype):
    """Half of them lie at the ends of the range, where products would saturate 16 bits."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    ends = rng.choice([low, low + 1, high, high], shape)
    return np.where(rng.random(shape) < 0.5, ends, rng.integers(low, high + 1, shape)).astype(dtype)


def integer_convolution(x, w, pad, stride, groups):
    x = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    height, width = (x.shape[2 + n] - w.shape[2 + n] + 1 for n in (0, 1))
    parts = [
        sum(
            np.einsum("nchw,oc->nohw", own[..., i : i + height, j : j + width], filters[..., i, j])
            for i, j in itertools.product(*map(range, w.shape[2:]))
        )
        for own, filters in zip(np.split(x, groups, 1), np.split(w, groups), strict=True)
    ]
    return np.concatenate(parts, 1)[..., ::stride, ::stride]


#: (rows, depth, units, x's dtype, x's zero point, w's dtype, w's zero point, whether w is fed)
_MATMULS = [
    (1, 256, 64, "uint8", None, "int8", None, False),
    (1, 131, 41, "uint8", 7, "int8", None, False),
    (7, 70, 3, "int8", -5, "int8", None, False),
    (33, 37, 50, "uint8", 255, "uint8", 3, False),
    (2, 3, 17, "uint8", 128, "int8", None, False),
    (19, 64, 1, "int8", None, "uint8", 128, False),
    (20, 66, 24, "uint8", 9, "int8", -3, True),
    (5, 12, 20, "int8", None, "int8", None, True),
]
#: (channels, outputs, taps, pad, stride, groups, x's zero point, w's dtype, w's zero point)
_CONVOLUTIONS = [
    (16, 24, 3, 1, 1, 1, 99, "int8", None),
    (13, 9, 3, 1, 2, 1, 200, "uint8", 178),
    (1, 20, 3, 1, 1, 1, 31, "int8", None),
    (10, 12, 2, 0, 1, 2, None, "int8", None),
    (8, 8, 3, 1, 1, 8, 5, "int8", None),
]


def integer_products():
    """A model of many MatMulInteger and ConvInteger nodes, its feeds and its outputs."""
    rng, nodes, feeds, stored, want = np.random.default_rng(0), [], {}, {}, {}

    def add(op, x, x_zero, w, w_zero, fed, exact, **attributes):
        n = len(nodes)
        feeds[f"x{n}"], (feeds if fed else stored)[f"w{n}"] = x, w
        zeros = {f"xz{n}": (x_zero, x.dtype), f"wz{n}": (w_zero, w.dtype)}
        stored.update({name: np.array(z, dtype) for name, (z, dtype) in zeros.items() if z is not None})
        inputs = [f"x{n}", f"w{n}", *(name if name in stored else "" for name in zeros)]
        nodes.append(helper.make_node(op, inputs, [f"y{n}"], **attributes))
        want[f"y{n}"] = exact(x.astype(np.int32) - (x_zero or 0), w.astype(np.int32) - (w_zero or 0))

    for sign in (127, -127):
        x, w = np.full((3, 128), 255, np.uint8), np.full((128, 16), sign, np.int8)
        add("MatMulInteger", x, None, w, None, False, np.matmul)
    for rows, depth, units, x_type, x_zero, w_type, w_zero, fed in _MATMULS:
        x, w = extreme_bytes(rng, (rows, depth), x_type), extreme_bytes(rng, (depth, units), w_type)
        add("MatMulInteger", x, x_zero, w, w_zero, fed, np.matmul)
    for channels, outputs, taps, pad, stride, groups, x_zero, w_type, w_zero in _CONVOLUTIONS:
        x = extreme_bytes(rng, (2, channels, 5, 7), "uint8")
        w = extreme_bytes(rng, (outputs, channels // groups, taps, taps), w_type)

        def exact(x, w, pad=pad, stride=stride, groups=groups):
            return integer_convolution(x, w, pad, stride, groups)

        add(
            "ConvInteger",
            x,
            x_zero,
            w,
            w_zero,
            False,
            exact,
            pads=[pad] * 4,
            strides=[stride] * 2,
            group=groups,
        )
    return model_of(nodes, feeds, dict.fromkeys(want, "int32"), stored), feeds, want


def rounded(x, scale, zero):
    """What is left of float32 values after QuantizeLinear to uint8 and DequantizeLinear."""
    codes = np.clip(np.rint(np.float32(x) / np.float32(scale)) + zero, 0, 255)
    return (codes.astype(np.float64) - zero) * np.float32(scale)


@dataclass(frozen=True)
class QuantizedLayer:
    """A recurrent node as `recurro.quantize` writes it."""

    op: str = "LSTM"
    input_size: int = 21
    hidden_size: int = 34
    directions: int = 1
    linear_before_reset: int = 1
    x_code: tuple = (0.03, 120)
    h_code: tuple = (1 / 120, 131)

    @property
    def states(self):
        return ("h", "c") if self.op == "LSTM" else ("h",)

    def stored(self):
        rng, units = np.random.default_rng(0), GATES[self.op] * self.hidden_size
        stored = {"B": rng.uniform(-0.5, 0.5, (self.directions, 2 * units)).astype(np.float32)}
        for name, width in (("W", self.input_size), ("R", self.hidden_size)):
            stored[name] = extreme_bytes(rng, (self.directions, units, width), "int8")
            stored[f"{name}_scale"] = (rng.uniform(0.5, 1, units) / 127 / width**0.5).astype(np.float32)
        return stored | {"x_scale": np.float32(self.x_code[0]), "x_zero": np.uint8(self.x_code[1])}

    def model(self):
        attributes = {"linear_before_reset": self.linear_before_reset} if self.op == "GRU" else {}
        outputs = ["Y", *(f"Y_{name}" for name in self.states)]
        layer = helper.make_node(
            self.op,
            ["x", "w", "r", "B", "", *self.states],
            outputs,
            hidden_size=self.hidden_size,
            direction="forward" if self.directions == 1 else "bidirectional",
            **attributes,
        )
        for key, value in zip(("scale", "zero_point"), self.h_code, strict=True):
            layer.metadata_props.add(key=f"recurro.state_{key}", value=str(value))
        nodes = [
            helper.make_node("QuantizeLinear", ["X", "x_scale", "x_zero"], ["codes"]),
            helper.make_node("DequantizeLinear", ["codes", "x_scale", "x_zero"], ["x"]),
            helper.make_node("DequantizeLinear", ["W", "W_scale"], ["w"], axis=1),
            helper.make_node("DequantizeLinear", ["R", "R_scale"], ["r"], axis=1),
            layer,
        ]
        return model_of(nodes, self.feeds(1, 1), dict.fromkeys(outputs, "float32"), self.stored(), free=True)

    def feeds(self, steps, batch):
        rng, shape = np.random.default_rng([steps, batch]), (self.directions, batch, self.hidden_size)
        states = {name: rng.uniform(-1, 1, shape).astype(np.float32) for name in self.states}
        return {"X": 2 * rng.standard_normal((steps, batch, self.input_size), np.float32), **states}

    def expected(self, feeds, y):
        """Y, where each step starts from the state in `y`: a state may round either way at a tie."""
        stored, want = self.stored(), np.zeros(y.shape)
        for d in range(self.directions):
            w, r = (stored[n][d] * stored[f"{n}_scale"][:, None].astype(np.float64) for n in "WR")
            wb, rb = np.split(stored["B"][d], 2)
            h, c = feeds["h"][d], feeds.get("c", feeds["h"])[d]
            for t in reversed(range(len(y))) if d else range(len(y)):
                ahead = rounded(feeds["X"][t], *self.x_code) @ w.T + wb
                want[t, d], c = self._step(
                    ahead, h, c, lambda v, r=r, rb=rb: rounded(v, *self.h_code) @ r.T + rb
                )
                h = y[t, d]
        return want

    def _step(self, ahead, h, c, recurrent):
        def sigmoid(v):
            return 1 / (1 + np.exp(-v))

        if self.op == "RNN":
            return np.tanh(ahead + recurrent(h)), c
        if self.op == "LSTM":
            i, o, f, g = np.split(ahead + recurrent(h), 4, -1)
            c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            return sigmoid(o) * np.tanh(c), c
        (xz, xr, xn), (hz, hr, hn) = np.split(ahead, 3, -1), np.split(recurrent(h), 3, -1)
        z, r = sigmoid(xz + hz), sigmoid(xr + hr)
        candidate = r * hn if self.linear_before_reset else np.split(recurrent(r * h), 3, -1)[2]
        return (1 - z) * np.tanh(xn + candidate) + z * h, c


LAYERS = {
    "lstm": QuantizedLayer("LSTM", directions=2),
    "gru": QuantizedLayer("GRU", 64, 32, h_code=(1 / 127, 128)),
    "classic-gru": QuantizedLayer("GRU", 3, 7, linear_before_reset=0),
    "rnn": QuantizedLayer("RNN", 9, 2),
}
